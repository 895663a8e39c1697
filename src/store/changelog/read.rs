//! Applying one partition's changelog to the store.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use rocksdb::WriteBatch;

use super::{Manifest, Piece, SEAL_KEY, Stamp, packing};
use crate::codec;
use crate::log::{Place, Record};
use crate::store::keys::{self, Shelf};
use crate::store::{Catalog, Store};

const BATCH_BYTES: usize = 2 << 20;

pub struct Restorer<'a> {
    store: &'a Store,
    catalog: &'a Catalog,
    catalog_id: &'a str,
    place: Place,
    stamp: Stamp,
    is_sealed: bool,
    batch: WriteBatch,
    /// Those that the batch changes.
    manifests: HashMap<Vec<u8>, Option<Manifest>>,
    /// The run and position of the piece that would continue the last, and the part of a cell that it ended in.
    expected: Option<(u32, u32)>,
    unfinished: Vec<u8>,
}

impl<'a> Restorer<'a> {
    /// `end` describes the changelog. What the store has of the partition stays if it came from there.
    pub fn begin(
        store: &'a Store,
        (catalog, catalog_id): (&'a Catalog, &'a str),
        place: &Place,
        end: &Stamp,
    ) -> Result<Restorer<'a>> {
        let is_usable = |had: &Stamp| had.changelog_id == end.changelog_id && had.next_offset <= end.next_offset;
        let (had, mut batch) = (store.stamp(place)?, WriteBatch::default());
        if !had.as_ref().is_some_and(is_usable) {
            let known = catalog.builds_on(&place.0).map(|build| Shelf { build, partition: place.1 });
            for shelf in store.logged_shelves(place)?.into_iter().chain(known) {
                store.delete_any(&shelf.keys(), &mut batch)?;
                store.delete_any(&keys::manifests(&place.0, &shelf.keys()), &mut batch)?;
            }
        }
        let next_offset = store.stamp(place)?.filter(is_usable).map_or(0, |had| had.next_offset);
        let stamp = Stamp { next_offset, is_whole: false, ..end.clone() };
        batch.put(keys::stamp(place), codec::to_bytes(&stamp));
        let (manifests, unfinished) = Default::default();
        let place = place.clone();
        let mut restorer = Restorer {
            store,
            catalog,
            catalog_id,
            place,
            stamp,
            is_sealed: true,
            batch,
            manifests,
            expected: None,
            unfinished,
        };
        if restorer.batch.len() > 1 {
            restorer.write()?;
        }
        Ok(restorer)
    }

    /// Where to read from.
    pub fn first_offset(&self) -> i64 {
        self.stamp.next_offset
    }

    /// Whether the last record ended a checkpoint.
    pub fn is_sealed(&self) -> bool {
        self.is_sealed
    }

    pub fn apply(&mut self, record: Record) -> Result<()> {
        let key = record.key.unwrap_or_default();
        self.is_sealed = key == SEAL_KEY;
        if self.is_sealed {
            let is_ours = codec::read::<&str>(record.value.unwrap_or_default())? == self.catalog_id;
            ensure!(is_ours, "it was written by an earlier pipeline of this name");
            return Ok(());
        }
        let parts = key.split_last_chunk().and_then(|(unit, number)| Some((unit, Shelf::of(unit)?, number)));
        let (unit, shelf, number) = parts.context("it holds a record that no worker wrote")?;
        let (number, manifest_key) = (u32::from_be_bytes(*number), keys::manifest(&self.place.0, unit));
        let value = record.value.map(packing::unpack).transpose()?;
        let Some(piece) = value.as_deref().map(codec::read::<Piece>).transpose()? else {
            self.manifests.extend((number == 0).then_some((manifest_key, None)));
            return Ok(());
        };
        let before = self.manifests.get(&manifest_key).copied().map_or_else(|| self.store.get(&manifest_key), Ok)?;
        if before.is_some_and(|before: Manifest| before.emptyings != piece.emptyings) {
            let cells = keys::within(unit);
            self.batch.delete_range(cells.start, cells.end);
        }
        let mut manifest = before.unwrap_or_default();
        manifest.count(number, &piece);
        self.manifests.insert(manifest_key, Some(manifest));

        // Compaction has taken the start of a run only if a later one supersedes it.
        let can_be_read = piece.position == 0 || self.expected == Some((piece.run, piece.position));
        self.expected = can_be_read.then_some((piece.run, piece.position + 1));
        if piece.position == 0 {
            self.unfinished.clear();
        }
        if can_be_read && !self.catalog.has_forgotten(shelf.build) {
            self.add_cells(unit, piece.bytes);
        }
        if self.batch.size_in_bytes() >= BATCH_BYTES { self.write() } else { Ok(()) }
    }

    fn add_cells(&mut self, unit: &[u8], bytes: &[u8]) {
        self.unfinished.extend_from_slice(bytes);
        let (mut unread, mut key) = (&self.unfinished[..], unit.to_vec());
        while let Some((group, value, rest)) = split_cell(unread) {
            key.truncate(unit.len());
            key.extend_from_slice(group);
            crate::store::set(&mut self.batch, &key, value);
            unread = rest;
        }
        self.unfinished.drain(..self.unfinished.len() - unread.len());
    }

    fn write(&mut self) -> Result<()> {
        for (key, manifest) in self.manifests.drain() {
            match manifest {
                Some(manifest) => self.batch.put(key, codec::to_bytes(&manifest)),
                None => self.batch.delete(key),
            }
        }
        self.store.write(std::mem::take(&mut self.batch)).with_context(|| self.store.write_failure())
    }

    /// Everything below `next_offset` has been applied.
    pub fn finish(mut self, next_offset: i64) -> Result<()> {
        let stamp = Stamp { next_offset, is_whole: true, ..self.stamp.clone() };
        self.batch.put(keys::stamp(&self.place), codec::to_bytes(&stamp));
        self.write()
    }
}

/// The first cell's group and value, and what follows; `None` unless all of it is there.
fn split_cell(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let (group_length, bytes) = bytes.split_first_chunk()?;
    let (value_length, bytes) = bytes.split_first_chunk()?;
    let (group, bytes) = bytes.split_at_checked(u32::from_le_bytes(*group_length) as usize)?;
    let (value, rest) = bytes.split_at_checked(u32::from_le_bytes(*value_length) as usize)?;
    Some((group, value, rest))
}
