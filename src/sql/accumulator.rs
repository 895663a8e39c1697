//! A column of cells as DataFusion's accumulators.

use std::collections::{HashSet, VecDeque};
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, LargeBinaryBuilder, new_empty_array};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};

use super::{Request, external};
use crate::summary::{Column, NO_CELL};

/// One cell for each group.
pub struct Cells {
    request: Request,
    input: DataType,
    /// Whether the rows are saved cells to merge, rather than values to fold.
    merges: bool,
    column: Box<dyn Column>,
    groups: usize,
}

impl fmt::Debug for Cells {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} cells for {:?}", self.groups, self.request)
    }
}

impl Cells {
    pub fn of_values(request: Request, input: DataType) -> Cells {
        Cells { request, column: request.kind.column(&input), input, merges: false, groups: 0 }
    }

    pub fn of_saved(request: Request, input: DataType) -> Cells {
        Cells { merges: true, ..Cells::of_values(request, input) }
    }

    fn emptied(&self) -> Cells {
        Cells { merges: self.merges, ..Cells::of_values(self.request, self.input.clone()) }
    }

    fn add(&mut self, rows: &ArrayRef, targets: &[u32], groups: usize, merges: bool) -> Result<()> {
        self.groups = groups;
        self.column.grow(groups);
        if !merges {
            return self.column.update(rows, &[targets]).map_err(external);
        }
        for (saved, &target) in rows.as_binary::<i64>().iter().zip(targets).filter(|(_, target)| **target != NO_CELL) {
            saved.map_or(Ok(()), |saved| self.column.merge(target as usize, saved)).map_err(external)?;
        }
        Ok(())
    }

    fn answers(&mut self, groups: usize) -> Result<ArrayRef> {
        self.column.grow(groups);
        self.column.answer(groups, self.request.question).map_err(external)
    }

    fn states(&mut self, groups: usize) -> Result<ArrayRef> {
        self.column.grow(groups);
        let (mut states, mut saved) = (LargeBinaryBuilder::new(), Vec::new());
        for group in 0..groups {
            saved.clear();
            self.column.save(group, &mut saved);
            states.append_value(&saved);
        }
        Ok(Arc::new(states.finish()))
    }

    fn emit(&mut self, emit_to: EmitTo, read: fn(&mut Cells, usize) -> Result<ArrayRef>) -> Result<ArrayRef> {
        let count = if let EmitTo::First(count) = emit_to { count } else { self.groups };
        let emitted = read(self, count)?;
        if count == self.groups {
            *self = self.emptied();
        } else {
            self.column.remove_first(count);
            self.groups -= count;
        }
        Ok(emitted)
    }
}

fn targets(groups: impl Iterator<Item = usize>, filter: Option<&BooleanArray>) -> Vec<u32> {
    let is_kept = |row| filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row));
    groups.enumerate().map(|(row, group)| if is_kept(row) { group as u32 } else { NO_CELL }).collect()
}

impl GroupsAccumulator for Cells {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.add(&values[0], &targets(groups.iter().copied(), filter), total, self.merges)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.add(&states[0], &targets(groups.iter().copied(), None), total, true)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        self.emit(emit_to, Cells::answers)
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.emit(emit_to, Cells::states)?])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let (mut cells, rows) = (self.emptied(), values[0].len());
        cells.add(&values[0], &targets(0..rows, filter), rows, self.merges)?;
        Ok(vec![cells.states(rows)?])
    }

    fn size(&self) -> usize {
        self.column.memory_bytes()
    }
}

impl Accumulator for Cells {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.add(&values[0], &vec![0; values[0].len()], 1, self.merges)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.add(&states[0], &vec![0; states[0].len()], 1, true)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&self.answers(1)?, 0)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![ScalarValue::try_from_array(&self.states(1)?, 0)?])
    }

    fn size(&self) -> usize {
        self.column.memory_bytes()
    }
}

/// Keeps the values and folds them for each answer. A cell can neither forget a value, as a sliding
/// window must, nor recognise one, as `DISTINCT` must.
#[derive(Debug)]
pub struct Recomputed {
    empty: Cells,
    is_distinct: bool,
    values: VecDeque<ScalarValue>,
}

impl Recomputed {
    pub fn new(empty: Cells, is_distinct: bool) -> Recomputed {
        Recomputed { empty, is_distinct, values: VecDeque::new() }
    }
}

impl Accumulator for Recomputed {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for row in 0..values[0].len() {
            self.values.push_back(ScalarValue::try_from_array(&values[0], row)?);
        }
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.values.drain(..values[0].len());
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        states[0].as_list::<i32>().iter().flatten().try_for_each(|values| self.update_batch(&[values]))
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let mut seen = HashSet::new();
        let counted = self.values.iter().filter(|value| !self.is_distinct || seen.insert(*value)).cloned();
        let values = if self.values.is_empty() {
            new_empty_array(&self.empty.input)
        } else {
            ScalarValue::iter_to_array(counted)?
        };
        let mut cell = self.empty.emptied();
        Accumulator::update_batch(&mut cell, &[values])?;
        Accumulator::evaluate(&mut cell)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![ScalarValue::List(ScalarValue::new_list_nullable(self.values.make_contiguous(), &self.empty.input))])
    }

    fn size(&self) -> usize {
        ScalarValue::size_of_vec_deque(&self.values)
    }
}
