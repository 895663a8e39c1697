//! A column of cells as DataFusion's accumulators.

use std::collections::{HashSet, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, LargeBinaryBuilder, new_empty_array};
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, exec_err};
use datafusion::error::Result;
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};

use super::{Allowance, external};
use crate::summary::{Column, NO_CELL, Request, Side};

/// Answers are read in growing runs of cells until one takes this much.
const RUN_BYTES: usize = 1 << 20;
const RUN_TIME: Duration = Duration::from_millis(10);

/// One cell for each group.
pub struct Cells {
    request: Request,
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
    pub fn new(request: Request, merges: bool) -> Cells {
        Cells { column: request.kind.column(), request, merges, groups: 0 }
    }

    fn emptied(&self) -> Cells {
        Cells::new(self.request.clone(), self.merges)
    }

    fn add(&mut self, arguments: &[ArrayRef], targets: &[u32], groups: usize, merges: bool) -> Result<()> {
        self.groups = groups;
        self.column.grow(groups);
        if !merges {
            let inputs: Vec<_> = self.request.inputs.iter().map(|at| arguments[*at].clone()).collect();
            let unfit = self.column.update(&inputs, &[targets]).map_err(external)?;
            return unfit
                .first()
                .map_or(Ok(()), |(_, why)| exec_err!("{why}; leave such rows out with FILTER (WHERE …)"));
        }
        for (saved, &target) in
            arguments[0].as_binary::<i64>().iter().zip(targets).filter(|(_, target)| **target != NO_CELL)
        {
            saved.map_or(Ok(()), |saved| self.column.merge(target as usize, saved)).map_err(external)?;
        }
        Ok(())
    }

    /// A small cell can have a large answer or a slow one, so the allowance is asked on the way.
    fn answers(&mut self, groups: usize) -> Result<ArrayRef> {
        self.column.grow(groups);
        let (allowance, side) = (Allowance::current(), self.request.side.unwrap_or(Side::Estimate));
        let (mut held, mut runs, mut cells) = (allowance.reserve(), Vec::new(), 0..groups.min(1));
        while runs.is_empty() || !cells.is_empty() {
            let began = Instant::now();
            let run = self.request.read(&*self.column, cells.clone(), side).map_err(external)?;
            held.grow(2 * run.get_array_memory_size())?;
            let is_light = run.get_array_memory_size() < RUN_BYTES && began.elapsed() < RUN_TIME;
            cells = cells.end..groups.min(cells.end + cells.len() * if is_light { 4 } else { 1 });
            runs.push(run);
        }
        Ok(concat(&runs.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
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
        self.add(values, &targets(groups.iter().copied(), filter), total, self.merges)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.add(states, &targets(groups.iter().copied(), None), total, true)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        self.emit(emit_to, Cells::answers)
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.emit(emit_to, Cells::states)?])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let (mut cells, rows) = (self.emptied(), values[0].len());
        cells.add(values, &targets(0..rows, filter), rows, self.merges)?;
        Ok(vec![cells.states(rows)?])
    }

    fn size(&self) -> usize {
        self.column.memory_bytes()
    }
}

impl Accumulator for Cells {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.add(values, &vec![0; values[0].len()], 1, self.merges)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.add(states, &vec![0; states[0].len()], 1, true)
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
    /// Each argument's type and values. Only the inputs have any.
    arguments: Vec<(DataType, VecDeque<ScalarValue>)>,
}

impl Recomputed {
    pub fn new(empty: Cells, call: &AccumulatorArgs) -> Recomputed {
        let arguments = call.expr_fields.iter().map(|field| (field.data_type().clone(), VecDeque::new()));
        Recomputed { empty, is_distinct: call.is_distinct, arguments: arguments.collect() }
    }
}

impl Accumulator for Recomputed {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for &at in &self.empty.request.inputs {
            for row in 0..values[at].len() {
                self.arguments[at].1.push_back(ScalarValue::try_from_array(&values[at], row)?);
            }
        }
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.empty.request.inputs.iter().for_each(|&at| drop(self.arguments[at].1.drain(..values[at].len())));
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        states[0].as_list::<i32>().iter().flatten().try_for_each(|values| self.update_batch(&[values]))
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let array = |(kind, values): &(DataType, VecDeque<ScalarValue>)| {
            let mut seen = HashSet::new();
            let counted = values.iter().filter(|value| !self.is_distinct || seen.insert(*value)).cloned();
            if values.is_empty() { Ok(new_empty_array(kind)) } else { ScalarValue::iter_to_array(counted) }
        };
        let mut cell = self.empty.emptied();
        Accumulator::update_batch(&mut cell, &self.arguments.iter().map(array).collect::<Result<Vec<_>>>()?)?;
        Accumulator::evaluate(&mut cell)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let (kind, values) = &mut self.arguments[0];
        Ok(vec![ScalarValue::List(ScalarValue::new_list_nullable(values.make_contiguous(), kind))])
    }

    fn size(&self) -> usize {
        self.arguments.iter().map(|(_, values)| ScalarValue::size_of_vec_deque(values)).sum()
    }
}
