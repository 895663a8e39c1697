//! What a gatherer knows of its source's partitions, and so how far it may go.

use serde::{Deserialize, Serialize};

use super::parcel::{Mark, Rest};
use crate::pipeline::Stream;
use crate::pipeline::stream::Operation;
use crate::time::Micros;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Inputs {
    feeds: Vec<Feed>,
    /// By partition of a table, whether it has been read to its end.
    tables: Vec<bool>,
    /// State has been freed by this watermark.
    freed_by: Option<Micros>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Feed {
    watermark: Option<Micros>,
    rest: Option<Rest>,
    /// As another partition's sender has seen it.
    known_end: i64,
}

/// Timers up to these times are due.
#[derive(Debug, Clone, Copy)]
pub struct Due {
    /// `Micros::MAX` while all partitions rest.
    pub write: Micros,
    pub free: Micros,
}

impl Feed {
    fn rest(&self) -> Option<Rest> {
        self.rest.filter(|rest| rest.offset >= self.known_end)
    }
}

impl Inputs {
    fn feed(&mut self, partition: i32) -> &mut Feed {
        self.feeds.resize(self.feeds.len().max(partition as usize + 1), Feed::default());
        &mut self.feeds[partition as usize]
    }

    pub fn hear(&mut self, partition: i32) {
        self.feed(partition).rest = None;
    }

    pub fn note(&mut self, mark: &Mark) {
        self.feed(mark.partitions - 1);
        for (feed, end) in self.feeds.iter_mut().zip(&mark.ends) {
            feed.known_end = *end;
        }
        let feed = self.feed(mark.partition);
        (feed.watermark, feed.rest) = (feed.watermark.max(Some(mark.watermark)), mark.rest);
        if let Some(rest) = mark.rest.filter(|rest| rest.is_final) {
            feed.known_end = rest.offset;
        }
    }

    pub fn note_table(&mut self, partition: i32, partitions: i32, is_caught_up: bool) {
        self.tables.resize(self.tables.len().max(partitions.max(partition + 1) as usize), false);
        self.tables[partition as usize] = is_caught_up;
    }

    /// The least watermark of the partitions that `count`.
    fn least(&self, counts: impl Fn(Option<Rest>) -> bool) -> Option<Micros> {
        self.feeds.iter().filter(|feed| counts(feed.rest())).map(|feed| feed.watermark.unwrap_or(Micros::MIN)).min()
    }

    pub fn due(&mut self, stream: &Stream) -> Due {
        let has_table = !self.tables.is_empty() && self.tables.iter().all(|is_caught_up| *is_caught_up);
        if self.feeds.is_empty() || (matches!(stream.operation, Operation::Join(_)) && !has_table) {
            return Due { write: Micros::MIN, free: Micros::MIN };
        }
        let held = self.least(|rest| rest.is_none_or(|rest| !rest.is_long)).unwrap_or(Micros::MIN);
        self.freed_by = self.freed_by.max(Some(held));
        Due {
            write: self.least(|rest| rest.is_none()).map_or(Micros::MAX, |time| time.saturating_sub(stream.wait)),
            free: held.saturating_sub(stream.wait + stream.lateness),
        }
    }

    /// Only a partition that is new, or has rested long, can send what is late by this.
    pub fn freed_by(&self) -> Micros {
        self.freed_by.unwrap_or(Micros::MIN)
    }
}
