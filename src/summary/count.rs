//! `count`.

use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{Array, ArrayRef, Int64Array};

use super::{Question, Summary};

pub struct Count;

impl Summary for Count {
    type Input<'a> = ();
    type Cell = u64;

    fn inputs(&self, values: &dyn Array) -> Result<Vec<()>> {
        Ok(vec![(); values.len()])
    }

    #[inline]
    fn update(&self, cell: &mut u64, (): ()) {
        *cell += 1;
    }

    fn merge(&self, cell: &mut u64, other: u64) {
        *cell += other;
    }

    fn answer(&self, cells: &[u64], _: Question) -> Result<ArrayRef> {
        Ok(counts(cells.iter().copied()))
    }
}

pub(super) fn counts(counts: impl Iterator<Item = u64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(counts.map(|count| count as i64)))
}
