//! Expressions over batches of rows, where one row's failure need not harm the others.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{concat, filter_record_batch, nullif, take};
use datafusion::arrow::datatypes::{DataType, Float64Type, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};

use super::message;

#[derive(Debug)]
pub struct RowExpr {
    physical: Arc<dyn PhysicalExpr>,
    kind: DataType,
    is_column: bool,
}

pub struct Failure {
    pub row: usize,
    pub reason: String,
}

impl RowExpr {
    pub fn new(expr: &Expr, schema: &SchemaRef) -> Result<RowExpr> {
        let compile = || {
            let physical = create_physical_expr(
                expr,
                &DFSchema::try_from(schema.clone())?,
                &ExecutionProps::new(),
                &Default::default(),
            )?;
            Ok(RowExpr { kind: physical.data_type(schema)?, physical, is_column: matches!(expr, Expr::Column(_)) })
        };
        compile().map_err(|error| anyhow!(message(&error)))
    }

    pub fn kind(&self) -> &DataType {
        &self.kind
    }

    /// Fails if any row does.
    pub fn evaluate(&self, rows: &RecordBatch) -> Result<ArrayRef> {
        self.physical
            .evaluate(rows)
            .and_then(|value| value.into_array(rows.num_rows()))
            .map_err(|error| anyhow!(message(&error)))
    }

    /// Which rows a condition holds for.
    pub fn holds(values: &ArrayRef) -> BooleanBuffer {
        match values.as_boolean_opt() {
            Some(values) => {
                values.nulls().map_or_else(|| values.values().clone(), |nulls| values.values() & nulls.inner())
            }
            None => BooleanBuffer::new_unset(values.len()),
        }
    }

    /// Each `wanted` row gets what it would get alone: its value, or NULL and a failure. A float that
    /// is not finite is a failure. The values of other rows mean nothing.
    pub fn evaluate_each(
        &self,
        rows: &RecordBatch,
        wanted: &BooleanBuffer,
        failures: &mut Vec<Failure>,
    ) -> Result<ArrayRef> {
        let values = match self.evaluate(rows) {
            Ok(values) => values,
            Err(_) => self.evaluate_apart(rows, wanted, failures)?,
        };
        let Some(floats) = values.as_primitive_opt::<Float64Type>().filter(|_| !self.is_column) else {
            return Ok(values);
        };
        let is_unusable =
            BooleanBuffer::collect_bool(floats.len(), |row| !floats.value(row).is_finite() && floats.is_valid(row));
        let failure = |row| Failure { row, reason: format!("the result is {}", floats.value(row)) };
        failures.extend((&is_unusable & wanted).set_indices().map(failure));
        Ok(nullif(&values, &BooleanArray::new(is_unusable, None))?)
    }

    fn evaluate_apart(
        &self,
        rows: &RecordBatch,
        wanted: &BooleanBuffer,
        failures: &mut Vec<Failure>,
    ) -> Result<ArrayRef> {
        let chosen = filter_record_batch(rows, &BooleanArray::new(wanted.clone(), None))?;
        let numbers: Vec<_> = wanted.set_indices().collect();
        let (mut pieces, mut pending) = (vec![new_null_array(&self.kind, 0)], vec![0..numbers.len(); 1]);
        while let Some(span) = pending.pop() {
            match self.evaluate(&chosen.slice(span.start, span.len())) {
                Ok(values) => pieces.push(values),
                Err(_) if span.is_empty() => {}
                Err(error) if span.len() == 1 => {
                    failures.push(Failure { row: numbers[span.start], reason: error.to_string() });
                    pieces.push(new_null_array(&self.kind, 1));
                }
                Err(_) => {
                    let middle = span.start.midpoint(span.end);
                    pending.extend([middle..span.end, span.start..middle]);
                }
            }
        }
        let mut positions = 0..;
        let positions: UInt32Array =
            wanted.iter().map(|is_wanted| if is_wanted { positions.next() } else { None }).collect();
        Ok(take(&concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>())?, &positions, None)?)
    }
}
