//! `min_by` and `max_by`; by the event time, they are `first` and `last`.
//!
//! Ties go to the least value, or the greatest, so that the order of events makes no difference.

use std::ops::RangeInclusive;

use anyhow::Result;
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Call, Function, Merge, Request, Summary, Takes, values};

pub const FUNCTIONS: &[Function] = &[
    Function::new(&["min_by", "arg_min", "argmin"], &["value", "by"], |call| plan(call, "by", false)),
    Function::new(&["max_by", "arg_max", "argmax"], &["value", "by"], |call| plan(call, "by", true)),
    Function::new(&["first", "earliest"], &["value", "time"], |call| plan(call, "time", false)),
    Function::new(&["last", "latest"], &["value", "time"], |call| plan(call, "time", true)),
];

fn plan(call: &mut Call, by: &str, greatest: bool) -> Result<Request> {
    let output = call.input("value", Takes::PLAIN)?;
    call.input(by, Takes::PLAIN)?;
    Ok(Request::new(ExtremeBy { greatest }, move |_, cells, _| read(&output, cells)))
}

fn read(output: &DataType, cells: &[Option<Held>]) -> Result<ArrayRef> {
    let held = cells.iter().map(|cell| Some(&cell.as_ref()?.value));
    if output.is_string() {
        values::from_bytes(output, held.map(|value| Some(&value?.1[..])))
    } else {
        values::from_ordinals(output, held.map(|value| Some(value?.0)))
    }
}

struct ExtremeBy {
    greatest: bool,
}

/// A plain value, in its order: an ordinal, or else a text.
type Sortable<T> = (i128, T);

#[derive(Serialize, Deserialize)]
struct Held {
    by: Sortable<ByteBuf>,
    value: Sortable<ByteBuf>,
}

impl Held {
    #[inline]
    fn input(&self) -> [Sortable<&[u8]>; 2] {
        [&self.by, &self.value].map(|(ordinal, text)| (*ordinal, &text[..]))
    }
}

fn sortables(values: &ArrayRef) -> Result<Vec<Sortable<&[u8]>>> {
    Ok(if values.data_type().is_string() {
        values::bytes(values)?.into_iter().map(|text| (0, text)).collect()
    } else {
        values::ordinals(values)?.into_iter().map(|ordinal| (ordinal, &[][..])).collect()
    })
}

impl Summary for ExtremeBy {
    type Input<'a> = [Sortable<&'a [u8]>; 2];
    type Cell = Option<Held>;
    const MERGE: Merge = Merge::Exact;

    fn definition(&self) -> String {
        if self.greatest { "MaxBy" } else { "MinBy" }.to_owned()
    }

    fn stored_bytes(&self) -> RangeInclusive<u64> {
        16..=40
    }

    fn inputs<'a>(&self, arguments: &'a [ArrayRef]) -> Result<Vec<Self::Input<'a>>> {
        Ok(sortables(&arguments[1])?.into_iter().zip(sortables(&arguments[0])?).map(Into::into).collect())
    }

    #[inline]
    fn update(&self, cell: &mut Option<Held>, input: Self::Input<'_>) {
        let is_new = cell.is_none();
        let held = cell.get_or_insert_with(|| Held { by: Default::default(), value: Default::default() });
        if is_new || if self.greatest { input > held.input() } else { input < held.input() } {
            for (held, (ordinal, text)) in [&mut held.by, &mut held.value].into_iter().zip(input) {
                held.0 = ordinal;
                text.clone_into(&mut held.1);
            }
        }
    }

    fn merge(&self, cell: &mut Option<Held>, other: Option<Held>) {
        other.iter().for_each(|other| self.update(cell, other.input()));
    }

    #[inline]
    fn heap_bytes(&self, cell: &Option<Held>) -> usize {
        cell.as_ref().map_or(0, |held| held.by.1.capacity() + held.value.1.capacity())
    }
}
