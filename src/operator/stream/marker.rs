//! Telling a stream's gatherers how a partition of its source stands: how far event time has come, and whether it rests.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::arrivals::Arrivals;
use super::out::Out;
use super::parcel::{Mark, Parcel, Rest};
use super::watermark::{DOUBTED, Watermark};
use crate::log::Topic;
use crate::pipeline::Stream;
use crate::pipeline::stream::Operation;
use crate::time::{MINUTE, Micros, SECOND};

/// A partition rests once it has had nothing for this long.
const IDLE: Micros = 8 * SECOND;
const MARK_INTERVAL: Micros = SECOND;
/// After waking, a join gives its table this long to show that it has news too.
const TABLE_WAIT: Micros = 3 * SECOND;

/// What is stored of a first stage.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Clock {
    pub watermark: Watermark,
    /// By the wall clock. Zero until it has been opened.
    last_heard: Micros,
    last_mark: Option<Mark>,
    /// The latest event time that was not ahead of the wall clock, and the last offset that came over `wait` after it.
    latest: Option<Micros>,
    last_tardy: Option<i64>,
}

pub struct Marker {
    stream: Arc<Stream>,
    partition: i32,
    /// As last seen, and when.
    ends: Vec<i64>,
    seen_at: Micros,
    /// When and at which offset it woke, until a mark has given the ends since then.
    waking: Option<(Micros, i64)>,
    is_awake: bool,
    marked_at: Micros,
    has_unmarked_rows: bool,
}

impl Marker {
    pub fn new(stream: &Arc<Stream>, partition: i32) -> Marker {
        Marker {
            stream: stream.clone(),
            partition,
            ends: Vec::new(),
            seen_at: Micros::MIN,
            waking: None,
            is_awake: false,
            marked_at: Micros::MIN,
            has_unmarked_rows: false,
        }
    }

    pub fn see(&mut self, topic: &Topic, now: Micros) {
        (self.ends, self.seen_at) = (topic.ends(), now);
    }

    /// The stage stood at `offset`.
    pub fn hear(&mut self, arrivals: &Arrivals, offset: i64, clock: &mut Clock, now: Micros) {
        if !std::mem::replace(&mut self.is_awake, true) {
            self.waking = Some((now, offset));
        }
        (clock.last_heard, self.has_unmarked_rows) = (now, true);
        for row in (&arrivals.past | &arrivals.present).set_indices() {
            match arrivals.events.times[row] {
                time if time < now - self.stream.wait => clock.last_tardy = Some(arrivals.traces[row].origin.1),
                time => clock.latest = clock.latest.max(Some(time).filter(|time| *time <= now)),
            }
        }
    }

    /// Sends a mark if there is news, and if one is due or `is_wanted`. Says whether it did.
    pub fn mark(&mut self, clock: &mut Clock, offset: i64, now: Micros, is_wanted: bool, out: &mut Out) -> bool {
        if clock.last_heard == 0 {
            clock.last_heard = now;
        }
        let is_at_end = self.ends.get(self.partition as usize).is_some_and(|end| offset >= *end);
        let was_final = |rest: &Rest| rest.is_final && rest.offset == offset && is_at_end;
        let last_rest = clock.last_mark.as_ref().and_then(|mark| mark.rest);
        let is_idle = is_at_end && self.seen_at >= clock.last_heard + IDLE;
        let rest = is_idle.then(|| self.rest(clock, offset, false)).or(last_rest.filter(was_final));
        (is_wanted || now >= self.marked_at.saturating_add(MARK_INTERVAL))
            && self.send_mark(clock, offset, rest, now, out)
    }

    /// A run ends at `offset`.
    pub fn end(&mut self, clock: &mut Clock, offset: i64, now: Micros, out: &mut Out) {
        let is_said = |rest: Rest| {
            rest.offset == offset && !self.is_awake && rest.is_long == self.rest(clock, offset, true).is_long
        };
        if !clock.last_mark.as_ref().and_then(|mark| mark.rest).is_some_and(is_said) {
            self.send_mark(clock, offset, Some(self.rest(clock, offset, true)), now, out);
        }
    }

    fn rest(&self, clock: &Clock, offset: i64, is_final: bool) -> Rest {
        let is_long = clock.last_heard > 0 && self.seen_at >= clock.last_heard + self.stream.lateness.max(MINUTE);
        Rest { offset, is_final, is_long }
    }

    fn send_mark(&mut self, clock: &mut Clock, offset: i64, rest: Option<Rest>, now: Micros, out: &mut Out) -> bool {
        let table_wait = if matches!(self.stream.operation, Operation::Join(_)) { TABLE_WAIT } else { 0 };
        let own_end = self.ends.get(self.partition as usize).copied().unwrap_or(0);
        let woken =
            self.waking.take_if(|(at, offset)| rest.is_some() || (own_end > *offset && now >= *at + table_wait));
        let watermark = if self.waking.is_some() { Micros::MIN } else { clock.watermark.time };
        // On a quiet topic, ten records take long. A clock that the wall clock bears out needs no others to do so.
        let is_punctual =
            self.waking.is_none() && clock.last_tardy.is_none_or(|tardy| offset - tardy > DOUBTED as i64 + 1);
        let punctual = clock.latest.filter(|_| is_punctual);
        let (partition, partitions) = (self.partition, self.ends.len() as i32);
        let mark = Mark { partition, partitions, watermark, punctual, rest, ends: Vec::new() };
        let is_news = self.has_unmarked_rows || woken.is_some() || clock.last_mark.as_ref() != Some(&mark);
        // One that has not read yet would only take back its rest.
        if !is_news || partitions == 0 || (rest.is_none() && !self.is_awake) {
            return false;
        }
        let is_final = rest.is_some_and(|rest| rest.is_final);
        let ends = if woken.is_some() && !is_final { self.ends.clone() } else { Vec::new() };
        out.broadcast(&Parcel::Mark(Mark { ends, ..mark.clone() }));
        (clock.last_mark, self.marked_at, self.has_unmarked_rows) = (Some(mark), now, false);
        self.is_awake = rest.is_none();
        true
    }
}
