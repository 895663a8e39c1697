//! The tables of the `system` schema.

use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{ArrayRef, Float64Array, Int32Array, Int64Array, RecordBatch, StringArray};
use datafusion::common::TableReference;
use datafusion::datasource::{MemTable, provider_as_source};

use super::{CellSource, PartitionStatus, SummaryStatus, Table, View};
use crate::format::output;
use crate::operator::Reject;
use crate::sql::Planner;

/// A table from rows, given each column's name, array type and value.
macro_rules! table {
    ($rows:expr, |$row:pat_param| { $($name:literal: $array:ty = $value:expr),+ $(,)? }) => {
        RecordBatch::try_from_iter_with_nullable([
            $(($name, Arc::new($rows.iter().map(|$row| $value).collect::<$array>()) as ArrayRef, true)),+
        ])
    };
}

fn named(tables: [RecordBatch; 4]) -> impl Iterator<Item = (TableReference, RecordBatch)> {
    ["rejects", "partitions", "summaries", "columns"]
        .into_iter()
        .map(|name| TableReference::partial("system", name))
        .zip(tables)
}

pub(super) fn empty_tables() -> Result<impl Iterator<Item = (TableReference, RecordBatch)>> {
    Ok(named([rejects_table(&[])?, partitions_table(&[])?, summaries_table(&[])?, columns_table(&[])?]))
}

/// Only the tables that the query `names` are filled.
pub fn add_tables(planner: &mut Planner, names: &[String], state: Option<(&View, &dyn CellSource)>) -> Result<()> {
    let state_for = |tables: &[&str]| state.filter(|_| names.iter().any(|name| tables.contains(&name.as_str())));
    let status = state_for(&["partitions", "summaries"]).map(|(_, cells)| cells.status()).transpose()?;
    let (partitions, summaries) = status.map(|status| (status.partitions, status.summaries)).unwrap_or_default();
    let rejects = state_for(&["rejects"]).map_or(Ok(Vec::new()), |(view, cells)| rejects(view, cells))?;
    let tables = state_for(&["columns"]).map_or(Ok(Vec::new()), |(view, _)| super::tables(view.pipeline))?;
    let filled = [
        rejects_table(&rejects)?,
        partitions_table(&partitions)?,
        summaries_table(&summaries)?,
        columns_table(&tables)?,
    ];
    for (name, rows) in named(filled) {
        planner.add_table(name, provider_as_source(Arc::new(MemTable::try_new(rows.schema(), vec![vec![rows]])?)));
    }
    Ok(())
}

fn columns_table(tables: &[Table]) -> Result<RecordBatch> {
    let rows: Vec<_> =
        tables.iter().flat_map(|table| table.schema.fields().iter().map(move |field| (table, field))).collect();
    Ok(table!(rows, |row| {
        "table_name": StringArray = Some(row.0.name.to_string()),
        "table_kind": StringArray = Some(row.0.kind),
        "column_name": StringArray = Some(row.1.name()),
        "column_type": StringArray = Some(output::type_name(row.1.data_type())),
    })?)
}

/// Each with its topic and partition.
pub fn rejects(view: &View, cells: &dyn CellSource) -> Result<Vec<(String, i32, Reject)>> {
    let mut rows = Vec::new();
    for source in &view.pipeline.sources {
        for (partition, rejects) in (0..).zip(cells.rejects(view.index(source))?) {
            rows.extend(rejects.into_iter().map(|reject| (source.topic.clone(), partition, reject)));
        }
    }
    let mut of_streams = cells.stream_rejects()?;
    of_streams.sort_by(|a, b| (&a.topic, a.partition, a.reject.offset).cmp(&(&b.topic, b.partition, b.reject.offset)));
    rows.extend(of_streams.into_iter().map(|own| (own.topic, own.partition, own.reject)));
    Ok(rows)
}

fn rejects_table(rows: &[(String, i32, Reject)]) -> Result<RecordBatch> {
    Ok(table!(rows, |row| {
        "topic": StringArray = Some(&row.0),
        "partition": Int32Array = Some(row.1),
        "offset": Int64Array = Some(row.2.offset),
        "field": StringArray = row.2.field.as_ref(),
        "reason": StringArray = Some(&row.2.reason),
        "excerpt": StringArray = Some(&row.2.excerpt),
    })?)
}

fn partitions_table(rows: &[PartitionStatus]) -> Result<RecordBatch> {
    Ok(table!(rows, |row| {
        "topic": StringArray = Some(&row.topic),
        "partition": Int32Array = Some(row.partition),
        "start_offset": Int64Array = row.start_offset,
        "next_offset": Int64Array = Some(row.next_offset),
        "end_offset": Int64Array = Some(row.end_offset),
        "lag_records": Int64Array = Some(row.lag_records),
        "lag_seconds": Float64Array = row.lag_seconds,
        "stalled": StringArray = row.stalled.as_ref(),
        "worker": StringArray = row.worker.as_ref(),
    })?)
}

fn summaries_table(rows: &[SummaryStatus]) -> Result<RecordBatch> {
    Ok(table!(rows, |row| {
        "name": StringArray = Some(&row.name),
        "build": Int64Array = Some(i64::from(row.build)),
        "role": StringArray = Some(&row.role),
        "branch": StringArray = row.branch.as_ref(),
        "source": StringArray = Some(&row.source),
        "tilt": StringArray = Some(&row.tilt),
        "covers_from": StringArray = row.covers_from.as_ref(),
        "covers_to": StringArray = row.covers_to.as_ref(),
        "seam": StringArray = row.seam.as_ref(),
        "stored_bytes": Int64Array = Some(row.stored_bytes as i64),
    })?)
}
