//! The store's sizes, and how RocksDB is coping.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;

use super::keys::Shelf;
use super::{BuildId, Checkpoint, Store};

pub struct Health {
    pub is_stalled: bool,
    pub pending_compaction_bytes: u64,
    pub background_errors: u64,
}

/// What each shelf has in the memtable, which RocksDB's own estimates leave out.
#[derive(Default)]
pub(super) struct Unflushed {
    /// How many entries the memtable had when last seen. Fewer mean that it has been flushed.
    entries: u64,
    bytes: BTreeMap<Shelf, u64>,
}

impl Store {
    pub fn health(&self) -> Result<Health> {
        Ok(Health {
            is_stalled: self.property("rocksdb.is-write-stopped")?
                + self.property("rocksdb.actual-delayed-write-rate")?
                > 0,
            pending_compaction_bytes: self.property("rocksdb.estimate-pending-compaction-bytes")?,
            background_errors: self.property("rocksdb.background-errors")?,
        })
    }

    /// An estimate, for some runs of a build's partitions.
    pub fn stored_bytes(&self, build: BuildId, partitions: &[Range<i32>]) -> u64 {
        let shelves = || partitions.iter().map(|run| [run.start, run.end].map(|partition| Shelf { build, partition }));
        let keys: Vec<_> = shelves().map(|ends| ends.map(Shelf::progress)).collect();
        let ranges: Vec<_> = keys.iter().map(|[start, end]| rocksdb::Range::new(start, end)).collect();
        let (in_files, unflushed) = (self.db.get_approximate_sizes(&ranges), self.unflushed());
        let in_memory = shelves().flat_map(|[start, end]| unflushed.bytes.range(start..end)).map(|(_, bytes)| bytes);
        in_files.iter().chain(in_memory).sum()
    }

    pub(super) fn note_unflushed(&self, checkpoint: &Checkpoint) {
        let mut unflushed = self.unflushed();
        for entries in &checkpoint.shelves {
            if let Some(shelf) = entries.shelf() {
                *unflushed.bytes.entry(shelf).or_default() += entries.bytes() as u64;
            }
        }
    }

    fn unflushed(&self) -> parking_lot::MutexGuard<'_, Unflushed> {
        let mut unflushed = self.unflushed.lock();
        let entries = self.property("rocksdb.num-entries-active-mem-table").unwrap_or(0);
        if entries < std::mem::replace(&mut unflushed.entries, entries) {
            unflushed.bytes.clear();
        }
        unflushed
    }

    fn property(&self, name: &str) -> Result<u64> {
        Ok(self.db.property_int_value(name)?.unwrap_or(0))
    }
}
