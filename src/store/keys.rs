//! The keys of the store. Numbers are big-endian, so that keys sort as their parts do.
//!
//! ```text
//! 0: u32                                                      the catalog
//! build: u32, partition: u32, 0                               the build's progress
//! build: u32, partition: u32, 1                               an index's ledger
//! build: u32, partition: u32, 2                               an index's recent rejects
//! build: u32, partition: u32, 16 + level, bucket: i64, group  a cell
//! ```

use std::ops::Range;

use super::BuildId;
use crate::time::Micros;

pub const CATALOG: [u8; 4] = [0; 4];
const FIRST_LEVEL: u8 = 16;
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

    pub fn progress(self) -> [u8; 9] {
        self.key(0)
    }

    pub fn ledger(self) -> [u8; 9] {
        self.key(1)
    }

    pub fn rejects(self) -> [u8; 9] {
        self.key(2)
    }

    /// What the keys of a bucket's cells begin with.
    pub fn bucket(self, level: usize, start: Micros) -> BucketKey {
        let mut key = [0; BUCKET_BYTES];
        key[..9].copy_from_slice(&self.key(FIRST_LEVEL + level as u8));
        key[9..].copy_from_slice(&(start as u64 ^ SIGN_BIT).to_be_bytes());
        key
    }

    /// The keys of the buckets that start within `times`.
    pub fn buckets(self, level: usize, times: Range<Micros>) -> Range<Vec<u8>> {
        self.bucket(level, times.start).into()..self.bucket(level, times.end).into()
    }
}

/// The start of a cell's bucket.
pub fn bucket_start(key: &[u8]) -> Option<Micros> {
    Some((u64::from_be_bytes(*key.get(9..)?.first_chunk()?) ^ SIGN_BIT) as Micros)
}

pub fn build(build: BuildId) -> Range<Vec<u8>> {
    build.to_be_bytes().into()..(build + 1).to_be_bytes().into()
}
