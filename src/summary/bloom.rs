//! `approx_contains`: a Bloom filter, from Apache DataSketches.

use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{ArrayRef, BooleanArray};
use datafusion::arrow::datatypes::DataType;
use datasketches::bloom::{BloomFilter, BloomFilterBuilder};
use datasketches::hash::value::raw_bytes;

use super::image::Image;
use super::tally::{Sketcher, Tallied, Tally, look_up};
use super::{Call, Function, Merge, Request, Side, Takes, answers};

/// The best number for a filter that is wrong once in a hundred times, which takes 9.6 bits for each value.
const HASHES: u16 = 7;

pub const FUNCTIONS: &[Function] = &[
    Function::new(&["bloom_filter"], &["value", "capacity"], |call| {
        Ok(Request::new(filter(call)?.0, |bloom, cells, _| {
            answers::images(cells.iter().map(|cell| Ok(bloom.sketch(cell).0.serialize())))
        }))
    }),
    Function::bounded(&["approx_contains", "might_contain"], &["value", "sought", "capacity"], |call| {
        let (bloom, input) = filter(call)?;
        let sought = call.sought("sought", &input)?;
        let request = Request::new(bloom, move |_, cells, side| {
            Ok(Arc::new(cells.iter().map(|cell| Some(contains(cell, &sought, side))).collect::<BooleanArray>()))
        });
        Ok(request.rising())
    }),
    Function::new(&["bloom_false_positive_rate"], &["value", "capacity"], |call| {
        Ok(Request::new(filter(call)?.0, |_, cells, _| {
            Ok(answers::floats(cells.iter().map(|cell| Some(false_positive_rate(cell)))))
        }))
    }),
];

fn filter(call: &mut Call) -> Result<(Tallied<Bloom>, DataType)> {
    let input = call.input("value", Takes::HASHED)?;
    Ok((Tallied(Bloom { capacity: call.precision("capacity", 10_000, 300..=10_000_000)? }), input))
}

fn false_positive_rate(cell: &Tally<Bloom>) -> f64 {
    match cell {
        Tally::Listed(_) => 0.0,
        Tally::Sketched(filter) => filter.0.estimated_fpp(),
    }
}

/// A "no" is certain. The lower bound is a "yes" only if so full a filter is seldom enough wrong.
fn contains(cell: &Tally<Bloom>, value: &[u8], side: Side) -> bool {
    let is_there = match cell {
        Tally::Listed(listed) => look_up(listed, value).is_some(),
        Tally::Sketched(filter) => filter.0.contains(raw_bytes::from_slice(value)),
    };
    is_there && side.pick(false_positive_rate(cell) <= side.risk(), true, true)
}

struct Bloom {
    /// How many distinct values it holds before it is wrong once in a hundred times.
    capacity: usize,
}

impl Sketcher for Bloom {
    type Weight = ();
    type Sketch = Image<BloomFilter>;
    const NAME: &str = "Bloom";
    const MERGE: Merge = Merge::Exact;

    fn precision(&self) -> usize {
        self.capacity
    }

    fn sketch_bytes(&self) -> usize {
        (self.capacity * 12).div_ceil(80) * 8
    }

    fn weights(&self, arguments: &[ArrayRef]) -> Result<Vec<()>> {
        Ok(vec![(); arguments[0].len()])
    }

    fn sum((): (), (): ()) {}

    fn empty(&self) -> Self::Sketch {
        Image(BloomFilterBuilder::with_size(self.sketch_bytes() as u64 * 8, HASHES).build().expect("a valid size"))
    }

    #[inline]
    fn add(&self, filter: &mut Self::Sketch, value: &[u8], (): ()) {
        filter.0.insert(raw_bytes::from_slice(value));
    }

    fn merge(&self, filter: &mut Self::Sketch, other: &Self::Sketch) {
        filter.0.union(&other.0).expect("every filter has the same parameters");
    }
}
