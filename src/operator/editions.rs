//! Numbers for what the store holds of a fold's buckets, under which queries can cache what they make of them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hashbrown::HashMap;

use crate::time::Micros;

const MAX_BUCKETS: usize = 2048;

pub struct Editions {
    /// Of all its cells together.
    pub current: u64,
    /// Of the buckets that queries have asked about, by start and level.
    asked: HashMap<(Micros, usize), u64>,
}

fn fresh() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed)
}

impl Default for Editions {
    fn default() -> Editions {
        Editions { current: fresh(), asked: HashMap::new() }
    }
}

impl Editions {
    pub fn of(&mut self, buckets: &[(Micros, usize)]) -> Vec<u64> {
        if buckets.len() > MAX_BUCKETS {
            return buckets.iter().map(|_| fresh()).collect();
        } else if self.asked.len() > MAX_BUCKETS {
            self.asked.clear();
        }
        buckets.iter().map(|bucket| *self.asked.entry(*bucket).or_insert_with(fresh)).collect()
    }

    /// These buckets, by level and start, have just been stored.
    pub fn renew(&mut self, changed: impl Iterator<Item = (usize, Micros)>) {
        self.current = fresh();
        for (level, start) in changed {
            self.asked.remove(&(start, level));
        }
    }
}
