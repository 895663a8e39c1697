//! `rekap drop`.

use anyhow::{Result, ensure};
use clap::Args;

use super::site::Site;
use super::{Exit, print_lines, tell};
use crate::worker::Order;

/// Deletes a branch, or a summary's retired and earlier builds, after saying what the log cannot rebuild
#[derive(Args)]
#[command(after_help = "Example:\n  rekap drop trial")]
pub struct Drop {
    /// A branch or a summary
    name: String,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

impl Drop {
    pub fn run(self, site: &Site) -> Result<Exit> {
        let order = |confirmed| site.quick_order(&Order::Drop { name: self.name.clone(), confirmed });
        tell(&order(false)?.lines.join("\n"));
        if !self.yes {
            tell("Drop it? [y/N]");
            let mut reply = String::new();
            std::io::stdin().read_line(&mut reply)?;
            ensure!(
                ["y", "yes"].contains(&reply.trim().to_lowercase().as_str()),
                "nothing was dropped; answer y, or give --yes"
            );
        }
        print_lines(&order(true)?.lines)
    }
}
