//! Cells of a summary that a program has registered, each saved with the version of the code that made it.
//!
//! A build goes on folding after its summary's code has changed, since its other measures still serve. Cells of
//! another version are then carried along unread.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, bail};
use datafusion::arrow::array::ArrayRef;
use serde_bytes::Bytes;

use super::{Column, Question, Side, Unfit};
use crate::codec;

/// Comes before the version in a definition.
pub(super) const MARK: &str = " @version ";

/// In a text with definitions.
pub fn versions_in(definitions: &str) -> impl Iterator<Item = u32> {
    definitions.split(MARK).skip(1).filter_map(|rest| rest.split(' ').next()?.parse().ok())
}

pub(super) fn column(cells: Box<dyn Column>, version: u32) -> Box<dyn Column> {
    Box::new(Versioned { cells, version, foreign: BTreeMap::new(), foreign_bytes: 0 })
}

struct Versioned {
    cells: Box<dyn Column>,
    version: u32,
    foreign: BTreeMap<usize, Foreign>,
    foreign_bytes: usize,
}

struct Foreign {
    version: u32,
    /// Whether it has missed events, so that not even its own version may read it.
    is_stale: bool,
    saved: Vec<u8>,
}

impl Versioned {
    /// The bytes of a cell that this version can read. Any other takes the place of `cell`.
    fn open<'a>(&mut self, cell: usize, saved: &'a [u8]) -> Result<Option<&'a [u8]>> {
        let (version, is_stale, saved): (u32, bool, &[u8]) = codec::read_part(saved)?;
        if version == self.version && !is_stale {
            return Ok(Some(saved));
        }
        self.foreign_bytes += size_of::<Foreign>() + saved.len();
        self.foreign.insert(cell, Foreign { version, is_stale, saved: saved.to_vec() });
        Ok(None)
    }

    fn check(&self, cells: Range<usize>) -> Result<()> {
        if self.foreign.range(cells).next().is_some() {
            bail!(
                "another version of this summary's code has made or missed these cells; rebuild them with `rekap replay`"
            );
        }
        Ok(())
    }
}

impl Column for Versioned {
    fn grow(&mut self, cells: usize) {
        self.cells.grow(cells);
    }

    fn update(&mut self, arguments: &[ArrayRef], targets: &[&[u32]]) -> Result<Vec<Unfit>> {
        for cell in targets.iter().filter(|_| self.foreign_bytes > 0).copied().flatten() {
            self.foreign.entry(*cell as usize).and_modify(|foreign| foreign.is_stale = true);
        }
        self.cells.update(arguments, targets)
    }

    fn save(&self, cell: usize, out: &mut Vec<u8>) {
        if let Some(Foreign { version, is_stale, saved }) = self.foreign.get(&cell) {
            return codec::write_part(&(version, is_stale, Bytes::new(saved)), out);
        }
        let mut saved = Vec::new();
        self.cells.save(cell, &mut saved);
        codec::write_part(&(self.version, false, Bytes::new(&saved)), out);
    }

    fn load(&mut self, cell: usize, saved: &[u8]) -> Result<()> {
        self.open(cell, saved)?.map_or(Ok(()), |saved| self.cells.load(cell, saved))
    }

    fn merge(&mut self, cell: usize, saved: &[u8]) -> Result<()> {
        self.open(cell, saved)?.map_or(Ok(()), |saved| self.cells.merge(cell, saved))
    }

    fn answer(&self, cells: Range<usize>, question: Question, side: Side) -> Result<ArrayRef> {
        self.check(cells.clone()).and_then(|()| self.cells.answer(cells, question, side))
    }

    fn typed(&self, cells: Range<usize>) -> Result<&dyn Any> {
        self.check(cells.clone()).and_then(|()| self.cells.typed(cells))
    }

    fn remove_first(&mut self, cells: usize) {
        self.foreign = self.foreign.split_off(&cells).into_iter().map(|(cell, own)| (cell - cells, own)).collect();
        self.cells.remove_first(cells);
    }

    fn memory_bytes(&self) -> usize {
        self.cells.memory_bytes() + self.foreign_bytes
    }
}
