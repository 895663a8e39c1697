//! Covering a query's times with the coarsest buckets that will do.
//!
//! Only buckets that have cells are looked at, from the coarsest level down, so the choice depends on
//! the query and the events alone. A horizon can turn an answer into a refusal, but never changes it.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{RecordBatch, TimestampMicrosecondArray};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::kernels::cmp::not_distinct;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::logical_expr::{Expr, col};
use serde::{Deserialize, Serialize};

use super::constancy;
use crate::operator::Fold;
use crate::sql::{self, RowExpr};
use crate::store::Cursor;
use crate::time::{Micros, Zone, overlap};

/// In expressions over cells, the start of the bucket.
pub const TIME_COLUMN: &str = "time";

/// What a query does with time.
pub struct TimeRules {
    /// No time outside it is wanted.
    pub range: Range<Micros>,
    schema: SchemaRef,
    /// The filters on time alone, each with its witnesses.
    conditions: Vec<(RowExpr, Vec<RowExpr>)>,
    /// Of all that must be constant within a bucket.
    witnesses: Vec<RowExpr>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fit {
    Unwanted,
    Whole,
    /// The query tells parts of the bucket apart.
    Split,
}

/// Times that a build cannot answer for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Uncovered {
    pub times: Range<Micros>,
    /// The finest level that holds them, which is too coarse; `None` if all have expired.
    pub level: Option<usize>,
    pub horizons: Vec<Micros>,
}

impl TimeRules {
    pub fn new<'a>(filters: &'a [Expr], keys: impl Iterator<Item = &'a Expr>, zone: Zone) -> Result<TimeRules> {
        let time = col(TIME_COLUMN);
        let schema = Arc::new(Schema::new(vec![Field::new(TIME_COLUMN, sql::timestamp_type(zone), true)]));
        let witnesses =
            |expr| constancy::witnesses(expr, &time).into_iter().map(|witness| RowExpr::new(&witness, &schema));
        let on_time_alone =
            filters.iter().filter(|filter| filter.column_refs().iter().all(|column| column.name == TIME_COLUMN));
        let conditions =
            on_time_alone.map(|filter| Ok((RowExpr::new(filter, &schema)?, witnesses(filter).collect::<Result<_>>()?)));
        Ok(TimeRules {
            range: constancy::range(filters, &time),
            conditions: conditions.collect::<Result<_>>()?,
            witnesses: filters.iter().chain(keys).flat_map(witnesses).collect::<Result<_>>()?,
            schema,
        })
    }

    pub fn fits(&self, buckets: &[Range<Micros>]) -> Result<Vec<Fit>> {
        let instants = |instant: fn(&Range<Micros>) -> Micros| {
            let times = TimestampMicrosecondArray::from_iter_values(buckets.iter().map(instant));
            RecordBatch::try_new(
                self.schema.clone(),
                vec![Arc::new(times.with_data_type(self.schema.field(0).data_type().clone()))],
            )
        };
        let (firsts, lasts) = (instants(|bucket| bucket.start)?, instants(|bucket| bucket.end - 1)?);
        let constant = |witnesses: &[RowExpr]| -> Result<BooleanBuffer> {
            let mut constant = BooleanBuffer::new_set(buckets.len());
            for witness in witnesses {
                let (first, last) = (witness.evaluate(&firsts)?, witness.evaluate(&lasts)?);
                constant &= not_distinct(&first, &last)?.values();
            }
            Ok(constant)
        };
        let mut unwanted =
            BooleanBuffer::collect_bool(buckets.len(), |at| overlap(&buckets[at], &self.range).is_empty());
        for (condition, witnesses) in &self.conditions {
            unwanted |= &(&constant(witnesses)? & &!&RowExpr::holds(&condition.evaluate(&firsts)?));
        }
        let fit = |(is_unwanted, is_whole)| {
            if is_unwanted {
                Fit::Unwanted
            } else if is_whole {
                Fit::Whole
            } else {
                Fit::Split
            }
        };
        Ok(unwanted.iter().zip(&constant(&self.witnesses)?).map(fit).collect())
    }

    pub fn wants_any_of(&self, times: Range<Micros>) -> Result<bool> {
        Ok(!times.is_empty() && self.fits(&[times])? != [Fit::Unwanted])
    }

    /// The buckets, by start and level, that hold exactly the wanted events of `fold` within `window`.
    pub fn cover(
        &self,
        fold: &Fold,
        window: &Range<Micros>,
        stored: &mut Cursor,
    ) -> Result<Result<Vec<(Micros, usize)>, Uncovered>> {
        let (summary, progress) = (&fold.plan().summary, fold.progress());
        let (levels, horizons) = (summary.tilt.levels(), &progress.horizons);
        let uncovered = |times, level| Ok(Err(Uncovered { times, level, horizons: horizons.clone() }));
        let expired = overlap(&(progress.oldest..horizons[levels.len() - 1]), window);
        if self.wants_any_of(expired.clone())? {
            return uncovered(expired, None);
        }
        let wanted = overlap(&overlap(&self.range, window), &(progress.oldest..progress.newest.saturating_add(1)));
        let (mut chosen, mut open) = (Vec::new(), vec![horizons[levels.len() - 1]..Micros::MAX; 1]);
        for (level, tilt) in levels.iter().enumerate().rev() {
            let bucket = |time| tilt.width.bucket(time, summary.source.spelling.zone);
            let mut buckets = Vec::new();
            for span in open.iter().map(|span| overlap(span, &wanted)).filter(|span| !span.is_empty()) {
                buckets.extend(
                    fold.bucket_starts(level, bucket(span.start).start..span.end, stored)?.into_iter().map(bucket),
                );
            }
            open.clear();
            for (bucket, fit) in buckets.iter().zip(self.fits(&buckets)?) {
                if fit == Fit::Whole && overlap(bucket, window) == *bucket {
                    chosen.push((bucket.start, level));
                } else if fit != Fit::Unwanted {
                    let finer_from = level.checked_sub(1).map_or(Micros::MAX, |finer| horizons[finer]);
                    if self.wants_any_of(overlap(&(bucket.start..finer_from.min(bucket.end)), window))? {
                        return uncovered(bucket.clone(), Some(level));
                    }
                    match open.last_mut() {
                        Some(last) if last.end == bucket.start => last.end = bucket.end,
                        _ => open.push(bucket.start.max(finer_from)..bucket.end),
                    }
                }
            }
        }
        chosen.sort_unstable();
        Ok(Ok(chosen))
    }
}
