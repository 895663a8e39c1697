//! Groups' numbers in memory.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::packed::Packed;

/// Numbers keys from 0, in the order that they are first seen.
#[derive(Default)]
pub struct GroupTable {
    entries: HashTable<Entry>,
    keys: Packed,
    hasher: RandomState,
}

/// Most keys fit in `head`, so that finding one touches no other memory.
struct Entry {
    head: [u64; 2],
    length: u32,
    group: u32,
}

const HEAD_BYTES: usize = 16;

impl GroupTable {
    /// The number of each key.
    pub fn number(&mut self, wanted: &Packed) -> Vec<u32> {
        let GroupTable { entries, keys, hasher } = self;
        let hash = |head: [u64; 2], key: &[u8]| {
            if key.len() <= HEAD_BYTES { hasher.hash_one((head[0], head[1])) } else { hasher.hash_one(key) }
        };
        let number = |index| {
            let (key, head) = (wanted.get(index), wanted.head(index));
            let head = [head as u64, (head >> 64) as u64];
            let is_it = |entry: &Entry| {
                entry.head == head
                    && entry.length as usize == key.len()
                    && (key.len() <= HEAD_BYTES || keys.get(entry.group as usize) == key)
            };
            if let Some(entry) = entries.find(hash(head, key), is_it) {
                return entry.group;
            }
            let group = keys.len() as u32;
            keys.push(key);
            let rehash = |entry: &Entry| {
                hash(entry.head, if entry.length as usize <= HEAD_BYTES { &[] } else { keys.get(entry.group as usize) })
            };
            entries.insert_unique(hash(head, key), Entry { head, length: key.len() as u32, group }, rehash);
            group
        };
        (0..wanted.len()).map(number).collect()
    }

    pub fn keys(&self) -> &Packed {
        &self.keys
    }

    pub fn memory_bytes(&self) -> usize {
        self.entries.allocation_size() + self.keys.heap_bytes()
    }
}
