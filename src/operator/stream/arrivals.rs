//! A batch of a source's events, as a stream's first stage meets them.

use datafusion::arrow::buffer::BooleanBuffer;

use super::watermark::Watermark;
use crate::log::{Record, Records, Trace};
use crate::operator::Events;
use crate::store::StageBuild;
use crate::time::Micros;

pub struct Arrivals<'a> {
    pub events: &'a Events,
    /// The events that are new to the stage: those after the stream's start, and those before.
    pub present: BooleanBuffer,
    pub past: BooleanBuffer,
    /// For each row. Its watermark is the partition's before it.
    pub traces: Vec<Trace>,
    records: &'a Records,
    first: usize,
}

impl<'a> Arrivals<'a> {
    /// The rows are the `records` from the `first` on.
    pub fn new(
        (events, fresh): (&'a Events, &BooleanBuffer),
        (records, first): (&'a Records, usize),
        (stage, partition): (&StageBuild, i32),
        is_of_stream: bool,
        watermark: &mut Watermark,
    ) -> Arrivals<'a> {
        let trace = |row: usize| {
            let (offset, given) = (
                records.offset(first + row),
                is_of_stream.then(|| Trace::read(records.headers(first + row))).flatten(),
            );
            let is_before =
                |(_, ends): &&(u32, Vec<i64>)| ends.get(partition as usize).is_some_and(|end| offset < *end);
            let own = stage.starts.iter().find(is_before).map(|(generation, _)| *generation);
            let before = own.into_iter().chain(given.and_then(|(_, before)| before)).min();
            let reached: Micros = given.map_or(watermark.time, |(given, _)| given.max(watermark.time));
            match given {
                _ if !fresh.value(row) => {}
                Some(_) => watermark.time = reached,
                None => watermark.see(events.times[row], offset),
            }
            Trace { origin: (partition, offset), watermark: reached, before }
        };
        let traces: Vec<_> = (0..fresh.len()).map(trace).collect();
        let is_past =
            |row: usize| stage.starts_now && traces[row].before.is_some_and(|before| before <= stage.generation);
        let past = fresh & &BooleanBuffer::collect_bool(fresh.len(), is_past);
        Arrivals { events, present: fresh & &!&past, past, traces, records, first }
    }

    pub fn record(&self, row: usize) -> Record<'a> {
        self.records.get(self.first + row)
    }
}
