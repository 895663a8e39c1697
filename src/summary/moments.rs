//! Variances and standard deviations, by Welford's update and Chan's merge.

use anyhow::Result;
use datafusion::arrow::array::{Array, ArrayRef};
use serde::{Deserialize, Serialize};

use super::count::counts;
use super::sum::floats;
use super::{Question, Summary, values};

pub struct Moments;

#[derive(Default, Serialize, Deserialize)]
pub struct Spread {
    count: u64,
    mean: f64,
    squared_deviations: f64,
}

impl Summary for Moments {
    type Input<'a> = f64;
    type Cell = Spread;

    fn inputs(&self, values: &dyn Array) -> Result<Vec<f64>> {
        values::floats(values)
    }

    #[inline]
    fn update(&self, cell: &mut Spread, value: f64) {
        cell.count += 1;
        let deviation = value - cell.mean;
        cell.mean += deviation / cell.count as f64;
        cell.squared_deviations += deviation * (value - cell.mean);
    }

    fn merge(&self, cell: &mut Spread, other: Spread) {
        if cell.count == 0 {
            *cell = other;
        } else if other.count > 0 {
            let share = other.count as f64 / (cell.count + other.count) as f64;
            let gap = other.mean - cell.mean;
            cell.squared_deviations += other.squared_deviations + gap * gap * cell.count as f64 * share;
            cell.mean += gap * share;
            cell.count += other.count;
        }
    }

    fn answer(&self, cells: &[Spread], question: Question) -> Result<ArrayRef> {
        match question {
            Question::Count => Ok(counts(cells.iter().map(|cell| cell.count))),
            Question::Variance { of_sample, root } => Ok(floats(cells.iter().map(|cell| {
                let freedom = cell.count.checked_sub(of_sample.into()).filter(|freedom| *freedom > 0)?;
                let variance = cell.squared_deviations / freedom as f64;
                Some(if root { variance.sqrt() } else { variance })
            }))),
            _ => question.unanswerable(),
        }
    }
}
