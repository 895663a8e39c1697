//! `approx_distinct`: HyperLogLog, from Apache DataSketches.

use anyhow::Result;
use datafusion::arrow::array::{Array, ArrayRef};
use datasketches::hash::value::raw_bytes;
use datasketches::hll::{Coupon, HllSketch, HllType, HllUnion};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::count::counts;
use super::{Question, Side, Summary, values};

const LOG_REGISTERS: u8 = 12;
const STANDARD_ERROR: f64 = 1.04 / (1 << (LOG_REGISTERS / 2)) as f64;
/// A sketch lists its first 384 hashes, so an estimate well below that is a count of them.
const LISTED_UP_TO: f64 = 300.0;

pub struct Distinct;

#[derive(Default)]
pub enum Registers {
    #[default]
    Empty,
    Folded(Box<HllSketch>),
    /// Kept as a union while more is merged in, since a round trip through a sketch costs a copy.
    Merged(Box<HllUnion>),
}

impl Registers {
    /// The composite estimate depends on the registers alone. The usual one also depends on the
    /// order of updates, and on whether the sketch was saved in between.
    fn estimate(&self) -> f64 {
        match self {
            Registers::Empty => 0.0,
            Registers::Folded(sketch) => sketch.composite_estimate(),
            Registers::Merged(union) => union.composite_estimate(),
        }
    }

    fn into_sketch(self) -> Box<HllSketch> {
        match self {
            Registers::Empty => Box::new(HllSketch::new(LOG_REGISTERS, HllType::Hll8).expect("a valid size")),
            Registers::Folded(sketch) => sketch,
            Registers::Merged(union) => Box::new(union.to_sketch(HllType::Hll8)),
        }
    }
}

impl Summary for Distinct {
    type Input<'a> = Coupon;
    type Cell = Registers;
    const IS_LARGE: bool = true;

    fn inputs(&self, values: &dyn Array) -> Result<Vec<Coupon>> {
        Ok(values::bytes(values)?.into_iter().map(|value| Coupon::from_value(raw_bytes::from_slice(value))).collect())
    }

    #[inline]
    fn update(&self, cell: &mut Registers, coupon: Coupon) {
        if let Registers::Folded(sketch) = cell {
            return sketch.update_with_coupon(coupon);
        }
        let mut sketch = std::mem::take(cell).into_sketch();
        sketch.update_with_coupon(coupon);
        *cell = Registers::Folded(sketch);
    }

    fn merge(&self, cell: &mut Registers, other: Registers) {
        *cell = match (std::mem::take(cell), other) {
            (only, Registers::Empty) | (Registers::Empty, only) => only,
            (Registers::Merged(mut union), other) => {
                union.update(&other.into_sketch());
                Registers::Merged(union)
            }
            (Registers::Folded(sketch), other) => {
                let mut union = Box::new(HllUnion::new(LOG_REGISTERS).expect("a valid size"));
                union.update(&sketch);
                union.update(&other.into_sketch());
                Registers::Merged(union)
            }
        };
    }

    fn answer(&self, cells: &[Registers], question: Question) -> Result<ArrayRef> {
        let Question::Distinct(side) = question else { return question.unanswerable() };
        let deviations = -side.deviations();
        Ok(counts(cells.iter().map(Registers::estimate).map(|estimate| {
            let bound = estimate / (1.0 + deviations * STANDARD_ERROR);
            match side {
                Side::Lower(_) if estimate > LISTED_UP_TO => bound.floor() as u64,
                Side::Upper(_) if estimate > LISTED_UP_TO => bound.ceil() as u64,
                _ => estimate.round() as u64,
            }
        })))
    }

    #[inline]
    fn heap_bytes(&self, cell: &Registers) -> usize {
        match cell {
            Registers::Empty => 0,
            Registers::Folded(sketch) => size_of::<HllSketch>() + sketch.estimated_size(),
            Registers::Merged(union) => size_of::<HllUnion>() + union.estimated_size(),
        }
    }
}

/// Removes from a DataSketches image what depends on when the sketch was last loaded, so that the
/// same values give the same bytes: the order of listed hashes, and the order-dependent estimate.
fn canonical(mut image: Vec<u8>) -> Vec<u8> {
    const FLAGS: usize = 5;
    const OUT_OF_ORDER: u8 = 16;
    const MODE: usize = 7;
    const REGISTERS: u8 = 2;
    if image[MODE] & 3 == REGISTERS {
        image[FLAGS] |= OUT_OF_ORDER;
        image[8..16].fill(0);
    } else {
        let header_bytes = 4 * usize::from(image[0]);
        image[header_bytes..].as_chunks_mut::<4>().0.sort_unstable_by_key(|hash| u32::from_le_bytes(*hash));
    }
    image
}

impl Serialize for Registers {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&match self {
            Registers::Empty => Vec::new(),
            Registers::Folded(sketch) => canonical(HllSketch::serialize(sketch)),
            Registers::Merged(union) => canonical(HllUnion::serialize(union, HllType::Hll8)),
        })
    }
}

impl<'de> Deserialize<'de> for Registers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(match <&[u8]>::deserialize(deserializer)? {
            [] => Registers::Empty,
            image => Registers::Folded(Box::new(HllSketch::deserialize(image).map_err(de::Error::custom)?)),
        })
    }
}
