//! `approx_frequency`: Count-Min, from Apache DataSketches.

use anyhow::{Context, Result};
use datafusion::arrow::array::ArrayRef;
use datasketches::countmin::CountMinSketch;
use datasketches::hash::value::raw_bytes;

use super::image::Image;
use super::tally::{Sketcher, Tallied, Tally, look_up};
use super::{Call, Function, Merge, Request, Side, Takes, answers, weight};

const ROWS: u8 = 5;

pub const FUNCTIONS: &[Function] = &[
    Function::new(&["count_min_sketch"], &["value", "weight", "width"], |call| {
        call.input("value", Takes::HASHED)?;
        call.optional_input("weight", weight::TAKES)?;
        Ok(Request::new(sized(call)?, |count_min, cells, _| {
            answers::images(cells.iter().map(|cell| {
                Ok(count_min
                    .sketch(cell)
                    .as_ref()
                    .as_ref()
                    .context("overflow: the weights are too large")?
                    .0
                    .serialize())
            }))
        }))
    }),
    Function::bounded(&["approx_frequency"], &["value", "sought", "weight", "width"], |call| {
        let (input, weights) = (call.input("value", Takes::HASHED)?, call.optional_input("weight", weight::TAKES)?);
        let sought = call.sought("sought", &input)?;
        let request = Request::new(sized(call)?, move |_, cells, side| {
            weight::totals(weights.as_ref(), cells.iter().map(|cell| frequency(cell, &sought, side)))
        });
        Ok(request.rising())
    }),
];

fn sized(call: &mut Call) -> Result<Tallied<CountMin>> {
    Ok(Tallied(CountMin { width: call.precision("width", 1024, 16..=1 << 18)? }))
}

/// The upper bound is certain.
fn frequency(cell: &Tally<CountMin>, value: &[u8], side: Side) -> u64 {
    let sketch = match cell {
        Tally::Listed(listed) => return look_up(listed, value).unwrap_or(0),
        Tally::Sketched(sketch) => sketch.as_ref(),
    };
    let Some(Image(sketch)) = sketch else { return u64::MAX };
    let least = sketch.estimate(raw_bytes::from_slice(value)) as u64;
    // By Markov's inequality for each row, the other values add more than this to all rows only so often.
    let excess =
        sketch.total_weight() as f64 / f64::from(sketch.num_buckets()) / side.risk().powf(1.0 / f64::from(ROWS));
    side.pick(least.saturating_sub(excess as u64), least, least)
}

struct CountMin {
    width: usize,
}

/// The library hashes eight bytes alike either way, but twice as fast as a word.
#[derive(Clone, Copy)]
enum Value<'a> {
    Word(u64),
    Bytes(&'a [u8]),
}

impl Sketcher for CountMin {
    type Key<'a> = Value<'a>;
    type Weight = u64;
    /// `None` once the weights have overflowed, at which the library would panic.
    type Sketch = Option<Image<CountMinSketch<i64>>>;
    const NAME: &str = "CountMin";
    const MERGE: Merge = Merge::Exact;

    fn precision(&self) -> usize {
        self.width
    }

    fn sketch_bytes(&self) -> usize {
        usize::from(ROWS) * self.width * size_of::<i64>()
    }

    #[inline]
    fn key(value: &[u8]) -> Value<'_> {
        value.try_into().map_or(Value::Bytes(value), |word| Value::Word(u64::from_ne_bytes(word)))
    }

    fn weights(&self, arguments: &[ArrayRef]) -> Result<Vec<u64>> {
        weight::of(arguments)
    }

    fn objection(weight: u64) -> Option<&'static str> {
        weight::objection(weight)
    }

    fn sum(a: u64, b: u64) -> u64 {
        a.saturating_add(b)
    }

    fn empty(&self) -> Self::Sketch {
        Some(Image(CountMinSketch::new(ROWS, self.width as u32).expect("a valid size")))
    }

    #[inline]
    fn add(&self, sketch: &mut Self::Sketch, value: Value, weight: u64) {
        match sketch {
            Some(Image(held)) if weight <= weight::MOST - held.total_weight() as u64 => match value {
                Value::Word(word) => held.update_with_weight(word, weight as i64),
                Value::Bytes(bytes) => held.update_with_weight(raw_bytes::from_slice(bytes), weight as i64),
            },
            _ => *sketch = None,
        }
    }

    fn merge(&self, sketch: &mut Self::Sketch, other: &Self::Sketch) {
        sketch.take_if(|held| other.as_ref().is_none_or(|other| held.0.merge(&other.0).is_err()));
    }
}
