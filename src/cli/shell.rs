//! `rekap query` at a terminal.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use datafusion::sql::sqlparser::tokenizer::Token;
use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{CompletionType, Config, Editor, Helper, Highlighter, Hinter};

use super::query::Dialogue;
use super::{Exit, process, tell};
use crate::format::output;
use crate::sql::{self, syntax};

const HELP: &str = "End a statement with a semicolon. Tab completes names, and Ctrl-C stops a query.
  \\d        lists the tables         \\d NAME   lists a table's columns
  \\?        shows this               \\q        leaves
  SET rekap.snap = true;  SET rekap.scan_limit = 0;  SET rekap.branch = 'name';  EXPLAIN SELECT …;";

const KEYWORDS: &str = "AND AS BETWEEN BY CASE CUBE DESC DISTINCT EXPLAIN FILTER FROM GROUP HAVING INTERVAL JOIN LIMIT NULL \
                        ORDER ROLLUP SELECT SET TIMESTAMP WHERE WITH lower_bound upper_bound rekap.branch rekap.scan_limit rekap.snap";

#[derive(Helper, Highlighter, Hinter)]
struct Words(BTreeSet<String>);

impl Completer for Words {
    type Candidate = String;

    fn complete(&self, line: &str, cursor: usize, _: &rustyline::Context) -> rustyline::Result<(usize, Vec<String>)> {
        let start = line[..cursor].trim_end_matches(|c: char| c.is_alphanumeric() || c == '_' || c == '.').len();
        let begun = line[start..cursor].to_lowercase();
        Ok((
            start,
            self.0
                .iter()
                .filter(|word| !begun.is_empty() && word.to_lowercase().starts_with(&begun))
                .cloned()
                .collect(),
        ))
    }
}

impl Validator for Words {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        let text = context.input().trim();
        let is_ended =
            syntax::tokens(text).is_ok_and(|tokens| tokens.last().is_none_or(|(last, _)| *last == Token::SemiColon));
        let is_command = text.starts_with('\\') || ["exit", "quit", "help"].contains(&text);
        Ok(if is_ended || is_command { ValidationResult::Valid(None) } else { ValidationResult::Incomplete })
    }
}

pub fn run(mut dialogue: Dialogue) -> Result<Exit> {
    let names = output::texts(&dialogue.ask("SELECT table_name, column_name FROM system.columns")?.rows)?;
    let names = names.iter().flatten().flatten().map(|name| output::printable(name).into_owned());
    let words = names.chain(sql::function_names()).chain(KEYWORDS.split(' ').map(str::to_owned));
    let mut editor = Editor::with_config(
        Config::builder().completion_type(CompletionType::List).auto_add_history(true).max_history_size(1000)?.build(),
    )?;
    editor.set_helper(Some(Words(words.collect())));
    let history = std::env::home_dir().map(|home| home.join(".rekap_history"));
    // A shell works without a history too.
    drop(history.as_ref().map(|file| editor.load_history(file)));
    let _signals = process::on_interrupt(dialogue.is_cancelled.clone())?;
    tell(HELP);
    loop {
        let line = match editor.readline("rekap> ") {
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(Exit::Done),
            line => line?,
        };
        drop(history.as_ref().map(|file| editor.append_history(file)));
        let script = match line.trim().trim_end_matches(';').split_whitespace().collect::<Vec<_>>()[..] {
            ["\\q" | "exit" | "quit"] => return Ok(Exit::Done),
            ["\\d" | "\\dt"] => "SELECT DISTINCT table_name, table_kind FROM system.columns ORDER BY 2, 1".to_owned(),
            ["\\d", table] => format!(
                "SELECT column_name, column_type FROM system.columns WHERE table_name = '{}'",
                table.replace('\'', "''")
            ),
            [word, ..] if word == "help" || word.starts_with('\\') => {
                tell(HELP);
                continue;
            }
            _ => line,
        };
        dialogue.is_cancelled.store(false, Relaxed);
        if let Err(error) = dialogue.say(&script) {
            tell(&format!("error: {error:#}"));
        }
    }
}
