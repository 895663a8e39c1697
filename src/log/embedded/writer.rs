//! Appending to the embedded log, from any number of processes.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::DESCRIPTION_FILE;
use super::frame::Draft;
use super::partition::PartitionFiles;
use crate::log::{Header, Writer};
use crate::time;

const FULL_FRAME_BYTES: usize = 256 << 10;
const MAX_PENDING_BYTES: usize = 32 << 20;

pub struct EmbeddedWriter {
    folder: PathBuf,
    pending: Vec<Vec<Draft>>,
    pending_bytes: usize,
}

/// Held to append to a topic.
pub fn lock(folder: &Path) -> Result<File> {
    let lock = File::open(folder.join(DESCRIPTION_FILE)).and_then(|file| file.lock().map(|()| file));
    lock.with_context(|| format!("cannot lock {}", folder.display()))
}

impl EmbeddedWriter {
    pub fn new(folder: PathBuf, partitions: i32) -> EmbeddedWriter {
        EmbeddedWriter { folder, pending: (0..partitions).map(|_| Vec::new()).collect(), pending_bytes: 0 }
    }
}

impl Writer for EmbeddedWriter {
    fn append_with(
        &mut self,
        partition: i32,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header],
    ) -> Result<()> {
        let drafts =
            self.pending.get_mut(partition as usize).with_context(|| format!("there is no partition {partition}"))?;
        if drafts.last().is_none_or(|draft| draft.length() >= FULL_FRAME_BYTES) {
            drafts.push(Draft::default());
        }
        let draft = drafts.last_mut().expect("there is a draft by now");
        let before = draft.length();
        draft.push(key, value, headers);
        self.pending_bytes += draft.length() - before;
        if self.pending_bytes >= MAX_PENDING_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let _lock = lock(&self.folder)?;
        for (partition, drafts) in (0..).zip(&mut self.pending).filter(|(_, drafts)| !drafts.is_empty()) {
            PartitionFiles::open(&self.folder, partition, true)?.append(drafts, time::now() / 1000)?;
            drafts.clear();
        }
        self.pending_bytes = 0;
        Ok(())
    }
}
