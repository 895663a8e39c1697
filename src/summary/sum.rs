//! `sum` and `avg`.

use std::ops::RangeInclusive;

use anyhow::{Result, bail};
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType};
use serde::{Deserialize, Serialize};

use super::answers::{counts, floats};
use super::{Call, Function, Kind, Merge, Question, Request, Side, Summary, Takes, values};

pub const FUNCTIONS: &[Function] = &[
    Function::new(&["sum"], &["value"], |call| plan(call, Question::Value)),
    Function::new(&["avg", "mean"], &["value"], |call| plan(call, Question::Mean)),
    Function::bounded(&["approx_sum"], &["value"], |call| plan(call, Question::Total)),
    Function::bounded(&["approx_avg"], &["value"], |call| plan(call, Question::Mean)),
];

fn plan(call: &mut Call, question: Question) -> Result<Request> {
    Ok(Request::asking(kind(&call.input("value", Takes::NUMBERS)?), question))
}

pub fn kind(input: &DataType) -> Kind {
    if input.is_floating() { Kind::of(FloatSum) } else { Kind::of(ExactSum { input: input.clone() }) }
}

/// As in PostgreSQL, a sum is wider than its input, so that it overflows only past 38 digits.
pub fn output_type(input: &DataType) -> DataType {
    match input {
        DataType::Decimal128(_, scale) => DataType::Decimal128(DECIMAL128_MAX_PRECISION, *scale),
        DataType::Int64 | DataType::UInt64 => DataType::Decimal128(DECIMAL128_MAX_PRECISION, 0),
        _ => DataType::Int64,
    }
}

/// Sums integers and decimals, without ever wrapping.
struct ExactSum {
    input: DataType,
}

/// The total is `low + carries * 2^128`.
#[derive(Default, Serialize, Deserialize)]
struct ExactTotal {
    low: i128,
    carries: i32,
    count: u64,
    floor: Floor,
}

/// The least value, rounded down, if that is negative. It bounds the sum of any part of a cell's values.
#[derive(Default, Clone, Copy, Serialize, Deserialize)]
struct Floor(u32);

/// How the saved cell ends if its first values came before floors were kept: with minus infinity.
pub const UNKNOWN_FLOOR: [u8; 5] = [252, 0, 0, 128, 127];

impl Floor {
    #[inline]
    fn lower_to(&mut self, negative: f64) {
        // The bits of positive floats rise as the floats do, and take one byte when they are zero.
        self.0 = self.0.max((-negative as f32).next_up().to_bits());
    }

    fn merge(&mut self, other: Floor) {
        self.0 = self.0.max(other.0);
    }

    fn value(self) -> f64 {
        -f64::from(f32::from_bits(self.0))
    }
}

impl ExactTotal {
    #[inline]
    fn add(&mut self, value: i128) {
        let (low, wrapped) = self.low.overflowing_add(value);
        self.low = low;
        if wrapped {
            self.carries += value.signum() as i32;
        }
    }
}

impl Summary for ExactSum {
    type Input<'a> = i128;
    type Cell = ExactTotal;
    const MERGE: Merge = Merge::Exact;

    fn definition(&self) -> String {
        "Sum".to_owned()
    }

    fn stored_bytes(&self) -> RangeInclusive<u64> {
        4..=16
    }

    fn inputs(&self, arguments: &[ArrayRef]) -> Result<Vec<i128>> {
        values::ordinals(&arguments[0])
    }

    #[inline]
    fn update(&self, cell: &mut ExactTotal, value: i128) {
        cell.add(value);
        cell.count += 1;
        if value < 0 {
            cell.floor.lower_to(i64::try_from(value).map_or_else(|_| value as f64, |small| small as f64));
        }
    }

    fn merge(&self, cell: &mut ExactTotal, other: ExactTotal) {
        cell.floor.merge(other.floor);
        cell.add(other.low);
        cell.carries += other.carries;
        cell.count += other.count;
    }

    fn answers(&self, question: Question) -> bool {
        matches!(question, Question::Count | Question::Floor)
    }

    fn answer(&self, cells: &[ExactTotal], question: Question, _: Side) -> Result<ArrayRef> {
        let output = output_type(&self.input);
        let (scale, limit) = match output {
            DataType::Decimal128(digits, scale) => (scale, 10u128.pow(digits.into())),
            _ => (0, 1 << 63),
        };
        let unit: f64 = format!("1e{scale}").parse()?;
        let total_over = |cell: &ExactTotal, divisor: f64| {
            (cell.count > 0)
                .then(|| (cell.low as f64 + f64::from(cell.carries) * (u128::MAX as f64)) / (unit * divisor))
        };
        match question {
            Question::Count => Ok(counts(cells.iter().map(|cell| cell.count))),
            Question::Total => Ok(floats(cells.iter().map(|cell| total_over(cell, 1.0)))),
            Question::Mean => Ok(floats(cells.iter().map(|cell| total_over(cell, cell.count as f64)))),
            Question::Floor => Ok(floats(cells.iter().map(|cell| Some(cell.floor.value() / unit)))),
            _ if cells.iter().any(|cell| cell.carries != 0 || cell.low.unsigned_abs() >= limit) => {
                bail!("overflow: a sum does not fit in {output}; sum the values as DOUBLE instead")
            }
            _ => values::from_ordinals(&output, cells.iter().map(|cell| (cell.count > 0).then_some(cell.low))),
        }
    }
}

/// Sums floats, carrying the rounding error along (Neumaier's method).
struct FloatSum;

#[derive(Default, Serialize, Deserialize)]
struct FloatTotal {
    sum: f64,
    error: f64,
    count: u64,
    floor: Floor,
}

impl FloatTotal {
    #[inline]
    fn add(&mut self, value: f64) {
        let sum = self.sum + value;
        let rounded = sum - self.sum;
        self.error += (self.sum - (sum - rounded)) + (value - rounded);
        self.sum = sum;
    }

    fn total(&self) -> Option<f64> {
        (self.count > 0).then(|| if self.sum.is_finite() { self.sum + self.error } else { self.sum })
    }
}

impl Summary for FloatSum {
    type Input<'a> = f64;
    type Cell = FloatTotal;
    const MERGE: Merge = Merge::UpToRounding;

    fn definition(&self) -> String {
        "Sum".to_owned()
    }

    fn stored_bytes(&self) -> RangeInclusive<u64> {
        4..=16
    }

    fn inputs(&self, arguments: &[ArrayRef]) -> Result<Vec<f64>> {
        values::floats(&arguments[0])
    }

    #[inline]
    fn update(&self, cell: &mut FloatTotal, value: f64) {
        cell.add(value);
        cell.count += 1;
        if value < 0.0 {
            cell.floor.lower_to(value);
        }
    }

    fn merge(&self, cell: &mut FloatTotal, other: FloatTotal) {
        cell.floor.merge(other.floor);
        cell.add(other.sum);
        cell.error += other.error;
        cell.count += other.count;
    }

    fn answers(&self, question: Question) -> bool {
        matches!(question, Question::Count | Question::Floor)
    }

    fn answer(&self, cells: &[FloatTotal], question: Question, _: Side) -> Result<ArrayRef> {
        Ok(match question {
            Question::Count => counts(cells.iter().map(|cell| cell.count)),
            Question::Mean => floats(cells.iter().map(|cell| Some(cell.total()? / cell.count as f64))),
            Question::Floor => floats(cells.iter().map(|cell| Some(cell.floor.value()))),
            _ => floats(cells.iter().map(FloatTotal::total)),
        })
    }
}
