//! Variances and standard deviations, by Welford's update and Chan's merge.

use std::ops::RangeInclusive;

use anyhow::Result;
use datafusion::arrow::array::ArrayRef;
use serde::{Deserialize, Serialize};

use super::{Call, Function, Merge, Question, Request, Side, Summary, Takes, answers, values};

pub const FUNCTIONS: &[Function] = &[
    Function::new(&["var", "variance", "var_samp", "var_sample"], &["value"], |call| plan(call, 1, |own| own)),
    Function::new(&["var_pop", "var_population"], &["value"], |call| plan(call, 0, |own| own)),
    Function::new(&["stddev", "stddev_samp"], &["value"], |call| plan(call, 1, f64::sqrt)),
    Function::new(&["stddev_pop"], &["value"], |call| plan(call, 0, f64::sqrt)),
];

fn plan(call: &mut Call, lost_freedom: u64, of_variance: fn(f64) -> f64) -> Result<Request> {
    call.input("value", Takes::NUMBERS)?;
    Ok(Request::new(Moments, move |_, cells, _| {
        Ok(answers::floats(cells.iter().map(|cell| {
            let freedom = cell.count.checked_sub(lost_freedom).filter(|freedom| *freedom > 0)?;
            Some(of_variance(cell.squared_deviations / freedom as f64))
        })))
    }))
}

struct Moments;

#[derive(Default, Serialize, Deserialize)]
pub struct Spread {
    pub count: u64,
    pub mean: f64,
    pub squared_deviations: f64,
}

impl Spread {
    #[inline]
    pub fn add(&mut self, value: f64) {
        self.count += 1;
        let deviation = value - self.mean;
        self.mean += deviation / self.count as f64;
        self.squared_deviations += deviation * (value - self.mean);
    }

    pub fn merge(&mut self, other: Spread) {
        if self.count == 0 {
            *self = other;
        } else if other.count > 0 {
            let share = other.count as f64 / (self.count + other.count) as f64;
            let gap = other.mean - self.mean;
            self.squared_deviations += other.squared_deviations + gap * gap * self.count as f64 * share;
            self.mean += gap * share;
            self.count += other.count;
        }
    }
}

impl Summary for Moments {
    type Input<'a> = f64;
    type Cell = Spread;
    const MERGE: Merge = Merge::UpToRounding;

    fn definition(&self) -> String {
        "Moments".to_owned()
    }

    fn stored_bytes(&self) -> RangeInclusive<u64> {
        18..=22
    }

    fn inputs(&self, arguments: &[ArrayRef]) -> Result<Vec<f64>> {
        values::floats(&arguments[0])
    }

    #[inline]
    fn update(&self, cell: &mut Spread, value: f64) {
        cell.add(value);
    }

    fn merge(&self, cell: &mut Spread, other: Spread) {
        cell.merge(other);
    }

    fn answers(&self, question: Question) -> bool {
        question == Question::Count
    }

    fn answer(&self, cells: &[Spread], _: Question, _: Side) -> Result<ArrayRef> {
        Ok(answers::counts(cells.iter().map(|cell| cell.count)))
    }
}
