//! A stream's first stage, where it has two: it judges lateness, and sends each event to its key's partition.

use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{ArrayRef, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::logical_expr::Expr;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::arrivals::Arrivals;
use super::out::Out;
use super::parcel::{Event, Mark, Parcel, Rest, Rows};
use super::watermark::{DOUBTED, Watermark};
use crate::log::Topic;
use crate::operator::events::NamedExpr;
use crate::operator::fold_plan::narrow;
use crate::packed::Packed;
use crate::pipeline::stream::{Operation, Window};
use crate::pipeline::{Stream, Summary};
use crate::sql::batch_of;
use crate::summary::encode_keys;
use crate::time::{MINUTE, Micros, SECOND};

/// A partition rests once it has had nothing for this long.
const IDLE: Micros = 8 * SECOND;
const MARK_INTERVAL: Micros = SECOND;
/// After waking, a join gives its table this long to show that it has news too.
const TABLE_WAIT: Micros = 3 * SECOND;

/// What is stored of a sender.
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

pub struct Sender {
    stream: Arc<Stream>,
    partition: i32,
    filters: Vec<NamedExpr>,
    key: Vec<NamedExpr>,
    columns: Vec<usize>,
    /// As last seen, and when.
    ends: Vec<i64>,
    seen_at: Micros,
    /// When and at which offset it woke, until a mark has given the ends since then.
    waking: Option<(Micros, i64)>,
    is_awake: bool,
    marked_at: Micros,
    has_unmarked_rows: bool,
}

/// The positions of the source's columns that a window's measures read.
pub fn measured_columns(summary: &Summary) -> Vec<usize> {
    let used: Vec<_> = summary.measures.iter().flat_map(|own| own.expressions()).flat_map(Expr::column_refs).collect();
    let mut named: Vec<_> = summary.source.schema.fields().iter().map(|field| field.name()).zip(0..).collect();
    // The order of a source's columns may change while rows are on their way.
    named.sort();
    named.into_iter().filter(|(name, _)| used.iter().any(|column| column.name == **name)).map(|(_, at)| at).collect()
}

pub fn partition_of(key: &[u8], partitions: i32) -> usize {
    (((xxh3_64(key) >> 32) * partitions as u64) >> 32) as usize
}

impl Stream {
    /// The time that is closed once event time has `reached` so far.
    pub(super) fn closed(&self, reached: Micros) -> Micros {
        reached.saturating_sub(self.wait + self.lateness)
    }

    #[inline]
    pub(super) fn is_late(&self, time: Micros, closed: Micros) -> bool {
        time < closed
            && match self.operation {
                Operation::Window(Window::Timed { pane, .. }, _) => {
                    pane.bucket(time, self.source.spelling.zone).end <= closed
                }
                Operation::Window(Window::Session { gap }, _) => time + gap < closed,
                Operation::Window(Window::Counted { .. }, _) => false,
                _ => true,
            }
    }
}

impl Sender {
    pub fn new(stream: &Arc<Stream>, partition: i32) -> Result<Sender> {
        let compile =
            |exprs: &[Expr]| exprs.iter().map(|expr| NamedExpr::new(expr, &stream.source)).collect::<Result<_>>();
        let summary =
            if let Operation::Window(_, grouping) = &stream.operation { Some(&*grouping.summary) } else { None };
        Ok(Sender {
            stream: stream.clone(),
            partition,
            filters: compile(summary.map_or(&[], |summary| &summary.filters))?,
            key: compile(&stream.regrouping_key())?,
            columns: summary.map(measured_columns).unwrap_or_default(),
            ends: Vec::new(),
            seen_at: Micros::MIN,
            waking: None,
            is_awake: false,
            marked_at: Micros::MIN,
            has_unmarked_rows: false,
        })
    }

    pub fn see(&mut self, topic: &Topic, now: Micros) {
        (self.ends, self.seen_at) = (topic.ends(), now);
    }

    /// The stage stood at `offset`.
    pub fn take(
        &mut self,
        arrivals: &Arrivals,
        offset: i64,
        clock: &mut Clock,
        now: Micros,
        out: &mut Out,
    ) -> Result<()> {
        if !std::mem::replace(&mut self.is_awake, true) {
            self.waking = Some((now, offset));
        }
        clock.last_heard = now;
        for row in (&arrivals.past | &arrivals.present).set_indices() {
            match arrivals.events.times[row] {
                time if time < now - self.stream.wait => clock.last_tardy = Some(arrivals.traces[row].origin.1),
                time => clock.latest = clock.latest.max(Some(time).filter(|time| *time <= now)),
            }
        }
        // A join has no state to make from the past.
        if arrivals.past.count_set_bits() > 0 && !matches!(self.stream.operation, Operation::Join(_)) {
            self.send(arrivals, true, out)?;
        }
        self.send(arrivals, false, out)
    }

    fn send(&mut self, arrivals: &Arrivals, are_past: bool, out: &mut Out) -> Result<()> {
        let (Arrivals { events, traces, .. }, fresh) =
            (arrivals, if are_past { &arrivals.past } else { &arrivals.present });
        let (stream, mut flaws, origin) = (&*self.stream, Vec::new(), |row: usize| traces[row].origin);
        let wanted = narrow(&events.rows, fresh.clone(), &self.filters, &mut flaws)?;
        let key = self.key.iter().map(|part| part.evaluate(&events.rows, &wanted, &mut flaws));
        let key = key.collect::<Result<Vec<_>>>()?;
        out.fail_each(flaws, origin);
        let mut rows = Vec::with_capacity(wanted.len());
        for row in wanted.set_indices() {
            let (time, closed) = (events.times[row], stream.closed(traces[row].watermark));
            if !stream.is_late(time, closed) {
                rows.push(row);
            } else if !are_past {
                out.late(stream, origin(row), (time, closed), arrivals.record(row).value.unwrap_or_default());
            }
        }
        let keys = encode_keys(&key, &rows)?;
        let has_key =
            |at: usize| key.iter().all(|part| part.logical_nulls().is_none_or(|nulls| nulls.is_valid(rows[at])));
        let pack = |chosen: &[usize]| {
            let mut own_keys = Packed::default();
            if matches!(stream.operation, Operation::Window(..)) {
                chosen.iter().for_each(|at| own_keys.push(keys.get(*at)));
                let numbers = UInt32Array::from_iter_values(chosen.iter().map(|at| rows[*at] as u32));
                let columns = self.columns.iter().map(|at| take(events.rows.column(*at), &numbers, None));
                return Ok(Parcel::Rows(Rows {
                    partition: self.partition,
                    are_past,
                    keys: own_keys,
                    times: chosen.iter().map(|at| events.times[rows[*at]]).collect(),
                    offsets: chosen.iter().map(|at| origin(rows[*at]).1).collect(),
                    columns: batch_of(columns.collect::<Result<Vec<ArrayRef>, _>>()?, chosen.len())?,
                }));
            }
            // A pattern's NULL is a group like any other. Elsewhere it equals nothing, which an empty key says.
            let is_pattern = matches!(stream.operation, Operation::Pattern(..));
            chosen.iter().for_each(|&at| own_keys.push(if is_pattern || has_key(at) { keys.get(at) } else { &[] }));
            let event = |&at: &usize| {
                let (time, reached) = (events.times[rows[at]], traces[rows[at]].watermark);
                let latest = reached.saturating_add(stream.wait + stream.lateness);
                let due = if is_pattern || reached == Micros::MIN { time } else { time.min(latest) };
                let mut event = Event::of(arrivals.record(rows[at]), self.partition, time);
                (event.due, event.is_past, event.before) = (due, are_past, traces[rows[at]].before);
                event
            };
            Ok(Parcel::Events(own_keys, chosen.iter().map(event).collect()))
        };
        let mut by_partition = vec![Vec::new(); out.partitions as usize];
        keys.iter().enumerate().for_each(|(at, key)| by_partition[partition_of(key, out.partitions)].push(at));
        for (partition, chosen) in (0..).zip(&by_partition) {
            out.send(partition, chosen, &pack, &|at| origin(rows[at]))?;
        }
        self.has_unmarked_rows |= !rows.is_empty();
        Ok(())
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
