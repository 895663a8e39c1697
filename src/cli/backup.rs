//! `rekap backup` and `rekap restore`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::site::Site;
use super::{Exit, print_lines};
use crate::store::{Directory, backup};
use crate::worker::{Link, Order, Outcome, Settings};

/// Copies the state, and the embedded log, whether or not a worker is running
#[derive(Args)]
#[command(after_help = "Example:\n  rekap backup /backups/shop-monday")]
pub struct Backup {
    /// A new or empty folder
    folder: PathBuf,
}

/// Checks a backup and puts it into the data directory; the next run goes on from there
#[derive(Args)]
#[command(after_help = "Example:\n  rekap restore /backups/shop-monday")]
pub struct Restore {
    folder: PathBuf,
    /// Set aside the state that the data directory has
    #[arg(long)]
    replace: bool,
}

impl Backup {
    pub fn run(self, site: &Site) -> Result<Exit> {
        let is_free =
            std::fs::read_dir(&self.folder).map_or(!self.folder.exists(), |mut entries| entries.next().is_none());
        ensure!(is_free, "{} is not empty; give a new folder", self.folder.display());
        let take_away = |outcome: &mut Outcome| -> Result<()> {
            let Some(snapshot) = outcome.snapshot.take() else { return Ok(()) };
            let data = snapshot.ancestors().nth(2).context("the worker named no snapshot")?;
            let copied =
                backup::back_up(&Directory::new(snapshot.clone()), &Directory::new(data.to_owned()), &self.folder);
            copied.and(
                std::fs::remove_dir_all(&snapshot).with_context(|| format!("cannot remove {}", snapshot.display())),
            )
        };
        // Without a worker, the copy is made while the directory is still locked.
        take_away(&mut site.order(&Order::Snapshot, Settings::default(), &mut drop, |_, outcome| take_away(outcome))?)?;
        let mut copy = site.clone();
        copy.data_dir = Some(self.folder.clone());
        // A worker has only its own partitions.
        if copy.stopped_state()?.map_or(Ok(None), |store| Link::of(&store))?.is_some() {
            copy.download(true).inspect_err(|_| drop(std::fs::remove_dir_all(&self.folder)))?;
        }
        print_lines(&[format!("backed up to {}", self.folder.display())])
    }
}

impl Restore {
    pub fn run(self, site: &Site) -> Result<Exit> {
        let aside = backup::restore(&Directory::new(self.folder), &site.directory(), self.replace)?;
        let aside = aside.map(|aside| format!("the state that was there is in {}", aside.display()));
        print_lines(
            &[format!("restored into {}", site.directory().path().display())]
                .into_iter()
                .chain(aside)
                .collect::<Vec<_>>(),
        )
    }
}
