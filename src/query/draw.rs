//! One partition's rows of a sample.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use datafusion::arrow::array::{Float64Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use serde::{Deserialize, Serialize};

use super::partial::{Rows, Wish};
use super::time_rules::TimeRules;
use super::{Builds, Partial, Purpose, Shelves, program};
use crate::operator::saved_measures;
use crate::pipeline::Summary;
use crate::store::BuildId;
use crate::summary::decode_keys;
use crate::summary::sample::Drawn;
use crate::time::Micros;

/// Beside the weight: what a row that only holds an extreme would stand for.
pub const ODDS_COLUMN: &str = "_weight if drawn";

#[derive(Clone, Serialize, Deserialize)]
pub struct Draw {
    pub build: BuildId,
    pub index: BuildId,
    pub range: Range<Micros>,
    /// Coarser levels are read only where this one has expired.
    pub level: usize,
    /// In each partition; larger samples are thinned to about this.
    pub most_rows: usize,
}

pub fn schema(sample: &Summary) -> SchemaRef {
    let columns = sample.sampled_columns().into_iter().map(|field| (field.name().clone(), field.data_type().clone()));
    program::schema(
        columns.chain([Summary::WEIGHT_COLUMN, ODDS_COLUMN].map(|name| (name.to_owned(), DataType::Float64))),
    )
}

impl Shelves<'_> {
    pub fn draw(self, draw: &Draw, builds: &Builds) -> Result<Partial> {
        let (sample, seam) = (builds.summary(draw.build), builds.catalog.builds[&draw.build].seam);
        let (sampler, schema) = (sample.sampler().context("this is a bug: it is no sample")?, schema(sample));
        let time = &TimeRules::of_sample(sample, &draw.range, draw.level)?;
        let wish = Wish {
            build: draw.build,
            index: draw.index,
            time,
            window: &(seam..Micros::MAX),
            purpose: Purpose::Rough,
            measures: &[0],
        };
        let mut chosen = self.choose(wish, RecordBatch::new_empty(schema.clone()))?;
        let mut buckets = [&chosen.cover.whole[..], &chosen.cover.cut].concat();
        buckets.sort_unstable();
        let strata = match buckets.get(buckets.len() / 2).filter(|_| !sample.dimensions.is_empty()) {
            Some(bucket) => chosen.count_cells(*bucket)? as usize,
            None => 1,
        };
        let (size, mut drawn, mut taken) =
            ((draw.most_rows / (buckets.len() * strata).max(1)).max(4), Drawn::default(), 0);
        for bucket in buckets {
            chosen.scan(bucket, |_, value| {
                sampler.draw(saved_measures(value, 1)?[0], size, &mut drawn)?;
                let bytes = 2 * drawn.rows.bytes().len() + 48 * drawn.rows.len();
                Ok(self.allowance.take(bytes - std::mem::replace(&mut taken, bytes))?)
            })?;
        }
        let kinds = schema.fields().iter().map(|field| field.data_type()).take(schema.fields().len() - 2);
        let mut columns = decode_keys(&drawn.rows, kinds)?;
        columns.extend([drawn.weights, drawn.odds].map(|numbers| Arc::new(Float64Array::from(numbers)) as _));
        self.allowance.give_back(chosen.unsaved.memory_bytes());
        Ok(Partial { rows: Rows(RecordBatch::try_new(schema, columns)?), ..chosen.partial })
    }
}
