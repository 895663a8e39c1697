//! The keys of the store. Numbers are big-endian, so that keys sort as their parts do.
//!
//! ```text
//! 0: u32                                                      the catalog
//! 0: u32, 1                                                   the link to a catalog in Kafka
//! 0: u32, 2, partition: u32, topic                            how far a changelog has been applied
//! 0: u32, 3, topic, 0, a unit's key                           what the changelog holds of that unit
//! 0: u32, 4, 0: u32                                           the last output for a log without transactions
//! build: u32, partition: u32, 0                               the build's progress
//! build: u32, partition: u32, 1                               an index's ledger
//! build: u32, partition: u32, 2                               an index's or a stage's recent rejects
//! build: u32, partition: u32, 3                               how many records a stage has written
//! build: u32, partition: u32, 16 + level, bucket: i64, group  a cell
//! build: u32, partition: u32, 64 + state, part: u64, key       a stream's value, or its timer
//! ```

use std::ops::Range;

use super::BuildId;
use crate::log::Place;
use crate::time::Micros;

pub const CATALOG: [u8; 4] = [0; 4];
pub const LINK: [u8; 5] = [0, 0, 0, 0, 1];
pub const STAMPS: [u8; 5] = [0, 0, 0, 0, 2];
const MANIFESTS: [u8; 5] = [0, 0, 0, 0, 3];
pub const OUTBOXES: [u8; 9] = [0, 0, 0, 0, 4, 0, 0, 0, 0];
const FIRST_LEVEL: u8 = 16;
const FIRST_STREAM_STATE: u8 = 64;
/// Flipping it makes negative times sort first.
const SIGN_BIT: u64 = 1 << 63;

pub const BUCKET_BYTES: usize = 17;
pub type BucketKey = [u8; BUCKET_BYTES];

/// One build's keys for one partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shelf {
    pub build: BuildId,
    pub partition: i32,
}

impl Shelf {
    fn key(self, kind: u8) -> [u8; 9] {
        let mut key = [kind; 9];
        key[..4].copy_from_slice(&self.build.to_be_bytes());
        key[4..8].copy_from_slice(&self.partition.to_be_bytes());
        key
    }

    pub fn of(key: &[u8]) -> Option<Shelf> {
        let (build, rest) = key.split_first_chunk()?;
        Some(Shelf { build: BuildId::from_be_bytes(*build), partition: i32::from_be_bytes(*rest.first_chunk()?) })
    }

    pub fn keys(self) -> Range<Vec<u8>> {
        self.progress().into()..Shelf { partition: self.partition + 1, ..self }.progress().into()
    }

    pub fn progress(self) -> [u8; 9] {
        self.key(0)
    }

    pub fn ledger(self) -> [u8; 9] {
        self.key(1)
    }

    pub fn rejects(self) -> [u8; 9] {
        self.key(2)
    }

    pub fn written(self) -> [u8; 9] {
        self.key(3)
    }

    fn unit(self, kind: u8, part: [u8; 8]) -> BucketKey {
        let mut key = [0; BUCKET_BYTES];
        key[..9].copy_from_slice(&self.key(kind));
        key[9..].copy_from_slice(&part);
        key
    }

    /// What the keys of a bucket's cells begin with.
    pub fn bucket(self, level: usize, start: Micros) -> BucketKey {
        self.unit(FIRST_LEVEL + level as u8, ordered(start))
    }

    pub fn stream_state(self, state: u8, part: u64) -> BucketKey {
        self.unit(FIRST_STREAM_STATE + state, part.to_be_bytes())
    }

    /// The keys of the buckets that start within `times`.
    pub fn buckets(self, level: usize, times: Range<Micros>) -> Range<Vec<u8>> {
        self.bucket(level, times.start).into()..self.bucket(level, times.end).into()
    }
}

pub fn ordered(time: Micros) -> [u8; 8] {
    (time as u64 ^ SIGN_BIT).to_be_bytes()
}

pub fn unordered(bytes: [u8; 8]) -> Micros {
    (u64::from_be_bytes(bytes) ^ SIGN_BIT) as Micros
}

/// Whether single keys of a unit can be deleted.
pub fn loses_keys(unit: &[u8]) -> bool {
    unit.get(8).is_some_and(|kind| *kind >= FIRST_STREAM_STATE)
}

/// The start of a cell's bucket.
pub fn bucket_start(key: &[u8]) -> Option<Micros> {
    Some(unordered(*key.get(9..)?.first_chunk()?))
}

/// What the changelog handles as one: a cell's bucket, or any other key of a shelf by itself.
pub fn unit(key: &[u8]) -> &[u8] {
    &key[..key.len().min(BUCKET_BYTES)]
}

/// The keys of a unit.
pub fn within(unit: &[u8]) -> Range<Vec<u8>> {
    let last = unit.iter().rposition(|byte| *byte < u8::MAX).unwrap_or(0);
    unit.into()..[&unit[..last], &[unit[last] + 1]].concat()
}

pub fn stamp((topic, partition): &Place) -> Vec<u8> {
    [&STAMPS[..], &partition.to_be_bytes(), topic.as_bytes()].concat()
}

pub fn manifest(topic: &str, unit: &[u8]) -> Vec<u8> {
    [&MANIFESTS, topic.as_bytes(), &[0], unit].concat()
}

pub fn manifests(topic: &str, units: &Range<Vec<u8>>) -> Range<Vec<u8>> {
    manifest(topic, &units.start)..manifest(topic, &units.end)
}

pub fn build(build: BuildId) -> Range<Vec<u8>> {
    build.to_be_bytes().into()..(build + 1).to_be_bytes().into()
}
