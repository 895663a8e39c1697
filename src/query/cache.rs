//! What queries have made of stored buckets. Keys are made of the buckets' editions, so nothing goes stale.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use quick_cache::Weighter;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_128;

use crate::codec;
use crate::store::Entries;
use crate::time::Micros;

#[derive(Clone)]
pub(super) enum Cached {
    /// Of a level's stored buckets within some times. Finding each takes a seek.
    Starts(Vec<Micros>),
    /// A bucket's cells without their sketches, which are most of what the store would have to read.
    Slim(Arc<Entries>),
    /// One partition's partial result, as far as its earlier buckets go.
    Merged(RecordBatch),
}

#[derive(Clone)]
struct ByBytes;

impl Weighter<u128, Cached> for ByBytes {
    fn weight(&self, _: &u128, cached: &Cached) -> u64 {
        256 + match cached {
            Cached::Starts(starts) => size_of_val(&starts[..]),
            Cached::Slim(cells) => cells.memory_bytes(),
            Cached::Merged(rows) => rows.get_array_memory_size(),
        } as u64
    }
}

pub struct Cache {
    entries: quick_cache::sync::Cache<u128, Cached, ByBytes>,
    /// Of one entry.
    pub(super) most_bytes: usize,
}

impl Cache {
    pub fn new(bytes: usize) -> Cache {
        // With few items expected it has few shards, so that large entries fit.
        Cache { entries: quick_cache::sync::Cache::with_weighter(64, bytes as u64, ByBytes), most_bytes: bytes / 8 }
    }

    pub(super) fn key(parts: &impl Serialize) -> u128 {
        xxh3_128(&codec::to_bytes(parts))
    }

    pub(super) fn get(&self, key: u128) -> Option<Cached> {
        self.entries.get(&key)
    }

    pub(super) fn put(&self, key: u128, cached: Cached) {
        if ByBytes.weight(&key, &cached) <= self.most_bytes as u64 {
            self.entries.insert(key, cached);
        }
    }
}
