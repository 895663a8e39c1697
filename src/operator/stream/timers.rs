//! The timers of one kind, in order: those of the keys in memory, and how far the stored ones have been brought there.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::packed::Packed;
use crate::store::Store;
use crate::store::keys::{self, BucketKey};
use crate::time::Micros;

const LOADED_AT_ONCE: usize = 256;

/// Writing goes by the partitions that are active, and freeing also by those that rest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Alarm {
    Write,
    Free,
}

/// A time, and a rank among the timers of that time.
pub type Turn = (Micros, u64);

pub struct Timers {
    /// What the stored ones' keys begin with. Then come their turn and their own key.
    prefix: BucketKey,
    /// With each one's entry. Those that have been set anew stay until they come up.
    heap: BinaryHeap<Reverse<(Turn, u32)>>,
    /// The first stored one that may not be in memory.
    unloaded: Option<Vec<u8>>,
}

impl Timers {
    pub fn new(prefix: BucketKey, has_stored: bool) -> Timers {
        let mut timers = Timers { prefix, heap: BinaryHeap::new(), unloaded: None };
        timers.unloaded = has_stored.then(|| timers.stored_key((Micros::MIN, 0), &[]));
        timers
    }

    pub fn stored_key(&self, (time, rank): Turn, key: &[u8]) -> Vec<u8> {
        [&self.prefix[..], &keys::ordered(time), &rank.to_be_bytes(), key].concat()
    }

    fn split(stored_key: &[u8]) -> Option<(Turn, &[u8])> {
        let (time, rest) = stored_key.get(keys::BUCKET_BYTES..)?.split_first_chunk()?;
        let (rank, key) = rest.split_first_chunk()?;
        Some(((keys::unordered(*time), u64::from_be_bytes(*rank)), key))
    }

    pub fn push(&mut self, turn: Turn, entry: u32) {
        self.heap.push(Reverse((turn, entry)));
    }

    /// Keys that must be in memory before the next timer up to `until` is known.
    pub fn wanted_keys(&mut self, until: Micros, store: &Store) -> Result<Option<Packed>> {
        let first = self.heap.peek().map_or((until, u64::MAX), |Reverse((turn, _))| (*turn).min((until, u64::MAX)));
        let Some(from) = self.unloaded.take_if(|key| Timers::split(key).is_some_and(|(turn, _)| turn <= first)) else {
            return Ok(None);
        };
        let (mut cursor, mut wanted) = (store.cursor(), Packed::default());
        cursor.seek(&from);
        while let Some((stored_key, _)) = cursor.entry()?.filter(|(key, _)| key.starts_with(&self.prefix)) {
            let ((time, _), key) = Timers::split(stored_key).context("a stored timer is damaged")?;
            if time > until || wanted.len() == LOADED_AT_ONCE {
                self.unloaded = Some(stored_key.to_vec());
                break;
            }
            wanted.push(key);
            cursor.advance();
        }
        Ok(Some(wanted))
    }

    pub fn pop(&mut self, until: Micros) -> Option<(Micros, u32)> {
        self.heap.peek().filter(|Reverse(((time, _), _))| *time <= until)?;
        self.heap.pop().map(|Reverse(((time, _), entry))| (time, entry))
    }

    pub fn memory_bytes(&self) -> usize {
        self.heap.capacity() * size_of::<(Turn, u32)>()
    }
}
