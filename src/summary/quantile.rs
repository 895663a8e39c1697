//! `approx_quantile`: the values themselves while they are few, then Apache DataSketches' DDSketch.

use anyhow::{Result, ensure};
use datafusion::arrow::array::{Array, ArrayRef};
use datasketches::ddsketch::{DdSketch, DdSketchBuilder, StoreKind};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::count::counts;
use super::sum::floats;
use super::{Question, Side, Summary, values};

const MAX_LISTED: usize = 128;
const RELATIVE_ERROR: f64 = 0.0099;

pub struct Quantiles;

#[derive(Serialize, Deserialize)]
pub enum Distribution {
    Listed(Vec<f64>),
    Sketched(Box<Sketch>),
}

pub struct Sketch(DdSketch);

impl Default for Distribution {
    fn default() -> Self {
        Distribution::Listed(Vec::new())
    }
}

impl Distribution {
    fn count(&self) -> u64 {
        match self {
            Distribution::Listed(values) => values.len() as u64,
            Distribution::Sketched(sketch) => sketch.0.total_weight(),
        }
    }

    /// As SQL's `percentile_disc`: the first value that `rank` of all values are at or below.
    fn quantile(&self, rank: f64, side: Side) -> Option<f64> {
        let last = self.count().checked_sub(1)?;
        // The nudge keeps 0.07 of 100 at 7, where floats would make it a hair more.
        let index = ((rank * self.count() as f64 * (1.0 - 2.0 * f64::EPSILON)).ceil() as u64).saturating_sub(1);
        let sketch = match self {
            Distribution::Listed(values) => {
                return Some(*values.clone().select_nth_unstable_by(index as usize, f64::total_cmp).1);
            }
            Distribution::Sketched(sketch) => &sketch.0,
        };
        let (min, max) = (sketch.min_value()?, sketch.max_value()?);
        if index == 0 || index == last {
            return Some(if index == 0 { min } else { max });
        }
        let estimate = sketch.quantile((index as f64 + 0.5) / last as f64).ok()??;
        let (smaller, larger) = (estimate / (1.0 + RELATIVE_ERROR), estimate / (1.0 - RELATIVE_ERROR));
        Some(match side {
            _ if estimate == 0.0 => estimate,
            Side::Estimate => estimate,
            Side::Lower(_) => smaller.min(larger).next_down().max(min),
            Side::Upper(_) => smaller.max(larger).next_up().min(max),
        })
    }
}

impl Summary for Quantiles {
    type Input<'a> = f64;
    type Cell = Distribution;
    const IS_LARGE: bool = true;

    fn inputs(&self, values: &dyn Array) -> Result<Vec<f64>> {
        let floats = values::floats(values)?;
        let is_usable = |(row, float): (usize, &f64)| float.is_finite() || values.is_null(row);
        ensure!(floats.iter().enumerate().all(is_usable), "approx_quantile takes neither infinity nor NaN");
        Ok(floats)
    }

    #[inline]
    fn update(&self, cell: &mut Distribution, value: f64) {
        match cell {
            Distribution::Sketched(sketch) => sketch.0.update(value),
            Distribution::Listed(values) if values.len() < MAX_LISTED => values.push(value),
            Distribution::Listed(values) => {
                // It never collapses bins, so the error holds at every rank. All floats together need 145,000.
                let sketch = DdSketchBuilder::new(RELATIVE_ERROR).store(StoreKind::UnboundedDense).build();
                let mut sketch: DdSketch = sketch.expect("valid parameters");
                values.iter().chain([&value]).for_each(|&value| sketch.update(value));
                *cell = Distribution::Sketched(Box::new(Sketch(sketch)));
            }
        }
    }

    fn merge(&self, cell: &mut Distribution, mut other: Distribution) {
        if matches!(cell, Distribution::Listed(_)) && other.count() > cell.count() {
            std::mem::swap(cell, &mut other);
        }
        match (cell, other) {
            (cell, Distribution::Listed(values)) => values.into_iter().for_each(|value| self.update(cell, value)),
            (Distribution::Sketched(sketch), Distribution::Sketched(other)) => {
                sketch.0.merge(&other.0).expect("every sketch has the same parameters");
            }
            (Distribution::Listed(_), Distribution::Sketched(_)) => unreachable!("a sketch outnumbers any list"),
        }
    }

    fn answer(&self, cells: &[Distribution], question: Question) -> Result<ArrayRef> {
        match question {
            Question::Count => Ok(counts(cells.iter().map(Distribution::count))),
            Question::Quantile(rank, side) => Ok(floats(cells.iter().map(|cell| cell.quantile(rank, side)))),
            _ => question.unanswerable(),
        }
    }

    #[inline]
    fn heap_bytes(&self, cell: &Distribution) -> usize {
        match cell {
            Distribution::Listed(values) => values.capacity() * size_of::<f64>(),
            Distribution::Sketched(sketch) => size_of::<Sketch>() + sketch.0.estimated_size(),
        }
    }
}

impl Serialize for Sketch {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&DdSketch::serialize(&self.0))
    }
}

impl<'de> Deserialize<'de> for Sketch {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        DdSketch::deserialize(<&[u8]>::deserialize(deserializer)?).map(Sketch).map_err(de::Error::custom)
    }
}
