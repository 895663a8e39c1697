//! Summaries: small states that fold values, merge, and answer questions. No I/O happens here.

mod column;
mod count;
mod distinct;
pub mod estimate;
mod extreme;
mod keys;
mod kind;
mod moments;
mod quantile;
pub mod sample;
mod sum;
mod top_k;
pub mod values;

use anyhow::Result;
pub use column::{Column, NO_CELL};
use datafusion::arrow::array::{Array, ArrayRef};
pub use keys::{decode_keys, encode_keys};
pub use kind::Kind;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The contract of every summary. Parameters live once in `self`; there is one `Cell` for each
/// group and bucket, so it should be tiny when nearly empty.
///
/// Saving and loading a cell must not change anything that it does afterwards, and the default
/// cell is the identity of `merge`.
pub trait Summary: Send + Sync + 'static {
    /// One value, prepared once for every level that it updates.
    type Input<'a>: Copy;
    type Cell: Default + Send + Sync + Serialize + DeserializeOwned;

    /// Whether a cell can outgrow a few cache lines, so that it pays to bring its updates together.
    const IS_LARGE: bool = false;

    /// One input for each row. Those of NULL rows are never used.
    fn inputs<'a>(&self, values: &'a dyn Array) -> Result<Vec<Self::Input<'a>>>;

    fn update(&self, cell: &mut Self::Cell, input: Self::Input<'_>);

    fn merge(&self, cell: &mut Self::Cell, other: Self::Cell);

    fn answer(&self, cells: &[Self::Cell], question: Question) -> Result<ArrayRef>;

    fn heap_bytes(&self, _cell: &Self::Cell) -> usize {
        0
    }
}

/// What a SQL function reads from a cell.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Question {
    /// The summary's own value: a sum's total, or a minimum.
    Value,
    Count,
    /// A sum as a float.
    Total,
    /// Zero, or a number below it that no summed value is less than.
    Floor,
    Mean,
    Variance {
        of_sample: bool,
        root: bool,
    },
    Distinct(Side),
    Quantile(f64, Side),
    Top(usize),
}

/// An estimate, or one of its bounds at a confidence.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Side {
    Estimate,
    Lower(f64),
    Upper(f64),
}

impl Side {
    /// How many standard deviations above a normal mean it lies.
    pub fn deviations(self) -> f64 {
        // Abramowitz and Stegun, 26.2.23, which is right to within 0.00045.
        let either_side = |confidence: f64| {
            let t = (-2.0 * ((1.0 - confidence) / 2.0).ln()).sqrt();
            t - (2.515517 + t * (0.802853 + t * 0.010328)) / (1.0 + t * (1.432788 + t * (0.189269 + t * 0.001308)))
        };
        match self {
            Side::Estimate => 0.0,
            Side::Lower(confidence) => -either_side(confidence),
            Side::Upper(confidence) => either_side(confidence),
        }
    }

    pub fn pick<T>(self, lower: T, estimate: T, upper: T) -> T {
        match self {
            Side::Lower(_) => lower,
            Side::Estimate => estimate,
            Side::Upper(_) => upper,
        }
    }
}

impl Question {
    fn unanswerable<T>(self) -> Result<T> {
        anyhow::bail!("this is a bug: a summary was asked for {self:?}, which it does not keep")
    }
}
