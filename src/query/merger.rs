//! Filtering cells or events, and merging them by a query's keys.

use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, LargeBinaryBuilder, RecordBatch, RecordBatchOptions,
    TimestampMicrosecondArray, UInt32Array, new_null_array,
};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::{Field, UInt32Type};
use datafusion::arrow::row::{RowConverter, SortField};

use super::Reading;
use crate::operator::{FoldPlan, GroupTable, Grouped, saved_measures};
use crate::packed::Packed;
use crate::sql::{Allowance, RowExpr};
use crate::summary::{Column, NO_CELL, decode_keys};
use crate::time::Micros;

const CHUNK_CELLS: usize = 4096;
const CHUNK_BYTES: usize = 1 << 20;

pub struct Merger<'a> {
    reading: &'a Reading<'a>,
    allowance: &'a Allowance,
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
    pub fn new(reading: &'a Reading, allowance: &'a Allowance) -> Result<Merger<'a>> {
        let converter =
            RowConverter::new(reading.program.keys.iter().map(|key| SortField::new(key.kind().clone())).collect())?;
        let measures = reading.measures.iter().map(|&number| &reading.summary.measures[number]);
        let columns = measures.map(|measure| measure.kind.column()).collect();
        let (times, group_keys, saved, groups) = Default::default();
        Ok(Merger { reading, allowance, taken_bytes: 0, times, group_keys, saved, converter, groups, columns })
    }

    /// Goes on from what another has finished with.
    pub fn resume(&mut self, rows: &RecordBatch) -> Result<()> {
        let (keys, cells) = rows.columns().split_at(self.reading.program.keys.len());
        let groups = self.number(keys, rows.num_rows())?;
        for (column, cells) in self.columns.iter_mut().zip(cells) {
            groups
                .iter()
                .zip(cells.as_binary::<i64>())
                .try_for_each(|(&group, saved)| column.load(group as usize, saved.unwrap_or_default()))?;
        }
        self.account()
    }

    /// The cell's bucket must pass the filters on time.
    pub fn add(&mut self, time: Micros, group_key: &[u8], value: &[u8]) -> Result<()> {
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
        let dimensions = decode_keys(&self.group_keys, self.reading.summary.dimensions.iter().map(|(_, kind)| kind))?;
        let times = TimestampMicrosecondArray::from(std::mem::take(&mut self.times));
        let (places, width) = (self.place(&dimensions, times, None)?, self.columns.len());
        for (measure, column) in self.columns.iter_mut().enumerate() {
            for &(place, group) in &places {
                column.merge(group as usize, self.saved.get(place as usize * width + measure))?;
            }
        }
        self.group_keys.clear();
        self.saved.clear();
        self.account()
    }

    /// Folds rows of the source as the build's `plan` would have, with their own times.
    pub fn add_events(&mut self, plan: &FoldPlan, rows: &RecordBatch) -> Result<()> {
        let (all, flaws) = (BooleanBuffer::new_set(rows.num_rows()), &mut Vec::new());
        let Grouped { passed_filter, dimensions } = plan.group(rows, &all, flaws)?;
        let times = rows[plan.summary.source.event_time.as_str()].as_primitive().clone();
        let mut cells = vec![NO_CELL; rows.num_rows()];
        for (place, group) in self.place(&dimensions, times, Some(passed_filter.clone()))? {
            cells[place as usize] = group;
        }
        let mut update = |measure, values: &[ArrayRef], cells: &[Vec<u32>]| {
            let mut columns = self.columns.iter_mut().zip(&self.reading.measures).filter(|(_, own)| **own == measure);
            columns.try_fold(Vec::new(), |_, (column, _)| column.update(values, &[&cells[0]]))
        };
        plan.measure(rows, &passed_filter, &[cells], flaws, &mut update)?;
        self.account()
    }

    /// The place of each row that passes the filters, with its group. Only events are told whether they are `wanted`.
    fn place(
        &mut self,
        decoded: &[ArrayRef],
        times: TimestampMicrosecondArray,
        wanted: Option<BooleanBuffer>,
    ) -> Result<Vec<(u32, u32)>> {
        let Reading { program, dimensions, .. } = self.reading;
        let (count, fields) = (times.len(), program.cell_schema.fields());
        let dimension = |(number, field): (&Option<usize>, &Arc<Field>)| {
            number.map_or_else(|| new_null_array(field.data_type(), count), |at| decoded[at].clone())
        };
        let mut columns: Vec<ArrayRef> = dimensions.iter().zip(fields).map(dimension).collect();
        columns.push(Arc::new(times.with_data_type(fields[columns.len()].data_type().clone())));
        columns.push(Arc::new(UInt32Array::from_iter_values(0..count as u32)));
        let mut cells = RecordBatch::try_new(program.cell_schema.clone(), columns)?;
        let are_events = wanted.is_some();
        if let Some(wanted) = wanted {
            cells = filter_record_batch(&cells, &BooleanArray::new(wanted, None))?;
        }
        for filter in program.time.conditions().filter(|_| are_events).chain(&program.filters) {
            cells = filter_record_batch(&cells, &BooleanArray::new(RowExpr::holds(&filter.evaluate(&cells)?), None))?;
        }
        let keys = program.keys.iter().map(|key| key.evaluate(&cells)).collect::<Result<Vec<_>>>()?;
        let places = cells.column(fields.len() - 1).as_primitive::<UInt32Type>().values().iter().copied();
        Ok(places.zip(self.number(&keys, cells.num_rows())?).collect())
    }

    fn number(&mut self, keys: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        let mut packed = Packed::default();
        if keys.is_empty() {
            (0..rows).for_each(|_| packed.push(&[]));
        } else {
            self.converter.convert_columns(keys)?.iter().for_each(|row| packed.push(row.data()));
        }
        let groups = self.groups.number(&packed);
        self.columns.iter_mut().for_each(|column| column.grow(self.groups.keys().len()));
        Ok(groups)
    }

    fn account(&mut self) -> Result<()> {
        let bytes = self.groups.memory_bytes() + self.columns.iter().map(|column| column.memory_bytes()).sum::<usize>();
        self.allowance.give_back(std::mem::take(&mut self.taken_bytes));
        self.allowance.take(bytes)?;
        self.taken_bytes = bytes;
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.taken_bytes + self.saved.bytes().len()
    }

    /// The keys and the merged cells so far.
    pub fn rows(&mut self) -> Result<RecordBatch> {
        self.merge_chunk()?;
        let (parser, count) = (self.converter.parser(), self.groups.keys().len());
        let mut columns = self.converter.convert_rows(self.groups.keys().iter().map(|key| parser.parse(key)))?;
        for column in &self.columns {
            let (mut cells, mut saved) = (LargeBinaryBuilder::with_capacity(count, 0), Vec::new());
            for group in 0..count {
                saved.clear();
                column.save(group, &mut saved);
                cells.append_value(&saved);
            }
            let mut cells = cells.finish();
            cells.shrink_to_fit();
            columns.push(Arc::new(cells));
        }
        let options = RecordBatchOptions::new().with_row_count(Some(count));
        Ok(RecordBatch::try_new_with_options(self.reading.program.schema.clone(), columns, &options)?)
    }

    pub fn finish(mut self) -> Result<RecordBatch> {
        let rows = self.rows()?;
        self.allowance.take(rows.get_array_memory_size())?;
        self.allowance.give_back(self.taken_bytes);
        Ok(rows)
    }
}
