//! The tables of the `system` schema.

use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{ArrayRef, Int32Array, Int64Array, RecordBatch, StringArray};
use datafusion::common::TableReference;
use datafusion::datasource::{MemTable, provider_as_source};

use super::{CellSource, View};
use crate::sql::Planner;

/// Only the tables that the query `names` are filled.
pub fn add_tables(planner: &mut Planner, names: &[String], view: &View, cells: &dyn CellSource) -> Result<()> {
    let rows = rejects(view, cells, names.iter().any(|name| name == "rejects"))?;
    let table = MemTable::try_new(rows.schema(), vec![vec![rows]])?;
    planner.add_table(TableReference::partial("system", "rejects"), provider_as_source(Arc::new(table)));
    Ok(())
}

fn rejects(view: &View, cells: &dyn CellSource, is_named: bool) -> Result<RecordBatch> {
    let mut rows = Vec::new();
    for source in view.pipeline.sources.iter().filter(|_| is_named) {
        for partition in cells.partitions(&source.topic) {
            rows.extend(
                cells
                    .rejects(view.index(source), partition)?
                    .into_iter()
                    .map(|reject| (&source.topic, partition, reject)),
            );
        }
    }
    let columns: [(_, ArrayRef, _); 6] = [
        ("topic", Arc::new(StringArray::from_iter_values(rows.iter().map(|(topic, ..)| topic))), false),
        ("partition", Arc::new(Int32Array::from_iter_values(rows.iter().map(|(_, partition, _)| *partition))), false),
        ("offset", Arc::new(Int64Array::from_iter_values(rows.iter().map(|(.., reject)| reject.offset))), false),
        ("field", Arc::new(rows.iter().map(|(.., reject)| reject.field.as_deref()).collect::<StringArray>()), true),
        ("reason", Arc::new(StringArray::from_iter_values(rows.iter().map(|(.., reject)| &reject.reason))), false),
        ("excerpt", Arc::new(StringArray::from_iter_values(rows.iter().map(|(.., reject)| &reject.excerpt))), false),
    ];
    Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
}
