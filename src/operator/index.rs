//! Reading a source's index.

use std::ops::Range;

use anyhow::{Context, Result};
use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::Int64Type;
use serde::{Deserialize, Serialize};

use super::{Fold, saved_measures};
use crate::store::{Store, keys};
use crate::summary::{Question, Side};
use crate::time::Micros;

/// The events of one bucket in one partition.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct IndexRow {
    pub times: Range<Micros>,
    pub count: i64,
    pub offsets: Range<i64>,
}

impl IndexRow {
    pub const MINUTES: usize = 0;
    pub const HOURS: usize = 1;

    /// The rows of `index` at `level` that start within `times`, in order.
    pub fn read(index: &Fold, level: usize, times: Range<Micros>, store: &Store) -> Result<Vec<IndexRow>> {
        let summary = &index.plan().summary;
        let mut columns: Vec<_> = summary.measures.iter().map(|measure| measure.kind.column()).collect();
        let (unsaved, mut starts) =
            (index.unsaved_cells(|at, start| at == level && times.contains(&start), &[0, 1, 2]), Vec::new());
        store.cursor().scan(&index.shelf().buckets(level, times), &unsaved, |key, value| {
            starts.push(keys::bucket_start(key).context("a stored key is damaged")?);
            columns.iter_mut().zip(saved_measures(value, summary.measures.len())?).try_for_each(|(column, saved)| {
                column.grow(starts.len());
                column.load(starts.len() - 1, saved)
            })
        })?;
        let answers = columns
            .iter()
            .map(|column| column.answer(0..starts.len(), Question::Value, Side::Estimate))
            .collect::<Result<Vec<_>>>()?;
        let [count, lowest, highest] = [0, 1, 2].map(|measure| answers[measure].as_primitive::<Int64Type>());
        let row = |(row, &start): (usize, &Micros)| IndexRow {
            times: summary.tilt.levels()[level].width.bucket(start, summary.source.spelling.zone),
            count: count.value(row),
            offsets: lowest.value(row)..highest.value(row) + 1,
        };
        Ok(starts.iter().enumerate().map(row).collect())
    }
}
