//! Reading a pipeline file, and showing its problems.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::pipeline::{Pipeline, Problem};
use crate::query::metric_problems;
use crate::sql::syntax::MAX_SQL_BYTES;

/// Text as editors save it: a byte order mark says its encoding, and other bytes pass as they are.
pub fn text_reader<R: Read>(input: R) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)
}

pub fn read_sql(path: &Path) -> Result<String> {
    let sql = File::open(path).and_then(|file| io::read_to_string(text_reader(file).take(MAX_SQL_BYTES as u64 + 1)));
    sql.with_context(|| format!("cannot read {}", path.display()))
}

pub fn read(path: &Path) -> Result<Pipeline> {
    let sql = read_sql(path)?;
    let checked =
        Pipeline::plan(&sql).map_err(|problems| problems.0).and_then(|pipeline| match metric_problems(&pipeline) {
            problems if problems.is_empty() => Ok(pipeline),
            problems => Err(problems),
        });
    checked.map_err(|problems| {
        let shown: Vec<_> = problems.iter().map(|problem| show(problem, path, &sql)).collect();
        anyhow!(
            "{} has {} problem{}\n{}",
            path.display(),
            shown.len(),
            if shown.len() == 1 { "" } else { "s" },
            shown.join("\n")
        )
    })
}

fn show(Problem { line, column, message }: &Problem, path: &Path, sql: &str) -> String {
    const CONTEXT_CHARS: usize = 60;
    let skipped = (*column as usize).saturating_sub(CONTEXT_CHARS);
    let text = sql.lines().nth(line.saturating_sub(1) as usize).unwrap_or_default().replace('\t', " ");
    let text: String = text.chars().skip(skipped).take(2 * CONTEXT_CHARS).collect();
    format!(
        "{}:{line}:{column}: {message}\n    {text}\n    {:>width$}",
        path.display(),
        "^",
        width = *column as usize - skipped
    )
}
