//! A file or stdin, as JSON Lines.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Cursor, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::cli::pipeline_file::text_reader;
use crate::format::csv_input::Layout;
use crate::log::MAX_RECORD_BYTES;

const SAMPLE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum InputFormat {
    /// One JSON object a line
    Json,
    Csv,
}

pub struct Input {
    pub name: String,
    pub lines: Box<dyn BufRead>,
    /// Whether lines may be slow to come.
    pub is_pipe: bool,
}

impl Input {
    pub fn open(path: &Path, format: Option<InputFormat>, separator: Option<u8>) -> Result<Input> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "stdin".to_owned() } else { path.display().to_string() };
        let open = || -> Result<Input> {
            let source: Box<dyn Read> = if is_stdin { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
            let mut rest = BufReader::with_capacity(SAMPLE_BYTES, text_reader(source));
            let stated = format.or(separator.map(|_| InputFormat::Csv));
            let sample = read_sample(&mut rest, stated.or(by_extension(path)))?;
            let format = stated.map_or_else(|| recognise(&sample, by_extension(path)), Ok)?;
            let layout = (format == InputFormat::Csv).then(|| Layout::detect(&sample, separator)).transpose()?;
            let whole = Cursor::new(sample).chain(rest);
            let lines: Box<dyn BufRead> = match layout {
                Some(layout) => Box::new(convert(layout, whole, &name)?),
                None => Box::new(whole),
            };
            Ok(Input { name: name.clone(), lines, is_pipe: layout.is_none() && !path.is_file() })
        };
        open().with_context(|| format!("cannot read {name}"))
    }
}

fn by_extension(path: &Path) -> Option<InputFormat> {
    match path.extension()?.to_ascii_lowercase().to_str()? {
        "json" | "jsonl" | "ndjson" => Some(InputFormat::Json),
        "csv" | "tsv" => Some(InputFormat::Csv),
        _ => None,
    }
}

fn opens_an_object(line: &[u8]) -> bool {
    line.trim_ascii_start().starts_with(b"{")
}

/// The first lines. It stops at one that looks like JSON, so as not to wait on a slow pipe.
fn read_sample(input: &mut impl BufRead, format: Option<InputFormat>) -> Result<Vec<u8>> {
    let mut sample = Vec::new();
    loop {
        let start = sample.len();
        let length = input.by_ref().take((SAMPLE_BYTES - start) as u64).read_until(b'\n', &mut sample)?;
        if length == 0 || (format != Some(InputFormat::Csv) && opens_an_object(&sample[start..])) {
            return Ok(sample);
        }
    }
}

fn recognise(sample: &[u8], named: Option<InputFormat>) -> Result<InputFormat> {
    let is_array = sample.trim_ascii_start().strip_prefix(b"[").is_some_and(opens_an_object);
    ensure!(!is_array, "it is a JSON array; give one object a line, as `jq -c '.[]'` writes");
    let has_objects = named != Some(InputFormat::Csv) && sample.split(|byte| *byte == b'\n').any(opens_an_object);
    let first_line = sample.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let is_binary = sample.contains(&0) && !opens_an_object(first_line);
    ensure!(!is_binary, "it is not text; give JSON Lines or CSV, uncompressed");
    let is_table = || {
        !sample.trim_ascii_start().starts_with(b"[")
            && !Layout::detect(sample, None).is_ok_and(|layout| layout.columns == 1)
    };
    Ok(named.unwrap_or_else(|| if !has_objects && is_table() { InputFormat::Csv } else { InputFormat::Json }))
}

/// Converts all of it to a temporary file first, so that a file with a mistake appends nothing.
fn convert(layout: Layout, csv: impl Read, name: &str) -> Result<BufReader<File>> {
    let mut lines =
        BufWriter::with_capacity(SAMPLE_BYTES, tempfile::tempfile().context("cannot make a temporary file")?);
    layout.read(csv, |object| {
        ensure!(
            object.len() <= MAX_RECORD_BYTES,
            "it is longer than the {} MiB that a record may be; is a quote left open?",
            MAX_RECORD_BYTES >> 20
        );
        lines.write_all(object).and_then(|()| lines.write_all(b"\n")).context("cannot write a temporary file")
    })?;
    if layout.title_rows > 0 {
        tracing::info!("{name}: left out {} rows above the header", layout.title_rows);
    }
    let mut file = lines.into_inner().context("cannot write a temporary file")?;
    file.rewind()?;
    Ok(BufReader::with_capacity(SAMPLE_BYTES, file))
}
