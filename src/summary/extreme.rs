//! `min` and `max`.

use std::ops::RangeInclusive;

use anyhow::Result;
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use super::{Kind, Merge, Question, Side, Summary, values};

pub fn kind(input: &DataType, greatest: bool) -> Kind {
    let input = input.clone();
    if input.is_string() {
        Kind::of(TextExtreme { input, greatest })
    } else {
        Kind::of(NumberExtreme { input, greatest })
    }
}

fn definition(greatest: bool) -> String {
    if greatest { "Max" } else { "Min" }.to_owned()
}

struct NumberExtreme {
    input: DataType,
    greatest: bool,
}

/// The greatest ordinal seen. A minimum is kept as the greatest complement.
#[derive(Serialize, Deserialize)]
struct Greatest(i128);

/// No value has this ordinal, nor its complement: decimals stop at 38 digits.
const EMPTY: i128 = i128::MIN;

impl Default for Greatest {
    fn default() -> Self {
        Greatest(EMPTY)
    }
}

impl NumberExtreme {
    #[inline]
    fn orient(&self, ordinal: i128) -> i128 {
        if self.greatest { ordinal } else { !ordinal }
    }
}

impl Summary for NumberExtreme {
    type Input<'a> = i128;
    type Cell = Greatest;
    const MERGE: Merge = Merge::Exact;

    fn definition(&self) -> String {
        definition(self.greatest)
    }

    fn stored_bytes(&self) -> RangeInclusive<u64> {
        4..=16
    }

    fn inputs(&self, arguments: &[ArrayRef]) -> Result<Vec<i128>> {
        values::ordinals(&arguments[0])
    }

    #[inline]
    fn update(&self, cell: &mut Greatest, ordinal: i128) {
        cell.0 = cell.0.max(self.orient(ordinal));
    }

    fn merge(&self, cell: &mut Greatest, other: Greatest) {
        cell.0 = cell.0.max(other.0);
    }

    fn answer(&self, cells: &[Greatest], _: Question, _: Side) -> Result<ArrayRef> {
        values::from_ordinals(&self.input, cells.iter().map(|cell| (cell.0 != EMPTY).then(|| self.orient(cell.0))))
    }
}

struct TextExtreme {
    input: DataType,
    greatest: bool,
}

impl Summary for TextExtreme {
    type Input<'a> = &'a [u8];
    type Cell = Option<serde_bytes::ByteBuf>;
    const MERGE: Merge = Merge::Exact;

    fn definition(&self) -> String {
        definition(self.greatest)
    }

    fn stored_bytes(&self) -> RangeInclusive<u64> {
        4..=16
    }

    fn inputs<'a>(&self, arguments: &'a [ArrayRef]) -> Result<Vec<&'a [u8]>> {
        values::bytes(&arguments[0])
    }

    fn update(&self, cell: &mut Self::Cell, text: &[u8]) {
        if cell.as_ref().is_none_or(|held| if self.greatest { text > &held[..] } else { text < &held[..] }) {
            *cell = Some(text.to_vec().into());
        }
    }

    fn merge(&self, cell: &mut Self::Cell, other: Self::Cell) {
        if let Some(text) = other {
            self.update(cell, &text);
        }
    }

    fn answer(&self, cells: &[Self::Cell], _: Question, _: Side) -> Result<ArrayRef> {
        values::from_bytes(&self.input, cells.iter().map(|cell| cell.as_ref().map(|text| &text[..])))
    }

    fn heap_bytes(&self, cell: &Self::Cell) -> usize {
        cell.as_ref().map_or(0, |text| text.len())
    }
}
