//! How long a partition's unread records have waited.
//!
//! It goes by when each end of the partition was first seen, and not by the records' own times, so
//! an idle topic and a topic of old events both have no lag once they have been read.

use std::collections::VecDeque;

use crate::time::Micros;

const MAX_SIGHTINGS: usize = 256;

#[derive(Default)]
pub struct Backlog {
    /// Rising ends, each with when it was first seen.
    sightings: VecDeque<(i64, Micros)>,
}

impl Backlog {
    pub fn see(&mut self, end: i64, next_offset: i64, now: Micros) {
        self.sightings.retain(|&(seen, _)| next_offset < seen && seen <= end);
        if end > self.sightings.back().map_or(next_offset, |&(seen, _)| seen) {
            self.sightings.push_back((end, now));
        }
        // Neighbours merge into the later end at the earlier time, so that lag is never understated.
        if self.sightings.len() > MAX_SIGHTINGS {
            self.sightings =
                self.sightings.make_contiguous().chunks(2).map(|pair| (pair[pair.len() - 1].0, pair[0].1)).collect();
        }
    }

    /// When the record at `next_offset` was first seen, if it has been.
    pub fn waiting_since(&self, next_offset: i64) -> Option<Micros> {
        self.sightings.iter().find(|&&(end, _)| end > next_offset).map(|&(_, seen_at)| seen_at)
    }
}
