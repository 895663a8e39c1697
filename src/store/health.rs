//! The store's sizes, and how RocksDB is coping.

use std::collections::HashMap;

use anyhow::Result;

use super::{BuildId, Checkpoint, Store, keys};

pub struct Health {
    pub is_stalled: bool,
    pub pending_compaction_bytes: u64,
    pub background_errors: u64,
}

/// What each build has in the memtable, which RocksDB's own estimates leave out.
#[derive(Default)]
pub(super) struct Unflushed {
    /// How many entries the memtable had when last seen. Fewer mean that it has been flushed.
    entries: u64,
    bytes: HashMap<BuildId, u64>,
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

    /// An estimate.
    pub fn stored_bytes(&self, build: BuildId) -> u64 {
        let keys = keys::build(build);
        let in_files: u64 = self.db.get_approximate_sizes(&[rocksdb::Range::new(&keys.start, &keys.end)]).iter().sum();
        in_files + self.unflushed().bytes.get(&build).unwrap_or(&0)
    }

    pub(super) fn note_unflushed(&self, checkpoint: &Checkpoint) {
        let mut unflushed = self.unflushed();
        for entries in &checkpoint.shelves {
            if let Some(shelf) = entries.shelf() {
                *unflushed.bytes.entry(shelf.build).or_default() += entries.bytes() as u64;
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
