//! `unique_key`: an event is dropped if one with its key was kept less than `unique_for` from its time.

use anyhow::Result;
use datafusion::arrow::buffer::BooleanBuffer;

use super::gatherer::{Bench, Operator, STEP_TIMERS};
use super::inputs::Due;
use super::parcel::{Batch, Event, Reader};
use super::state::{Kept, Saved, State};
use super::timers::Alarm;
use crate::packed::Packed;
use crate::pipeline::Stream;
use crate::store::Store;
use crate::store::keys::Shelf;
use crate::time::Micros;

/// Of the events that were kept.
type Times = Vec<Micros>;

impl Kept for Times {
    fn is_empty(&self) -> bool {
        self.is_empty()
    }

    fn heap_bytes(&self) -> usize {
        self.capacity() * size_of::<Micros>()
    }
}

pub struct Unique {
    period: Micros,
    reader: Reader,
    state: State<Times>,
}

impl Unique {
    pub fn open(period: Micros, stream: &Stream, shelf: Shelf, store: &Store) -> Result<Unique> {
        Ok(Unique {
            period,
            reader: Reader::new(&stream.source, &stream.used)?,
            state: State::open(shelf, 0, &[], store)?,
        })
    }
}

impl Operator for Unique {
    fn take_events(&mut self, keys: &Packed, events: Vec<Event>, bench: &mut Bench) -> Result<()> {
        let (mut kept, mut traces) = (Batch::default(), Vec::new());
        for ((entry, key), event) in self.state.find(keys, bench.store)?.into_iter().zip(keys.iter()).zip(&events) {
            if self.state.get(entry).iter().any(|time| (time - event.time).abs() < self.period.max(1)) {
                continue;
            }
            if !key.is_empty() {
                self.state.change(entry, |times, _| times.push(event.time));
                self.state.arm(entry, Alarm::Free, event.time + self.period + 1);
            }
            if !event.is_past {
                kept.push(Some(event));
                traces.push(event.trace(bench.settled));
            }
        }
        let wanted = BooleanBuffer::new_set(kept.origins.len());
        bench.out.select(bench.stream, kept.read(&mut self.reader)?.rows, &wanted, |row| traces[row])
    }

    fn step(&mut self, due: Due, bench: &mut Bench) -> Result<bool> {
        for done in 0..STEP_TIMERS {
            let Some(entry) = self.state.next_due(Alarm::Free, due.free, bench.store)? else { return Ok(done > 0) };
            self.state.change(entry, |times, _| times.retain(|time| time + self.period >= due.free));
            let earliest = self.state.get(entry).iter().min().copied();
            earliest.into_iter().for_each(|time| self.state.arm(entry, Alarm::Free, time + self.period + 1));
        }
        Ok(true)
    }

    fn state(&mut self) -> &mut dyn Saved {
        &mut self.state
    }
}
