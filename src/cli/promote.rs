//! `rekap promote`, and `rekap rollback`, which undoes it.

use anyhow::Result;
use clap::Args;

use super::site::Site;
use super::{Exit, print_lines};
use crate::worker::Order;

/// Makes a branch the live pipeline
#[derive(Args)]
#[command(after_help = "Examples:\n  rekap promote trial\n  rekap promote --accept-history")]
pub struct Promote {
    #[arg(required_unless_present = "accept_history")]
    branch: Option<String>,
    /// Let queries span each seam, using the earlier definition's cells for the time before it
    #[arg(long)]
    accept_history: bool,
}

/// Returns to the pipeline that was live before the last edit or promotion
#[derive(Args)]
#[command(after_help = "Example:\n  rekap rollback")]
pub struct Rollback {}

impl Promote {
    pub fn run(self, site: &Site) -> Result<Exit> {
        print_lines(
            &site.quick_order(&Order::Promote { branch: self.branch, accept_history: self.accept_history })?.lines,
        )
    }
}

impl Rollback {
    pub fn run(self, site: &Site) -> Result<Exit> {
        print_lines(&site.quick_order(&Order::Rollback)?.lines)
    }
}
