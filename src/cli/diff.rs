//! `rekap diff`.

use anyhow::Result;
use clap::Args;

use super::Exit;
use super::query::{Format, show};
use super::site::Site;
use crate::worker::Question;

/// Lists the values that a branch changes, largest difference first, and each column's total
#[derive(Args)]
#[command(
    after_help = "Examples:\n  rekap diff trial\n  rekap diff trial \"SELECT date_trunc('day', ts), sum(amount) FROM sales GROUP BY 1\""
)]
pub struct Diff {
    branch: String,
    /// A query to ask of both; without one, the SELECT of each summary that the branch changes
    sql: Option<String>,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
}

impl Diff {
    pub fn run(self, site: &Site) -> Result<Exit> {
        show(&site.ask(&Question::Diff { branch: self.branch, sql: self.sql }, &Default::default())?, self.format)
    }
}
