//! Numbered cells, each with all of an aggregate's measures.

use anyhow::Result;

use crate::packed::Packed;
use crate::pipeline::Measure;
use crate::summary::Column;

#[derive(Default)]
pub struct Pool {
    pub columns: Vec<Box<dyn Column>>,
    /// An empty cell, saved.
    empty: Packed,
    unused: Vec<u32>,
    count: u32,
    buffer: Vec<u8>,
}

impl Pool {
    pub fn new(measures: &[Measure]) -> Pool {
        let mut pool =
            Pool { columns: measures.iter().map(|measure| measure.kind.column()).collect(), ..Pool::default() };
        let (first, mut empty) = (pool.take(), Packed::default());
        pool.save(first, &mut empty);
        Pool { empty, count: 0, ..pool }
    }

    /// An empty one.
    pub fn take(&mut self) -> u32 {
        self.unused.pop().unwrap_or_else(|| {
            self.count += 1;
            self.columns.iter_mut().for_each(|column| column.grow(self.count as usize));
            self.count - 1
        })
    }

    pub fn give_back(&mut self, cell: u32) -> Result<()> {
        self.unused.push(cell);
        self.columns.iter_mut().zip(self.empty.iter()).try_for_each(|(column, empty)| column.load(cell as usize, empty))
    }

    /// Adds an item for each measure.
    pub fn save(&self, cell: u32, saved: &mut Packed) {
        self.columns.iter().for_each(|column| saved.push_with(|out| column.save(cell as usize, out)));
    }

    pub fn load<'a>(&mut self, saved: &mut impl Iterator<Item = &'a [u8]>) -> Result<u32> {
        let cell = self.take();
        let load = |column: &mut Box<dyn Column>| column.load(cell as usize, saved.next().unwrap_or_default());
        self.columns.iter_mut().try_for_each(load).map(|()| cell)
    }

    pub fn merge(&mut self, cell: u32, other: &Pool, its_cell: u32) -> Result<()> {
        for (column, its_column) in self.columns.iter_mut().zip(&other.columns) {
            self.buffer.clear();
            its_column.save(its_cell as usize, &mut self.buffer);
            column.merge(cell as usize, &self.buffer)?;
        }
        Ok(())
    }

    pub fn memory_bytes(&self) -> usize {
        self.columns.iter().map(|column| column.memory_bytes()).sum::<usize>()
            + self.unused.capacity() * size_of::<u32>()
    }
}
