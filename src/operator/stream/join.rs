//! A join: each event gets the version of its key's row that held at its time.

use anyhow::Result;
use datafusion::arrow::array::BooleanArray;
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::nullif;
use serde::{Deserialize, Serialize};

use super::gatherer::{Bench, Operator, STEP_TIMERS};
use super::inputs::Due;
use super::parcel::{Batch, Event, Reader};
use super::state::{Kept, Saved, State};
use super::timers::Alarm;
use crate::packed::Packed;
use crate::pipeline::{Metadata, Stream, stream};
use crate::sql::batch_of;
use crate::store::Store;
use crate::store::keys::Shelf;
use crate::time::{self, Micros};

#[derive(Default, Serialize, Deserialize)]
struct History {
    /// By time, and then by offset. One without a value is a deletion.
    versions: Vec<Event>,
    /// The latest event that has been joined, while a version can still be late for it.
    joined: Option<Micros>,
}

impl Kept for History {
    fn is_empty(&self) -> bool {
        self.versions.is_empty()
    }

    fn heap_bytes(&self) -> usize {
        self.versions.capacity() * self.versions.first().map_or(0, Event::bytes)
    }
}

pub struct Join {
    table_topic: String,
    keeps_unmatched: bool,
    reader: Reader,
    table_reader: Reader,
    state: State<History>,
}

impl Join {
    pub fn open(join: &stream::Join, stream: &Stream, shelf: Shelf, store: &Store) -> Result<Join> {
        let metadata = Metadata::ALL.map(|own| datafusion::prelude::ident(own.name()));
        Ok(Join {
            table_topic: join.table.source.topic.clone(),
            keeps_unmatched: join.keeps_unmatched,
            reader: Reader::new(&stream.source, &stream.used)?,
            table_reader: Reader::new(&join.table.source, &metadata)?,
            state: State::open(shelf, 0, &[], store)?,
        })
    }

    /// Sets the timer for when something of the entry can be forgotten.
    fn arm(&mut self, entry: u32) {
        let History { versions, joined } = self.state.get(entry);
        let deletion = versions.first().filter(|first| first.value.is_none());
        let first = deletion.or(versions.get(1)).map(|version| version.time).into_iter().chain(*joined).min();
        first.into_iter().for_each(|time| self.state.arm(entry, Alarm::Free, time + 1));
    }
}

impl Operator for Join {
    fn take_versions(&mut self, keys: &Packed, versions: Vec<Event>, bench: &mut Bench) -> Result<()> {
        for (entry, version) in self.state.find(keys, bench.store)?.into_iter().zip(versions) {
            if let Some(joined) = self.state.get(entry).joined.filter(|joined| *joined >= version.time) {
                let [own, joined] =
                    [version.time, joined].map(|time| time::display(time, bench.stream.source.spelling.zone));
                let reason = format!(
                    "a late version: it is of {own}, and stream {} had joined events up to {joined}",
                    bench.stream.name
                );
                bench.out.counts.late_versions += 1;
                bench.out.report(
                    Some(&self.table_topic),
                    version.origin,
                    None,
                    reason,
                    version.record().value.unwrap_or_default(),
                );
            }
            self.state.change(entry, |History { versions, .. }, _| {
                versions.reserve_exact(usize::from(versions.is_empty()));
                versions.insert(
                    versions.partition_point(|own| (own.time, own.origin) <= (version.time, version.origin)),
                    version,
                )
            });
            self.arm(entry);
        }
        Ok(())
    }

    fn take_events(&mut self, keys: &Packed, events: Vec<Event>, bench: &mut Bench) -> Result<()> {
        let (mut left, mut right, mut traces) = (Batch::default(), Batch::default(), Vec::new());
        for (entry, event) in self.state.find(keys, bench.store)?.into_iter().zip(&events) {
            let versions = &self.state.get(entry).versions;
            let version = versions[..versions.partition_point(|own| own.time <= event.time)].last();
            let version = version.filter(|version| version.value.is_some());
            if version.is_some() || self.keeps_unmatched {
                left.push(Some(event));
                right.push(version);
                traces.push(event.trace(bench.settled));
            }
            self.state.change(entry, |history, _| history.joined = history.joined.max(Some(event.due)));
            self.arm(entry);
        }
        let (count, found) = (left.origins.len(), right.read(&mut self.table_reader)?);
        let (mut columns, is_missing) =
            (left.read(&mut self.reader)?.rows.columns().to_vec(), BooleanArray::new(!&found.usable, None));
        for column in found.rows.columns() {
            columns.push(nullif(column, &is_missing)?);
        }
        bench.out.select(bench.stream, batch_of(columns, count)?, &BooleanBuffer::new_set(count), |row| traces[row])
    }

    fn step(&mut self, due: Due, bench: &mut Bench) -> Result<bool> {
        for done in 0..STEP_TIMERS {
            let Some(entry) = self.state.next_due(Alarm::Free, due.free, bench.store)? else { return Ok(done > 0) };
            self.state.change(entry, |History { versions, joined }, _| {
                let old = versions.partition_point(|version| version.time < due.free);
                let still_holds = versions[..old].last().is_some_and(|version| version.value.is_some());
                versions.drain(..old - usize::from(still_holds));
                joined.take_if(|joined| *joined < due.free);
            });
            self.arm(entry);
        }
        Ok(true)
    }

    fn state(&mut self) -> &mut dyn Saved {
        &mut self.state
    }
}
