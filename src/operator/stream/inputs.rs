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
    /// The time before which state has been freed, and that before which all has been written.
    closed: Option<Micros>,
    settled: Option<Micros>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Feed {
    watermark: Option<Micros>,
    punctual: Option<Micros>,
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
    fn reached(&self) -> Micros {
        self.watermark.max(self.punctual).unwrap_or(Micros::MIN)
    }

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
        feed.punctual = mark.punctual;
        if let Some(rest) = mark.rest.filter(|rest| rest.is_final) {
            feed.known_end = rest.offset;
        }
    }

    pub fn note_table(&mut self, partition: i32, partitions: i32, is_caught_up: bool) {
        self.tables.resize(self.tables.len().max(partitions.max(partition + 1) as usize), false);
        self.tables[partition as usize] = is_caught_up;
    }

    pub fn due(&mut self, stream: &Stream) -> Due {
        let has_table = !self.tables.is_empty() && self.tables.iter().all(|is_caught_up| *is_caught_up);
        if self.feeds.is_empty() || (matches!(stream.operation, Operation::Join(_)) && !has_table) {
            return Due { write: Micros::MIN, free: Micros::MIN };
        }
        let holding = self.feeds.iter().filter(|feed| feed.rest().is_none_or(|rest| !rest.is_long));
        let free = stream.closed(holding.map(|feed| feed.watermark).min().flatten().unwrap_or(Micros::MIN));
        self.closed = self.closed.max(Some(free));
        let active = self.feeds.iter().filter(|feed| feed.rest().is_none()).map(Feed::reached).min();
        Due { write: active.map_or(Micros::MAX, |time| time.saturating_sub(stream.wait)), free }
    }

    /// All that was `due` has been done.
    pub fn settle(&mut self, due: Due, stream: &Stream) {
        let of_resting = || self.feeds.iter().map(Feed::reached).filter(|time| *time > Micros::MIN).min();
        let time = if due.write < Micros::MAX { Some(due.write) } else { of_resting().map(|time| time - stream.wait) };
        self.settled = self.settled.max(time);
    }

    /// A sender lets through what is late by this only if it is new, has rested long, or was given a longer lateness.
    pub fn closed(&self) -> Micros {
        self.closed.unwrap_or(Micros::MIN)
    }

    pub fn settled(&self) -> Micros {
        self.settled.unwrap_or(Micros::MIN)
    }
}
