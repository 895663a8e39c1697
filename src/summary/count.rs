//! `count`.

use std::ops::RangeInclusive;

use anyhow::Result;
use datafusion::arrow::array::ArrayRef;

use super::{Function, Kind, Merge, Question, Request, Side, Summary, Takes, answers};

pub const FUNCTIONS: &[Function] = &[Function::bounded(&["approx_count"], &["value"], |call| {
    call.input("value", Takes::ANYTHING).map(|_| Request::asking(Kind::count(), Question::Count))
})];

pub struct Count;

impl Summary for Count {
    type Input<'a> = ();
    type Cell = u64;
    const MERGE: Merge = Merge::Exact;

    fn definition(&self) -> String {
        "Count".to_owned()
    }

    fn stored_bytes(&self) -> RangeInclusive<u64> {
        2..=6
    }

    fn inputs(&self, arguments: &[ArrayRef]) -> Result<Vec<()>> {
        Ok(vec![(); arguments[0].len()])
    }

    #[inline]
    fn update(&self, cell: &mut u64, (): ()) {
        *cell += 1;
    }

    fn merge(&self, cell: &mut u64, other: u64) {
        *cell += other;
    }

    fn answer(&self, cells: &[u64], _: Question, _: Side) -> Result<ArrayRef> {
        Ok(answers::counts(cells.iter().copied()))
    }
}
