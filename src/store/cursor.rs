//! Reading the store as it was at one moment.

use std::ops::Range;

use anyhow::{Context, Result};
use rocksdb::DBRawIterator;

use super::keys::{self, Shelf};
use super::{BuildId, Entries, READ_FAILURE};
use crate::time::Micros;

pub struct Cursor<'a>(pub(super) DBRawIterator<'a>);

impl Cursor<'_> {
    /// Moves to the first entry at or after `key`.
    pub fn seek(&mut self, key: &[u8]) {
        self.0.seek(key);
    }

    pub fn advance(&mut self) {
        self.0.next();
    }

    /// A damaged block is an error here, and never an early end.
    pub fn entry(&self) -> Result<Option<(&[u8], &[u8])>> {
        match self.0.item() {
            None => self.0.status().map(|()| None).context(READ_FAILURE),
            entry => Ok(entry),
        }
    }

    /// Visits the entries within `keys` in order, with those of `unsaved` in place of the stored ones.
    pub fn scan(
        &mut self,
        keys: &Range<Vec<u8>>,
        unsaved: &Entries,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut unsaved = unsaved.within(keys).peekable();
        self.seek(&keys.start);
        while let Some((key, value)) = self.entry()?.filter(|(key, _)| **key < *keys.end) {
            while let Some((earlier, value)) = unsaved.next_if(|(unsaved, _)| *unsaved < key) {
                visit(earlier, value)?;
            }
            visit(key, unsaved.next_if(|(unsaved, _)| *unsaved == key).map_or(value, |(_, newer)| newer))?;
            self.advance();
        }
        unsaved.try_for_each(|(key, value)| visit(key, value))
    }

    pub fn first_key(&mut self, keys: &Range<Vec<u8>>) -> Result<Option<&[u8]>> {
        self.seek(&keys.start);
        Ok(self.entry()?.map(|(key, _)| key).filter(|key| **key < *keys.end))
    }

    /// The starts, within `times`, of the buckets that have cells.
    pub fn bucket_starts(&mut self, shelf: Shelf, level: usize, mut times: Range<Micros>) -> Result<Vec<Micros>> {
        let mut starts = Vec::new();
        while let Some(start) = self.first_key(&shelf.buckets(level, times.clone()))?.and_then(keys::bucket_start) {
            starts.push(start);
            times.start = start + 1;
        }
        Ok(starts)
    }

    /// The start of a level's latest bucket that has cells, or `Micros::MIN`.
    pub fn last_bucket_start(&mut self, shelf: Shelf, level: usize) -> Result<Micros> {
        let keys = shelf.buckets(level, Micros::MIN..Micros::MAX);
        self.0.seek_for_prev(&keys.end);
        let last = self.entry()?.map(|(key, _)| key).filter(|key| **key >= *keys.start);
        Ok(last.and_then(keys::bucket_start).unwrap_or(Micros::MIN))
    }

    /// The partitions that a build has state for.
    pub fn partitions(&mut self, build: BuildId) -> Result<Vec<i32>> {
        let (mut partitions, mut keys) = (Vec::new(), keys::build(build));
        while let Some(Shelf { partition, .. }) = self.first_key(&keys)?.and_then(Shelf::of) {
            partitions.push(partition);
            keys.start = Shelf { build, partition }.keys().end;
        }
        Ok(partitions)
    }

    /// The builds that have keys, after a `prefix` if those are not their own.
    pub fn builds(&mut self, prefix: &[u8]) -> Result<Vec<BuildId>> {
        let first_key = |build| [prefix, &keys::build(build).start].concat();
        let (mut builds, mut keys) = (Vec::new(), first_key(1)..first_key(BuildId::MAX - 1));
        while let Some(Shelf { build, .. }) = self.first_key(&keys)?.and_then(|key| Shelf::of(&key[prefix.len()..])) {
            builds.push(build);
            keys.start = first_key(build + 1);
        }
        Ok(builds)
    }
}
