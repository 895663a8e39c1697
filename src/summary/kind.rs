//! The summaries that there are, and the types that each takes.

use std::ops::RangeInclusive;

use datafusion::arrow::datatypes::DataType;

use super::count::Count;
use super::distinct::Distinct;
use super::extreme::{NumberExtreme, TextExtreme};
use super::moments::Moments;
use super::quantile::Quantiles;
use super::sample::Sampler;
use super::sum::{ExactSum, FloatSum};
use super::top_k::TopK;
use super::{Column, Question, column, sum, values};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Count,
    Sum,
    Min,
    Max,
    Moments,
    Distinct,
    Quantiles,
    TopK { counters: usize },
    Sample(Sampler),
}

impl Kind {
    /// A top-k summary that can list `k` values.
    pub fn top(k: usize) -> Kind {
        Kind::TopK { counters: (4 * k).max(256) }
    }

    pub fn takes(self, input: &DataType) -> bool {
        match self {
            Kind::Count => true,
            Kind::Sample(_) => *input == DataType::Binary,
            Kind::Sum | Kind::Moments | Kind::Quantiles => input.is_numeric() && values::is_plain(input),
            Kind::Min | Kind::Max | Kind::Distinct | Kind::TopK { .. } => values::is_plain(input),
        }
    }

    /// Whether this kind's cells can answer what was asked of a `wanted`.
    pub fn serves(self, wanted: Kind, question: Question) -> bool {
        match (self, question) {
            (Kind::Sum | Kind::Moments | Kind::Quantiles, Question::Count) => true,
            (Kind::TopK { counters }, Question::Top(k)) => k <= counters,
            _ => self == wanted,
        }
    }

    /// Whether its cells can take kilobytes.
    pub fn is_large(self) -> bool {
        *self.stored_bytes().end() > 1000
    }

    /// Whether two saved cells can have come from the same values.
    pub fn agrees(self, stored: &[u8], rebuilt: &[u8]) -> bool {
        let without_floor = stored.strip_suffix(&sum::UNKNOWN_FLOOR).filter(|_| self == Kind::Sum);
        stored == rebuilt || without_floor.is_some_and(|total| rebuilt.starts_with(total))
    }

    /// An empty column for values of `input`, which this kind must take.
    pub fn column(self, input: &DataType) -> Box<dyn Column> {
        let (input, greatest) = (input.clone(), self == Kind::Max);
        match self {
            Kind::Count => column::of(Count),
            Kind::Sum if input.is_floating() => column::of(FloatSum),
            Kind::Sum => column::of(ExactSum { input }),
            Kind::Min | Kind::Max if input.is_string() => column::of(TextExtreme { input, greatest }),
            Kind::Min | Kind::Max => column::of(NumberExtreme { input, greatest }),
            Kind::Moments => column::of(Moments),
            Kind::Distinct => column::of(Distinct),
            Kind::Quantiles => column::of(Quantiles),
            Kind::TopK { counters } => column::of(TopK { input, counters }),
            Kind::Sample(sampler) => column::of(sampler),
        }
    }

    /// Roughly what a stored cell takes, from one event to very many, for projecting a state's size.
    pub fn stored_bytes(self) -> RangeInclusive<u64> {
        match self {
            Kind::Count => 2..=6,
            Kind::Sum | Kind::Min | Kind::Max => 4..=16,
            Kind::Moments => 18..=22,
            Kind::Distinct => 15..=4_140,
            Kind::Quantiles => 11..=3_000,
            Kind::TopK { counters } => 16..=counters as u64 * 32,
            Kind::Sample(sampler) => 80..=sampler.size as u64 * 70,
        }
    }
}
