//! `rekap query`.

use std::io::{IsTerminal, Read};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use super::site::Site;
use super::{Exit, print, tell};
use crate::format::output;
use crate::query::Answer;
use crate::sql::syntax::MAX_SQL_BYTES;
use crate::worker::Question;

/// Answers SQL from the summaries, whether or not a worker is running
#[derive(Args)]
#[command(
    after_help = "Example:\n  rekap query \"SELECT city, sum(amount) FROM sales WHERE ts >= '2026-03-01' GROUP BY city\""
)]
pub struct Query {
    /// One SELECT; without it, stdin is read
    sql: Option<String>,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    /// Ask a branch instead of the live pipeline
    #[arg(long, value_name = "NAME")]
    branch: Option<String>,
    /// How many of the log's records a query may read. This release answers from summaries alone, whatever it says
    #[arg(long, env = "REKAP_SCAN_LIMIT", value_name = "RECORDS", default_value_t = 5_000_000)]
    scan_limit: u64,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Table,
    /// One object a line
    Json,
    Csv,
}

impl Query {
    pub fn run(self, site: &Site) -> Result<Exit> {
        let from_stdin = || {
            ensure!(!std::io::stdin().is_terminal(), "give a query, as in: rekap query 'SELECT count(*) FROM sales'");
            std::io::read_to_string(std::io::stdin().take(MAX_SQL_BYTES as u64 + 1)).context("cannot read the query")
        };
        let sql = self.sql.map_or_else(from_stdin, Ok)?;
        show(&site.ask(&Question::Query { sql, branch: self.branch })?, self.format)
    }
}

pub fn show(answer: &Answer, format: Format) -> Result<Exit> {
    let mut text = Vec::new();
    match format {
        Format::Table => output::table(&answer.rows, &mut text)?,
        Format::Json => output::json(&answer.rows, &mut text)?,
        Format::Csv => output::csv(&answer.rows, &mut text)?,
    }
    let printed = print(&text);
    answer.notices.iter().for_each(|notice| tell(&format!("notice: {notice}")));
    printed.map(|()| Exit::Done)
}
