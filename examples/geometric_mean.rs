//! Rekap with one more summary. It has every command:
//!
//! ```sh
//! cargo run --release --example geometric_mean -- query "SELECT geometric_mean(amount) FROM sales"
//! ```

use std::ops::RangeInclusive;

use anyhow::Result;
use rekap::arrow::array::ArrayRef;
use rekap::summary::{Function, Merge, Request, Summary, Takes, answers, values};

/// Raise it whenever cells would come out otherwise. Rekap then asks for a replay.
pub const VERSION: u32 = 1;

pub const FUNCTIONS: &[Function] = &[Function::new(&["geometric_mean"], &["value"], |call| {
    call.input("value", Takes::NUMBERS)?;
    Ok(Request::new(GeometricMean, |_, cells, _| {
        Ok(answers::floats(cells.iter().map(|&(count, logs)| (count > 0).then(|| (logs / count as f64).exp()))))
    }))
})];

struct GeometricMean;

impl Summary for GeometricMean {
    /// A value's logarithm.
    type Input<'a> = f64;
    /// How many values, and the sum of their logarithms.
    type Cell = (u64, f64);
    const MERGE: Merge = Merge::UpToRounding;

    fn definition(&self) -> String {
        "GeometricMean".to_owned()
    }

    fn stored_bytes(&self) -> RangeInclusive<u64> {
        9..=13
    }

    fn inputs(&self, arguments: &[ArrayRef]) -> Result<Vec<f64>> {
        Ok(values::floats(&arguments[0])?.into_iter().map(f64::ln).collect())
    }

    fn objection(&self, log: f64) -> Option<&'static str> {
        (!log.is_finite()).then_some("a geometric mean takes only positive numbers")
    }

    fn update(&self, cell: &mut (u64, f64), log: f64) {
        self.merge(cell, (1, log));
    }

    fn merge(&self, cell: &mut (u64, f64), other: (u64, f64)) {
        *cell = (cell.0 + other.0, cell.1 + other.1);
    }
}

pub fn main() -> Result<()> {
    rekap::summary::register(VERSION, FUNCTIONS)?;
    rekap::cli::main()
}
