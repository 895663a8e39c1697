//! The laws that every summary obeys, and the bounds of those that approximate.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array, StringArray};
use datafusion::arrow::datatypes::{DataType, Float64Type, Int64Type};
use fastrand::Rng;
use rekap::summary::sample::{Drawn, Sampler, rows_to_sample};
use rekap::summary::{Column, Kind, Question, Side};

use crate::support::for_seeds;

/// Each kind, a question to ask it, and whether merging is the same as folding.
fn kinds() -> [(Kind, Question, bool); 8] {
    [
        (Kind::Count, Question::Count, true),
        (Kind::Sum, Question::Value, true),
        (Kind::Min, Question::Value, true),
        (Kind::Max, Question::Value, true),
        (Kind::Moments, Question::Variance { of_sample: true, root: false }, true),
        (Kind::Distinct, Question::Distinct(Side::Estimate), true),
        (Kind::Quantiles, Question::Quantile(0.9, Side::Estimate), true),
        (Kind::top(10), Question::Top(10), false),
    ]
}

/// Skewed values, with NULLs, of each type that is stored in a way of its own.
fn columns(random: &mut Rng) -> [ArrayRef; 4] {
    let (count, spread) = ((1 << random.usize(0..14)) - 1, 10f64.powi(random.i32(1..7)));
    let numbers: Vec<_> =
        (0..count).map(|_| (random.u8(0..10) > 0).then(|| spread.powf(random.f64()) as i64 - 5)).collect();
    let text = |number: i64| format!("{number}{}", "é".repeat(number.unsigned_abs() as usize % 12));
    [
        Arc::new(Int64Array::from(numbers.clone())),
        Arc::new(numbers.iter().map(|number| Some((*number)? as f64 / 7.0)).collect::<Float64Array>()),
        Arc::new(
            numbers
                .iter()
                .map(|number| number.map(i128::from))
                .collect::<Decimal128Array>()
                .with_precision_and_scale(20, 2)
                .unwrap(),
        ),
        Arc::new(numbers.iter().map(|number| number.map(text)).collect::<StringArray>()),
    ]
}

struct Cell(Box<dyn Column>);

impl Cell {
    fn empty(kind: Kind, input: &DataType) -> Cell {
        let mut column = kind.column(input);
        column.grow(1);
        Cell(column)
    }

    fn of(kind: Kind, values: &dyn Array) -> Cell {
        Cell::empty(kind, values.data_type()).fold(values)
    }

    fn fold(mut self, values: &dyn Array) -> Cell {
        self.0.update(values, &[&vec![0; values.len()]]).unwrap();
        self
    }

    fn merge(mut self, other: &Cell) -> Cell {
        self.0.merge(0, &other.bytes()).unwrap();
        self
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.0.save(0, &mut bytes);
        bytes
    }

    fn answer(&self, question: Question) -> ArrayRef {
        self.0.answer(1, question).unwrap()
    }

    /// The values, cut at random, folded apart and merged.
    fn in_pieces(kind: Kind, values: &ArrayRef, random: &mut Rng) -> Cell {
        pieces(values, random)
            .iter()
            .fold(Cell::empty(kind, values.data_type()), |merged, piece| merged.merge(&Cell::of(kind, piece)))
    }
}

fn pieces(values: &ArrayRef, random: &mut Rng) -> Vec<ArrayRef> {
    let mut cuts: Vec<_> = (0..random.usize(1..9))
        .map(|_| random.usize(..=values.len()) >> random.usize(0..6))
        .chain([0, values.len()])
        .collect();
    cuts.sort_unstable();
    cuts.windows(2).map(|cut| values.slice(cut[0], cut[1] - cut[0])).collect()
}

fn for_every_summary(law: impl Fn(Kind, Question, bool, &ArrayRef, &mut Rng)) {
    for_seeds(60, |random| {
        for values in columns(random) {
            for (kind, question, merges_exactly) in
                kinds().into_iter().filter(|(kind, ..)| kind.takes(values.data_type()))
            {
                law(kind, question, merges_exactly, &values, random);
            }
        }
    });
}

#[test]
fn a_trip_through_bytes_at_any_point_changes_nothing() {
    for_every_summary(|kind, question, _, values, random| {
        let mut cell = Cell::empty(kind, values.data_type());
        for piece in pieces(values, random) {
            let saved = cell.fold(&piece).bytes();
            cell = Cell::empty(kind, values.data_type());
            cell.0.load(0, &saved).unwrap();
        }
        let at_once = Cell::of(kind, values);
        assert_eq!(&cell.answer(question), &at_once.answer(question), "{kind:?}");
        assert!(cell.bytes() == at_once.bytes(), "the bytes of {kind:?} differ, after {} values", values.len());
    });
}

#[test]
fn the_empty_cell_is_the_identity() {
    for_every_summary(|kind, question, _, values, _| {
        let (empty, full) = (|| Cell::empty(kind, values.data_type()), || Cell::of(kind, values));
        assert_eq!(&empty().merge(&full()).answer(question), &full().answer(question), "{kind:?}");
        assert_eq!(&full().merge(&empty()).answer(question), &full().answer(question), "{kind:?}");
    });
}

#[test]
fn merging_is_folding() {
    for_every_summary(|kind, question, merges_exactly, values, random| {
        let (merged, folded) =
            (Cell::in_pieces(kind, values, random).answer(question), Cell::of(kind, values).answer(question));
        match (merged.as_primitive_opt::<Float64Type>(), folded.as_primitive_opt::<Float64Type>()) {
            (Some(merged), Some(folded)) if folded.is_valid(0) => {
                assert!(
                    (merged.value(0) - folded.value(0)).abs() <= 1e-9 * folded.value(0).abs(),
                    "{kind:?}: {merged:?} and {folded:?}"
                );
            }
            _ => assert!(!merges_exactly || *merged == *folded, "{kind:?}: {merged:?} and {folded:?}"),
        }
    });
}

#[test]
fn damaged_bytes_are_an_error() {
    for_every_summary(|kind, _, _, values, _| {
        let bytes = Cell::of(kind, values).bytes();
        assert!(Cell::empty(kind, values.data_type()).0.load(0, &bytes[..bytes.len() - 1]).is_err(), "{kind:?}");
    });
}

#[test]
fn a_sample_is_the_same_however_its_rows_came_together() {
    for_seeds(60, |random| {
        let ([numbers, ..], is_weighted) = (columns(random), random.bool());
        let sampler = Sampler { size: random.usize(10..300), is_weighted, numbers: 1 };
        let (offsets, kind) = (Vec::from_iter(0..numbers.len() as i64), Kind::Sample(sampler));
        let rows = rows_to_sample(
            &vec![3; offsets.len()],
            &offsets,
            is_weighted.then_some(&numbers),
            std::slice::from_ref(&numbers),
        );
        let rows: ArrayRef = Arc::new(rows.unwrap());
        let drawn = |cell: Cell| {
            let mut drawn = Drawn::default();
            sampler.draw(&cell.bytes(), usize::MAX, &mut drawn).unwrap();
            (drawn.rows.iter().map(<[u8]>::to_vec).collect::<Vec<_>>(), drawn.weights)
        };
        let (at_once, mut reloaded) = (drawn(Cell::of(kind, &rows)), Cell::empty(kind, rows.data_type()));
        for piece in pieces(&rows, random) {
            let saved = reloaded.fold(&piece).bytes();
            reloaded = Cell::empty(kind, rows.data_type());
            reloaded.0.load(0, &saved).unwrap();
        }
        assert!(reloaded.bytes() == Cell::of(kind, &rows).bytes());
        assert!(drawn(Cell::in_pieces(kind, &rows, random)) == at_once);
        assert!(at_once.1.iter().filter(|weight| **weight > 0.0).count() <= sampler.size);
        assert!(is_weighted || (at_once.1.iter().sum::<f64>() - rows.len() as f64).abs() < 1e-6);
    });
}

#[test]
fn distinct_counts_lie_within_their_bounds_as_often_as_stated() {
    let (mut random, mut misses, mut squared_error) = (Rng::with_seed(1), 0, 0.0);
    for _ in 0..1000 {
        let (first, count) = (random.i64(0..1 << 50), 30_000f64.powf(random.f64().sqrt()) as i64);
        let cell = Cell::in_pieces(
            Kind::Distinct,
            &(Arc::new(Int64Array::from_iter_values(first..first + count)) as _),
            &mut random,
        );
        let [lower, estimate, upper] = [Side::Lower(0.95), Side::Estimate, Side::Upper(0.95)]
            .map(|side| cell.answer(Question::Distinct(side)).as_primitive::<Int64Type>().value(0));
        misses += i32::from(!(lower..=upper).contains(&count));
        squared_error += ((estimate - count) as f64 / count as f64).powi(2);
    }
    assert!(misses <= 70, "{misses} of 1000 bounds missed");
    assert!((squared_error / 1000.0).sqrt() <= 0.017);
}

#[test]
fn quantiles_are_within_one_percent_of_percentile_disc() {
    for_seeds(200, |random| {
        let mut values: Vec<_> =
            (0..1 << random.usize(0..13)).map(|_| (random.f64() - 0.2) * 10f64.powi(random.i32(-3..9))).collect();
        let cell = Cell::in_pieces(Kind::Quantiles, &(Arc::new(Float64Array::from(values.clone())) as _), random);
        values.sort_by(f64::total_cmp);
        for percent in 0..=100 {
            let truth = values[(percent * values.len()).div_ceil(100).max(1) - 1];
            let [lower, estimate, upper] = [Side::Lower(0.95), Side::Estimate, Side::Upper(0.95)].map(|side| {
                cell.answer(Question::Quantile(percent as f64 / 100.0, side)).as_primitive::<Float64Type>().value(0)
            });
            assert!(
                (lower..=upper).contains(&truth) && (estimate - truth).abs() <= 0.01 * truth.abs(),
                "{percent}%: {estimate} for {truth}"
            );
        }
    });
}

#[test]
fn top_values_lie_within_their_bounds_and_no_frequent_one_is_missed() {
    for_seeds(100, |random| {
        let [.., values] = columns(random);
        let mut truth = HashMap::new();
        values.as_string::<i32>().iter().flatten().for_each(|value| *truth.entry(value).or_insert(0) += 1);
        let answer = Cell::in_pieces(Kind::top(10), &values, random).answer(Question::Top(256));
        let top = answer.as_list::<i32>().value(0);
        let (listed, number) = (top.as_struct().column(0).as_string::<i32>(), |column, row| {
            top.as_struct().column(column).as_primitive::<Int64Type>().value(row)
        });
        assert_eq!(top.len(), truth.len().min(256));
        for (row, value) in listed.iter().flatten().enumerate() {
            assert!((number(2, row)..=number(3, row)).contains(&truth[value]));
            assert!(number(3, row) - number(2, row) <= values.len() as i64 / 256);
        }
        let frequent = truth.iter().filter(|(_, count)| **count > values.len() as i64 / 100 + 2);
        frequent.for_each(|(value, _)| {
            assert!(listed.iter().flatten().any(|listed| listed == *value), "{value} is missing")
        });
    });
}
