//! Events that wait for their turn, so that those of all partitions come in the order of their times.

use anyhow::Result;
use serde_bytes::ByteBuf;

use super::gatherer::STEP_TIMERS;
use super::parcel::Event;
use super::state::{Kept, State};
use super::timers::Alarm;
use crate::packed::Packed;
use crate::store::Store;
use crate::store::keys::Shelf;
use crate::time::Micros;

const STEP_BYTES: usize = 2 << 20;

/// An event with its key. Its entry's own key is its partition and offset.
type Held = Option<Box<(ByteBuf, Event)>>;

impl Kept for Held {
    fn is_empty(&self) -> bool {
        self.is_none()
    }

    fn heap_bytes(&self) -> usize {
        self.as_ref().map_or(0, |held| 64 + held.0.len() + held.1.bytes())
    }

    fn rank(key: &[u8]) -> u64 {
        key.first_chunk().map_or(0, |place| u64::from_be_bytes(*place))
    }
}

pub struct Waiting(pub State<Held>);

impl Waiting {
    pub fn open(shelf: Shelf, store: &Store) -> Result<Waiting> {
        State::open(shelf, 1, &[], store).map(Waiting)
    }

    pub fn add<'a>(&mut self, events: impl Iterator<Item = (&'a [u8], Event)>, store: &Store) -> Result<()> {
        let (events, mut places): (Vec<_>, _) = (events.collect(), Packed::default());
        for (_, Event { origin: (partition, offset), time, .. }) in &events {
            // With the time, since a topic that is made anew has its offsets again.
            places.push_with(|key| {
                key.extend([(*partition as i64) << 48 | offset, *time].into_iter().flat_map(i64::to_be_bytes))
            });
        }
        for (entry, (key, event)) in self.0.find(&places, store)?.into_iter().zip(events) {
            self.0.arm(entry, Alarm::Write, event.due + 1);
            self.0.change(entry, |held, _| *held = Some(Box::new((ByteBuf::from(key), event))));
        }
        Ok(())
    }

    /// The next few that are due, with their keys.
    pub fn release(&mut self, until: Micros, store: &Store) -> Result<(Packed, Vec<Event>)> {
        let (mut keys, mut events, mut bytes) = (Packed::default(), Vec::new(), 0);
        while events.len() < STEP_TIMERS
            && bytes < STEP_BYTES
            && let Some(entry) = self.0.next_due(Alarm::Write, until, store)?
            && let Some(held) = self.0.change(entry, |held, _| held.take())
        {
            keys.push(&held.0);
            bytes += held.1.bytes();
            events.push(held.1);
        }
        Ok((keys, events))
    }
}
