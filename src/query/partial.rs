//! One partition's part of an answer: its cells, merged in the order of their times and keys.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{
    ArrayRef, AsArray, BooleanArray, LargeBinaryBuilder, RecordBatch, RecordBatchOptions, TimestampMicrosecondArray,
    UInt32Array, new_null_array,
};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt32Type};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::logical_expr::Expr;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Uncovered;
use super::cover::{TIME_COLUMN, TimeRules};
use super::matching::{Match, cell_column, dimension_column, key_column};
use crate::operator::{GroupTable, Ledger, Progress, Task, decode_keys, saved_measures};
use crate::packed::Packed;
use crate::pipeline::Summary;
use crate::sql::{self, QueryMemory, RowExpr};
use crate::store::keys::BUCKET_BYTES;
use crate::store::{BuildId, Store};
use crate::summary::Column;
use crate::time::Micros;

const CHUNK_CELLS: usize = 4096;
const CHUNK_BYTES: usize = 1 << 20;

/// A match, compiled: what is done with each cell.
pub struct Program {
    pub time: TimeRules,
    /// Of partial results.
    pub schema: SchemaRef,
    /// A cell's dimensions, its time, and its place in the chunk.
    cell_schema: SchemaRef,
    filters: Vec<RowExpr>,
    keys: Vec<RowExpr>,
}

impl Program {
    pub fn new(matched: &Match) -> Result<Program> {
        let zone = matched.summary.source.spelling.zone;
        let dimensions = matched
            .summary
            .dimensions
            .iter()
            .enumerate()
            .map(|(number, (_, kind))| (dimension_column(number), kind.clone()));
        let others = [(TIME_COLUMN.to_owned(), sql::timestamp_type(zone)), ("place".to_owned(), DataType::UInt32)];
        let cell_schema = schema(dimensions.chain(others));
        let compile =
            |exprs: &[Expr]| exprs.iter().map(|expr| RowExpr::new(expr, &cell_schema)).collect::<Result<Vec<_>>>();
        let (filters, keys) = (compile(&matched.filters)?, compile(&matched.keys)?);
        let key_fields = keys.iter().enumerate().map(|(number, key)| (key_column(number), key.kind().clone()));
        let schema = schema(
            key_fields.chain((0..matched.measures.len()).map(|number| (cell_column(number), DataType::LargeBinary))),
        );
        Ok(Program {
            time: TimeRules::new(&matched.filters, matched.keys.iter(), zone)?,
            schema,
            cell_schema,
            filters,
            keys,
        })
    }
}

fn schema(fields: impl Iterator<Item = (String, DataType)>) -> SchemaRef {
    Arc::new(Schema::new(fields.map(|(name, kind)| Field::new(name, kind, true)).collect::<Vec<_>>()))
}

/// A program, and the cells that it is to read.
#[derive(Clone)]
pub struct Reading<'a> {
    pub program: &'a Program,
    pub build: BuildId,
    pub summary: Arc<Summary>,
    /// The index whose ledger speaks for the source.
    pub index: BuildId,
    /// The times that this build answers for.
    pub window: Range<Micros>,
    /// Where the build has the program's dimensions (if it has them), and its measures.
    pub dimensions: Vec<Option<usize>>,
    pub measures: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct Partial {
    #[serde(with = "crate::format::ipc")]
    pub rows: RecordBatch,
    /// What the rows cover.
    pub progress: Progress,
    pub ledger: Ledger,
    pub stalled: Option<String>,
}

pub fn partial(
    task: &Mutex<Task>,
    store: &Store,
    reading: &Reading,
    memory: &QueryMemory,
) -> Result<Result<Partial, Uncovered>> {
    // Ingestion waits only while the buckets are chosen and their unsaved cells copied.
    let task = task.lock();
    let (fold, mut stored) = (task.fold(reading.build), store.cursor());
    let buckets = match reading.program.time.cover(fold, &reading.window, &mut stored)? {
        Ok(buckets) => buckets,
        Err(uncovered) => return Ok(Err(uncovered)),
    };
    let chosen: HashSet<_> = buckets.iter().collect();
    let unsaved = fold.unsaved_cells(|level, start| chosen.contains(&(start, level)));
    let (shelf, progress, ledger, stalled) =
        (fold.shelf(), fold.progress().clone(), task.ledger(reading.index).clone(), task.stalled.clone());
    drop(task);

    memory.take(unsaved.memory_bytes())?;
    let mut merger = Merger::new(reading, memory)?;
    for (start, level) in buckets {
        stored.scan(&shelf.buckets(level, start..start + 1), &unsaved, |key, value| {
            merger.add(start, &key[BUCKET_BYTES..], value)
        })?;
    }
    memory.give_back(unsaved.memory_bytes());
    Ok(Ok(Partial { rows: merger.finish()?, progress, ledger, stalled }))
}

struct Merger<'a> {
    reading: &'a Reading<'a>,
    memory: &'a QueryMemory,
    taken_bytes: usize,
    /// The chunk of cells that is being gathered. Each has a run of `saved`, one for each measure.
    times: Vec<Micros>,
    group_keys: Packed,
    saved: Packed,
    converter: RowConverter,
    groups: GroupTable,
    columns: Vec<Box<dyn Column>>,
}

impl<'a> Merger<'a> {
    fn new(reading: &'a Reading, memory: &'a QueryMemory) -> Result<Merger<'a>> {
        let converter =
            RowConverter::new(reading.program.keys.iter().map(|key| SortField::new(key.kind().clone())).collect())?;
        let measures = reading.measures.iter().map(|&number| &reading.summary.measures[number]);
        let columns = measures.map(|measure| measure.kind.column(&measure.input_type)).collect();
        let (times, group_keys, saved, groups) = Default::default();
        Ok(Merger { reading, memory, taken_bytes: 0, times, group_keys, saved, converter, groups, columns })
    }

    fn add(&mut self, time: Micros, group_key: &[u8], value: &[u8]) -> Result<()> {
        let measures = saved_measures(value, self.reading.summary.measures.len())?;
        self.times.push(time);
        self.group_keys.push(group_key);
        self.reading.measures.iter().for_each(|&number| self.saved.push(measures[number]));
        if self.times.len() >= CHUNK_CELLS || self.saved.bytes().len() >= CHUNK_BYTES {
            self.merge_chunk()
        } else {
            Ok(())
        }
    }

    fn merge_chunk(&mut self) -> Result<()> {
        let Reading { program, summary, dimensions, .. } = self.reading;
        let (count, fields) = (self.times.len(), program.cell_schema.fields());
        let decoded = decode_keys(&self.group_keys, summary.dimensions.iter().map(|(_, kind)| kind))?;
        let dimension = |(number, field): (&Option<usize>, &Arc<Field>)| {
            number.map_or_else(|| new_null_array(field.data_type(), count), |at| decoded[at].clone())
        };
        let mut columns: Vec<ArrayRef> = dimensions.iter().zip(fields).map(dimension).collect();
        let times = TimestampMicrosecondArray::from(std::mem::take(&mut self.times));
        columns.push(Arc::new(times.with_data_type(fields[columns.len()].data_type().clone())));
        columns.push(Arc::new(UInt32Array::from_iter_values(0..count as u32)));
        let mut cells = RecordBatch::try_new(program.cell_schema.clone(), columns)?;
        for filter in &program.filters {
            cells = filter_record_batch(&cells, &BooleanArray::new(RowExpr::holds(&filter.evaluate(&cells)?), None))?;
        }

        let mut keys = Packed::default();
        if program.keys.is_empty() {
            (0..cells.num_rows()).for_each(|_| keys.push(&[]));
        } else {
            let columns = program.keys.iter().map(|key| key.evaluate(&cells)).collect::<Result<Vec<_>>>()?;
            self.converter.convert_columns(&columns)?.iter().for_each(|row| keys.push(row.data()));
        }
        let (groups, width) = (self.groups.number(&keys), self.columns.len());
        let places = cells.column(fields.len() - 1).as_primitive::<UInt32Type>().values();
        for (measure, column) in self.columns.iter_mut().enumerate() {
            column.grow(self.groups.keys().len());
            for (&place, &group) in places.iter().zip(&groups) {
                column.merge(group as usize, self.saved.get(place as usize * width + measure))?;
            }
        }
        self.group_keys.clear();
        self.saved.clear();
        let bytes = self.groups.memory_bytes() + self.columns.iter().map(|column| column.memory_bytes()).sum::<usize>();
        self.memory.give_back(std::mem::replace(&mut self.taken_bytes, bytes));
        Ok(self.memory.take(bytes)?)
    }

    fn finish(mut self) -> Result<RecordBatch> {
        self.merge_chunk()?;
        let (parser, count) = (self.converter.parser(), self.groups.keys().len());
        let mut columns = self.converter.convert_rows(self.groups.keys().iter().map(|key| parser.parse(key)))?;
        for column in &self.columns {
            let (mut cells, mut saved) = (LargeBinaryBuilder::new(), Vec::new());
            for group in 0..count {
                saved.clear();
                column.save(group, &mut saved);
                cells.append_value(&saved);
            }
            columns.push(Arc::new(cells.finish()));
        }
        let options = RecordBatchOptions::new().with_row_count(Some(count));
        let rows = RecordBatch::try_new_with_options(self.reading.program.schema.clone(), columns, &options)?;
        self.memory.take(rows.get_array_memory_size())?;
        self.memory.give_back(self.taken_bytes);
        Ok(rows)
    }
}
