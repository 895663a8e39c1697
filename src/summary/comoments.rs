//! Covariance, correlation and linear regression, as the SQL standard defines them.

use std::ops::RangeInclusive;

use anyhow::Result;
use datafusion::arrow::array::ArrayRef;
use serde::{Deserialize, Serialize};

use super::moments::Spread;
use super::{Call, Function, Merge, Request, Summary, Takes, answers, values};

const PAIR: &[&str] = &["y", "x"];

pub const FUNCTIONS: &[Function] = &[
    Function::new(&["covar_samp", "covar", "covariance"], PAIR, |call| {
        plan(call, |c| (c.x.count > 1).then(|| c.products / (c.x.count - 1) as f64))
    }),
    Function::new(&["covar_pop"], PAIR, |call| plan(call, |c| Some(c.products / c.x.count as f64))),
    Function::new(&["corr", "correlation"], PAIR, |call| plan(call, Joint::correlation)),
    Function::new(&["regr_slope"], PAIR, |call| plan(call, Joint::slope)),
    Function::new(&["regr_intercept"], PAIR, |call| plan(call, |c| Some(c.y.mean - c.slope()? * c.x.mean))),
    Function::new(&["regr_r2"], PAIR, |call| {
        plan(call, |c| c.slope().map(|_| c.correlation().map_or(1.0, |correlation| correlation * correlation)))
    }),
    Function::new(&["regr_avgx"], PAIR, |call| plan(call, |c| Some(c.x.mean))),
    Function::new(&["regr_avgy"], PAIR, |call| plan(call, |c| Some(c.y.mean))),
    Function::new(&["regr_sxx"], PAIR, |call| plan(call, |c| Some(c.x.squared_deviations))),
    Function::new(&["regr_syy"], PAIR, |call| plan(call, |c| Some(c.y.squared_deviations))),
    Function::new(&["regr_sxy"], PAIR, |call| plan(call, |c| Some(c.products))),
    Function::new(&["regr_count"], PAIR, |call| {
        Ok(Request::new(of(call)?, |_, cells, _| Ok(answers::counts(cells.iter().map(|cell| cell.x.count)))))
    }),
];

fn of(call: &mut Call) -> Result<Comoments> {
    PAIR.iter().try_for_each(|name| call.input(name, Takes::NUMBERS).map(drop)).map(|()| Comoments)
}

/// `read` is asked only of cells that have a pair.
fn plan(call: &mut Call, read: fn(&Joint) -> Option<f64>) -> Result<Request> {
    Ok(Request::new(of(call)?, move |_, cells, _| {
        Ok(answers::floats(cells.iter().map(|cell| (cell.x.count > 0).then(|| read(cell))?)))
    }))
}

struct Comoments;

#[derive(Default, Serialize, Deserialize)]
struct Joint {
    y: Spread,
    x: Spread,
    /// The sum of the products of both deviations.
    products: f64,
}

impl Joint {
    fn slope(&self) -> Option<f64> {
        (self.x.squared_deviations != 0.0).then(|| self.products / self.x.squared_deviations)
    }

    fn correlation(&self) -> Option<f64> {
        let scale = self.x.squared_deviations.sqrt() * self.y.squared_deviations.sqrt();
        (scale != 0.0).then(|| (self.products / scale).clamp(-1.0, 1.0))
    }
}

impl Summary for Comoments {
    type Input<'a> = (f64, f64);
    type Cell = Joint;
    const MERGE: Merge = Merge::UpToRounding;

    fn definition(&self) -> String {
        "Comoments".to_owned()
    }

    fn stored_bytes(&self) -> RangeInclusive<u64> {
        42..=50
    }

    fn inputs(&self, arguments: &[ArrayRef]) -> Result<Vec<(f64, f64)>> {
        Ok(values::floats(&arguments[0])?.into_iter().zip(values::floats(&arguments[1])?).collect())
    }

    #[inline]
    fn objection(&self, (y, x): (f64, f64)) -> Option<&'static str> {
        values::too_large_to_square(y).or(values::too_large_to_square(x))
    }

    #[inline]
    fn update(&self, cell: &mut Joint, (y, x): (f64, f64)) {
        let deviation = x - cell.x.mean;
        cell.x.add(x);
        cell.y.add(y);
        cell.products += deviation * (y - cell.y.mean);
    }

    fn merge(&self, cell: &mut Joint, other: Joint) {
        let share = other.x.count as f64 / (cell.x.count + other.x.count).max(1) as f64;
        let gaps = (other.x.mean - cell.x.mean) * (other.y.mean - cell.y.mean);
        cell.products += other.products + gaps * cell.x.count as f64 * share;
        cell.x.merge(other.x);
        cell.y.merge(other.y);
    }
}
