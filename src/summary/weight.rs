//! Weights that are counted exactly: whole numbers, and decimals in units of their last place.

use anyhow::{Result, ensure};
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::DataType;

use super::{Takes, sum, values};

pub const TAKES: Takes = Takes {
    what: "integers or decimals; cast a DOUBLE, as in CAST(x AS DECIMAL(18, 4))",
    coerce: |kind| (Takes::NUMBERS.coerce)(kind).filter(|kind| !kind.is_floating()),
};

const UNFIT: u64 = u64::MAX;
pub const MOST: u64 = i64::MAX as u64;

/// Of the second argument, or 1 for each row if there is none.
pub fn of(arguments: &[ArrayRef]) -> Result<Vec<u64>> {
    let Some(weights) = arguments.get(1) else { return Ok(vec![1; arguments[0].len()]) };
    Ok(values::ordinals(weights)?.into_iter().map(|weight| u64::try_from(weight).unwrap_or(UNFIT)).collect())
}

#[inline]
pub fn objection(weight: u64) -> Option<&'static str> {
    (weight > MOST).then_some("a weight must not be negative, nor have more than 18 digits")
}

/// As sums of weights of this `kind`, or as counts.
pub fn totals(kind: Option<&DataType>, totals: impl Iterator<Item = u64> + Clone) -> Result<ArrayRef> {
    ensure!(totals.clone().all(|total| total <= MOST), "overflow: the weights add up to more than 18 digits");
    values::from_ordinals(&kind.map_or(DataType::Int64, sum::output_type), totals.map(|total| Some(total.into())))
}
