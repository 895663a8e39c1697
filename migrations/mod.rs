//! The steps of the stored format. Step N turns format N - 1 into format N, and nothing is format 0.
//!
//! A released step never changes. A step that is interrupted runs again, so it must bear that.

#[path = "0001_create.rs"]
mod create;
#[path = "0002_origins_and_floors.rs"]
mod origins_and_floors;
#[path = "0003_stages.rs"]
mod stages;

use std::fs;

use anyhow::Result;
use rocksdb::DB;

use super::{Directory, backup};

pub type Step = fn(&DB) -> Result<()>;

pub const STEPS: [Step; 3] = [create::apply, origins_and_floors::apply, stages::apply];

/// Before each step on existing state, a copy is left in the data directory, which `rekap restore` takes.
pub(super) fn run(db: &DB, directory: &Directory, steps: &[Step]) -> Result<()> {
    let first = directory.format()?;
    for (format, step) in steps.iter().enumerate().skip(first) {
        // A copy that is there is from before an interrupted step, and so the one to keep.
        let copy = directory.path().join(format!("format-{format}-copy"));
        if first > 0 && !copy.exists() {
            let draft = Directory::new(directory.scratch().join("copy"));
            backup::snapshot(db, directory, &draft)?;
            fs::rename(draft.path(), &copy)?;
            tracing::info!("migrating the state to format {}; a copy of it is in {}", format + 1, copy.display());
        }
        step(db)?;
        db.flush()?;
        directory.set_format(format + 1)?;
    }
    Ok(())
}
