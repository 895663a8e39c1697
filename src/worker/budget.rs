//! How the one memory budget is shared out.

#[derive(Debug, Clone, Copy)]
pub struct Budget(pub usize);

impl Budget {
    pub const DEFAULT: Budget = Budget(1 << 30);

    /// RocksDB's cache and memtables.
    pub fn store(self) -> usize {
        self.0 / 8
    }

    /// Records that have been fetched and not yet folded.
    pub fn readers(self) -> usize {
        self.0 / 8
    }

    pub fn queries(self) -> usize {
        self.0 / 16 * 3
    }

    /// What queries have made of stored buckets.
    pub fn query_cache(self) -> usize {
        self.0 / 16
    }

    /// Cells, and the copy that a checkpoint makes of them. The eighth that remains is for the
    /// allocator, which returns freed memory to the system only after a while.
    pub fn cells(self) -> usize {
        self.0 / 8 * 3
    }
}
