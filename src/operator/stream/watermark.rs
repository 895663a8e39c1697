//! How far event time has come in one partition, judged by its records alone.

use serde::{Deserialize, Serialize};

use crate::time::Micros;

/// So many wrong clocks among so many records in a row do no harm.
pub const DOUBTED: usize = 10;
const AMONG: i64 = 1000;

/// The latest time that more than [`DOUBTED`] of any [`AMONG`] records in a row have reached.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Watermark {
    pub time: Micros,
    /// The times beyond it, the latest first, each with its offset.
    ahead: Vec<(Micros, i64)>,
}

impl Default for Watermark {
    fn default() -> Watermark {
        Watermark { time: Micros::MIN, ahead: Vec::new() }
    }
}

impl Watermark {
    #[inline]
    pub fn see(&mut self, time: Micros, offset: i64) {
        if time <= self.time {
            return;
        }
        self.ahead.retain(|(_, own)| (0..AMONG).contains(&(offset - own)));
        self.ahead.insert(self.ahead.partition_point(|(own, _)| *own > time), (time, offset));
        if self.ahead.len() > DOUBTED {
            self.time = self.ahead.pop().map_or(self.time, |(time, _)| time);
        }
    }
}
