//! The memory of one query.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use bytesize::ByteSize;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryPool, MemoryReservation};

/// Once it has run short the query fails, even if DataFusion could go on by merging in another
/// order: memory must make no difference to an answer.
#[derive(Debug)]
pub struct QueryMemory {
    limit_bytes: usize,
    /// By all the queries that share the limit.
    used_bytes: Arc<AtomicUsize>,
    own_bytes: AtomicUsize,
    ran_short: AtomicBool,
}

impl QueryMemory {
    pub fn new(limit_bytes: usize) -> Arc<QueryMemory> {
        Arc::new(QueryMemory { limit_bytes, used_bytes: Arc::default(), own_bytes: 0.into(), ran_short: false.into() })
    }

    /// For another query under the same limit.
    pub fn share(&self) -> Arc<QueryMemory> {
        let (limit_bytes, used_bytes) = (self.limit_bytes, self.used_bytes.clone());
        Arc::new(QueryMemory { limit_bytes, used_bytes, own_bytes: 0.into(), ran_short: false.into() })
    }

    /// Returns what all queries then use.
    fn add(&self, bytes: usize) -> usize {
        self.own_bytes.fetch_add(bytes, Relaxed);
        self.used_bytes.fetch_add(bytes, Relaxed) + bytes
    }

    pub fn unlimited() -> Arc<QueryMemory> {
        QueryMemory::new(usize::MAX)
    }

    pub fn take(&self, bytes: usize) -> Result<()> {
        if self.add(bytes) > self.limit_bytes {
            self.give_back(bytes);
            self.ran_short.store(true, Relaxed);
        }
        self.check()
    }

    pub fn give_back(&self, bytes: usize) {
        self.own_bytes.fetch_sub(bytes, Relaxed);
        self.used_bytes.fetch_sub(bytes, Relaxed);
    }

    pub fn check(&self) -> Result<()> {
        if !self.ran_short.load(Relaxed) {
            return Ok(());
        }
        Err(DataFusionError::Execution(format!(
            "the query needs more than the {} that the worker's budget leaves for queries; ask for fewer groups, or run the worker with a larger --memory",
            ByteSize(self.limit_bytes as u64)
        )))
    }
}

impl Drop for QueryMemory {
    fn drop(&mut self) {
        self.give_back(self.own_bytes.load(Relaxed));
    }
}

impl fmt::Display for QueryMemory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for QueryMemory {
    fn name(&self) -> &str {
        "query"
    }

    fn grow(&self, _: &MemoryReservation, bytes: usize) {
        self.add(bytes);
    }

    fn shrink(&self, _: &MemoryReservation, bytes: usize) {
        self.give_back(bytes);
    }

    fn try_grow(&self, _: &MemoryReservation, bytes: usize) -> Result<()> {
        self.take(bytes)
    }

    fn reserved(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }
}
