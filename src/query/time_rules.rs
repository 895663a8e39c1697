//! What a query does with time, and so which buckets it wants whole, in part, or not at all.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{ArrayRef, RecordBatch, TimestampMicrosecondArray, new_null_array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::kernels::cmp::not_distinct;
use datafusion::arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, col, lit};

use super::matching::reaches_outside;
use super::{constancy, program};
use crate::pipeline::{Source, Summary};
use crate::sql::{self, RowExpr};
use crate::time::{Micros, Zone, overlap};

/// In expressions over cells, the start of the bucket.
pub const TIME_COLUMN: &str = "time";
/// How many instants of a bucket show what share of it is wanted.
const PROBES: Micros = 1000;

pub struct TimeRules {
    /// No time outside it is wanted.
    pub range: Range<Micros>,
    schema: SchemaRef,
    /// The filters on time alone, each with its witnesses.
    conditions: Vec<(RowExpr, Vec<RowExpr>)>,
    /// Of all else that must be constant within a bucket.
    witnesses: Vec<RowExpr>,
    /// Whether what is read has its own times, so that any bucket can be cut.
    has_rows: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fit {
    Unwanted,
    Whole,
    /// The query tells parts of the bucket apart.
    Split,
}

pub fn is_on_time_alone(expr: &Expr) -> bool {
    expr.column_refs().iter().all(|column| column.name == TIME_COLUMN)
}

/// The conditions that leave only `range`.
pub fn conditions_of(range: &Range<Micros>, zone: Zone) -> impl Iterator<Item = Expr> {
    let time = |time| lit(ScalarValue::TimestampMicrosecond(Some(time), Some(zone.name().into())));
    let from = (range.start > Micros::MIN).then(|| col(TIME_COLUMN).gt_eq(time(range.start)));
    from.into_iter().chain((range.end < Micros::MAX).then(|| col(TIME_COLUMN).lt(time(range.end))))
}

fn time_schema(zone: Zone) -> SchemaRef {
    program::schema([(TIME_COLUMN.to_owned(), sql::timestamp_type(zone))].into_iter())
}

impl TimeRules {
    /// The expressions are over `schema`, which has the time.
    pub fn new(filters: &[Expr], keys: &[Expr], schema: &SchemaRef) -> Result<TimeRules> {
        let time = col(TIME_COLUMN);
        let witnesses =
            |expr| constancy::witnesses(expr, &time).into_iter().map(|witness| RowExpr::new(&witness, schema));
        let (conditions, others): (Vec<_>, Vec<_>) = filters.iter().partition(|filter| is_on_time_alone(filter));
        let condition = |filter| Ok((RowExpr::new(filter, schema)?, witnesses(filter).collect::<Result<_>>()?));
        Ok(TimeRules {
            range: constancy::range(filters, &time),
            conditions: conditions.into_iter().map(condition).collect::<Result<_>>()?,
            witnesses: others.into_iter().chain(keys).flat_map(witnesses).collect::<Result<_>>()?,
            schema: schema.clone(),
            has_rows: false,
        })
    }

    /// Of those expressions over the source that are on its event time alone.
    pub fn of_events(source: &Source, filters: &[Expr], keys: &[Expr]) -> Result<TimeRules> {
        let time = source.time_column();
        let on_time = |exprs: &[Expr]| -> Result<Vec<Expr>> {
            let is_usable = |expr: &&Expr| {
                expr.column_refs().into_iter().all(|column| Some(column) == time.try_as_col())
                    && !(expr.is_volatile() || reaches_outside(expr))
            };
            let rename =
                |expr: Expr| Ok(if expr == time { Transformed::yes(col(TIME_COLUMN)) } else { Transformed::no(expr) });
            exprs.iter().filter(is_usable).map(|expr| Ok(expr.clone().transform_up(rename)?.data)).collect()
        };
        TimeRules::new(&on_time(filters)?, &on_time(keys)?, &time_schema(source.spelling.zone))
    }

    /// They want `range`, from buckets no coarser than `level`'s.
    pub fn of_sample(sample: &Summary, range: &Range<Micros>, level: usize) -> Result<TimeRules> {
        let (zone, width) = (sample.source.spelling.zone, sample.tilt.levels()[level].width);
        let key = sql::time_bucket().call(vec![lit(width.to_string()), col(TIME_COLUMN)]);
        let rules = TimeRules::new(&Vec::from_iter(conditions_of(range, zone)), &[key], &time_schema(zone))?;
        Ok(TimeRules { has_rows: true, ..rules })
    }

    pub fn conditions(&self) -> impl Iterator<Item = &RowExpr> {
        self.conditions.iter().map(|(condition, _)| condition)
    }

    fn instants(&self, times: impl Iterator<Item = Micros>) -> Result<RecordBatch> {
        let times = TimestampMicrosecondArray::from_iter_values(times);
        let column = |field: &FieldRef| -> ArrayRef {
            match field.name().as_str() {
                TIME_COLUMN => Arc::new(times.clone().with_data_type(field.data_type().clone())),
                _ => new_null_array(field.data_type(), times.len()),
            }
        };
        Ok(RecordBatch::try_new(self.schema.clone(), self.schema.fields().iter().map(column).collect())?)
    }

    /// Each bucket's first instant, and its last.
    fn ends(&self, buckets: &[Range<Micros>]) -> Result<[RecordBatch; 2]> {
        Ok([self.instants(buckets.iter().map(|own| own.start))?, self.instants(buckets.iter().map(|own| own.end - 1))?])
    }

    pub fn fits(&self, buckets: &[Range<Micros>]) -> Result<Vec<Fit>> {
        if self.conditions.is_empty() && self.witnesses.is_empty() {
            return Ok(vec![Fit::Whole; buckets.len()]);
        }
        let ends = self.ends(buckets)?;
        let mut whole = constant(&self.witnesses, &ends)?;
        let mut unwanted =
            BooleanBuffer::collect_bool(buckets.len(), |at| overlap(&buckets[at], &self.range).is_empty());
        for (condition, witnesses) in &self.conditions {
            let constant = constant(witnesses, &ends)?;
            unwanted |= &(&constant & &!&RowExpr::holds(&condition.evaluate(&ends[0])?));
            whole &= &constant;
        }
        let fit = |fit| match fit {
            (true, _) => Fit::Unwanted,
            (_, true) => Fit::Whole,
            _ => Fit::Split,
        };
        Ok(unwanted.iter().zip(&whole).map(fit).collect())
    }

    pub fn wants_any_of(&self, times: Range<Micros>) -> Result<bool> {
        Ok(!times.is_empty() && self.fits(&[times])? != [Fit::Unwanted])
    }

    /// Whether it is only the conditions that tell the bucket's parts apart.
    pub fn can_cut(&self, bucket: &Range<Micros>) -> Result<bool> {
        Ok(self.has_rows || constant(&self.witnesses, &self.ends(std::slice::from_ref(bucket))?)?.value(0))
    }

    /// About how much of the bucket passes the conditions. It is never nothing.
    pub fn share_of(&self, bucket: &Range<Micros>) -> Result<f64> {
        let (length, mut wanted) = (bucket.end - bucket.start, BooleanBuffer::new_set(PROBES as usize));
        let instants =
            self.instants((0..PROBES).map(|probe| bucket.start + (2 * probe + 1) * length / (2 * PROBES)))?;
        for condition in self.conditions() {
            wanted &= &RowExpr::holds(&condition.evaluate(&instants)?);
        }
        Ok((wanted.count_set_bits() as f64).max(0.5) / PROBES as f64)
    }
}

fn constant(witnesses: &[RowExpr], [firsts, lasts]: &[RecordBatch; 2]) -> Result<BooleanBuffer> {
    let mut constant = BooleanBuffer::new_set(firsts.num_rows());
    for witness in witnesses {
        constant &= not_distinct(&witness.evaluate(firsts)?, &witness.evaluate(lasts)?)?.values();
    }
    Ok(constant)
}
