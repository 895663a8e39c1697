//! What each sketch states, against the truth, after its values have been folded in pieces and merged.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, TimestampMicrosecondArray};
use fastrand::Rng;
use rekap::summary::{Question, Request, Side};
use rekap::time::MINUTE;
use serde_json::Value;

use crate::support::cell::{Cell, Folding};
use crate::support::for_seeds;

const TRIALS: usize = 1000;

fn integers(values: &[i64]) -> ArrayRef {
    Arc::new(Int64Array::from(values.to_vec()))
}

fn floats(values: &[f64]) -> ArrayRef {
    Arc::new(Float64Array::from(values.to_vec()))
}

/// The `columns` are `x` and `y`.
fn merged(call: &str, columns: Vec<ArrayRef>, random: &mut Rng) -> Cell {
    let rows = RecordBatch::try_from_iter(["x", "y"].into_iter().zip(columns)).unwrap();
    Folding::of(call, &rows).unwrap().in_pieces(random)
}

/// Uniform or skewed, from `first` on.
fn keys(random: &mut Rng, first: i64) -> Vec<i64> {
    let is_skewed = random.bool();
    (0..random.usize(1..4000))
        .map(|_| first + if is_skewed { 5000f64.powf(random.f64()) as i64 } else { random.i64(1..5000) })
        .collect()
}

fn totals(keys: &[i64], weights: &[i64]) -> HashMap<i64, i64> {
    let mut totals = HashMap::new();
    keys.iter().zip(weights).for_each(|(key, weight)| *totals.entry(*key).or_default() += weight);
    totals
}

fn rows(answer: &Value) -> &Vec<Value> {
    answer.as_array().unwrap()
}

fn number(row: &Value, field: &str) -> f64 {
    row[field].as_f64().unwrap()
}

/// `trial` says whether the bounds at 95% held.
#[track_caller]
fn assert_holds_as_often_as_stated(what: &str, mut trial: impl FnMut(&mut Rng) -> bool) {
    let mut random = Rng::with_seed(1);
    let misses = (0..TRIALS).filter(|_| !trial(&mut random)).count();
    assert!(misses <= 70, "{what}: {misses} of {TRIALS} bounds missed");
}

fn holds([lower, estimate, upper]: [f64; 3], truth: f64) -> bool {
    assert!(lower <= estimate && estimate <= upper);
    (lower..=upper).contains(&truth)
}

#[test]
fn distinct_counts_lie_within_their_bounds() {
    let calls = [("approx_distinct(x)", 0.017), ("approx_distinct(x, 8)", 0.07), ("theta_sketch(x, 8)", 0.07)];
    for (call, standard_error) in calls {
        let mut squared_error = 0.0;
        assert_holds_as_often_as_stated(call, |random| {
            let (first, count) = (random.i64(0..1 << 50), 30_000f64.powf(random.f64().sqrt()).floor());
            let folding = RecordBatch::try_from_iter([("x", integers(&Vec::from_iter(first..first + count as i64)))]);
            let mut folding = Folding::of(call, &folding.unwrap()).unwrap();
            folding.request = Request::asking(folding.request.kind, Question::Distinct);
            let bounds = folding.in_pieces(random).bounds();
            squared_error += (bounds[1] / count - 1.0).powi(2);
            holds(bounds, count)
        });
        assert!((squared_error / TRIALS as f64).sqrt() <= standard_error, "{call}");
    }
}

#[test]
fn frequencies_and_second_moments_lie_within_their_bounds() {
    for (call, least_weight) in [
        ("approx_frequency(x, ?, y, 64)", 0),
        ("approx_signed_frequency(x, ?, y, 128)", -9),
        ("approx_second_moment(x, y, 128)", -9),
    ] {
        assert_holds_as_often_as_stated(call, |random| {
            let first = random.i64(0..1 << 50);
            let (keys, sought) = (keys(random, first), first + random.i64(0..10));
            let weights = Vec::from_iter(keys.iter().map(|_| random.i64(least_weight..20)));
            let totals = totals(&keys, &weights);
            let truth = match call.contains('?') {
                true => totals.get(&sought).copied().unwrap_or(0),
                false => totals.values().map(|total| total * total).sum(),
            };
            let call = call.replace('?', &sought.to_string());
            holds(merged(&call, vec![integers(&keys), integers(&weights)], random).bounds(), truth as f64)
        });
    }
}

#[test]
fn a_bloom_filter_misses_nothing_and_errs_as_often_as_it_says() {
    for_seeds(4, |random| {
        let values = Vec::from_iter((0..random.usize(1000..4000)).map(|_| random.i64(0..1 << 50) * 2));
        let rows = RecordBatch::try_from_iter([("x", integers(&values))]).unwrap();
        let cell = merged("bloom_false_positive_rate(x, 1000)", vec![integers(&values)], random);
        let contains = |value: i64| {
            cell.read(&Folding::of(&format!("approx_contains(x, {value})"), &rows).unwrap().request, Side::Estimate)
                == true
        };
        assert!(values.iter().step_by(20).all(|value| contains(*value)));
        let expected = cell.answer().as_f64().unwrap() * 1000.0;
        let wrong = (0..1000).filter(|odd| contains(2 * odd + 1)).count() as f64;
        assert!((wrong - expected).abs() < 4.0 * expected.sqrt(), "{wrong} were wrong, and {expected} expected");
    });
}

#[test]
fn quantiles_ranks_and_histograms_are_right_for_certain() {
    for_seeds(100, |random| {
        let digits = random.i32(0..12);
        let value = |_| ((random.f64() - 0.2) * 10f64.powi(random.i32(0..=digits)) * 8.0).round() / 1000.0;
        let mut values = Vec::from_iter((0..2 << digits).map(value));
        let batch = RecordBatch::try_from_iter([("x", floats(&values))]).unwrap();
        let cell = merged("approx_median(x)", vec![floats(&values)], random);
        let ask = |call: String, side| cell.read(&Folding::of(&call, &batch).unwrap().request, side);
        let bounds = |call: String| {
            [Side::Lower(0.95), Side::Estimate, Side::Upper(0.95)].map(|side| ask(call.clone(), side).as_f64().unwrap())
        };
        values.sort_by(f64::total_cmp);
        for percent in [0, 1, 7, 50, 99, 100, random.usize(0..100)] {
            let truth = values[(percent * values.len()).div_ceil(100).max(1) - 1];
            let quantile = bounds(format!("approx_quantile(x, {percent}e-2)"));
            assert!(
                holds(quantile, truth) && (quantile[1] - truth).abs() <= 0.01 * truth.abs(),
                "{percent}%: {quantile:?}"
            );
            let rank = values.partition_point(|value| *value <= truth);
            assert!(holds(bounds(format!("approx_rank(x, {truth:e})")), rank as f64));
        }
        for shape in ["equi_depth", "v_optimal", "end_biased", "compressed"] {
            let bins = random.usize(1..20);
            let answer = ask(format!("approx_{shape}_histogram(x, {bins})"), Side::Estimate);
            let has = |bucket: &Value, value: f64| (number(bucket, "low")..=number(bucket, "high")).contains(&value);
            let is_apart = |value| rows(&answer).iter().any(|bucket| bucket["apart"] == true && has(bucket, value));
            assert!(rows(&answer).len() <= bins);
            assert_eq!(rows(&answer).iter().map(|bucket| number(bucket, "count")).sum::<f64>(), values.len() as f64);
            for bucket in rows(&answer) {
                let within = values
                    .iter()
                    .filter(|value| has(bucket, **value) && (bucket["apart"] == true) == is_apart(**value));
                assert_eq!(within.count() as f64, number(bucket, "count"), "{shape}: {bucket}");
            }
        }
    });
}

#[test]
fn top_values_lie_within_their_bounds_and_no_heavy_one_is_missed() {
    for_seeds(100, |random| {
        let (keys, is_weighted) = (keys(random, 0), random.bool());
        let weights = Vec::from_iter(keys.iter().map(|_| if is_weighted { random.i64(0..30).pow(3) } else { 1 }));
        let (truth, all) = (totals(&keys, &weights), weights.iter().sum::<i64>() as f64);
        let call = format!("approx_top_k(x, 256, {}, 256)", if is_weighted { "y" } else { "NULL" });
        let answer = merged(&call, vec![integers(&keys), integers(&weights)], random).answer();
        assert_eq!(rows(&answer).len(), truth.len().min(256));
        for row in rows(&answer) {
            let bounds = ["lower", "count", "upper"].map(|field| number(row, field));
            assert!(
                holds(bounds, truth[&row["value"].as_i64().unwrap()] as f64) && bounds[2] - bounds[0] <= all / 256.0
            );
        }
        for (value, _) in truth.iter().filter(|(_, total)| **total as f64 > all / 100.0 + 2.0) {
            assert!(rows(&answer).iter().any(|row| row["value"] == *value), "{value} is missing");
        }
    });
}

#[test]
fn itemsets_lie_within_their_bounds() {
    assert_holds_as_often_as_stated("itemsets", |random| {
        // The pair grows commoner, so that a sample which favours either end is found out.
        let count = random.usize(100..3000);
        let seconds = Vec::from_iter((0..count).map(|at| if random.usize(..count) < at { 2 } else { 3 }));
        let call = "approx_frequent_itemsets([x, y], 0, baskets => 200)";
        let answer = merged(call, vec![integers(&vec![1; count]), integers(&seconds)], random).answer();
        let pair = rows(&answer).iter().find(|row| row["items"] == serde_json::json!([1, 2])).unwrap();
        holds(
            ["lower", "count", "upper"].map(|field| number(pair, field)),
            seconds.iter().filter(|own| **own == 2).count() as f64,
        )
    });
}

#[test]
fn a_sample_of_large_baskets_stays_small_and_fair() {
    let call = "approx_frequent_itemsets([x::TEXT, repeat('é', y)], 0.1, 1, 1000)";
    let misses = (0..100).map(Rng::with_seed).filter(|random| {
        let (random, count) = (&mut random.clone(), 2000);
        let lengths = Vec::from_iter((0..count).map(|_| random.i64(0..1000)));
        let cell =
            merged(call, vec![integers(&Vec::from_iter((0..count).map(|at| at / 1000))), integers(&lengths)], random);
        assert!(cell.bytes().len() < 260_000);
        !holds(["lower", "count", "upper"].map(|field| number(&cell.answer()[0], field)), 1000.0)
    });
    assert!(misses.count() <= 12);
}

#[test]
fn a_series_is_within_its_stated_error_however_late_its_events() {
    assert_holds_as_often_as_stated("series", |random| {
        let (steps, lateness, noise) = (random.i64(1..=240), random.i64(0..16).pow(2), 10f64.powi(random.i32(-2..3)));
        let minutes =
            Vec::from_iter((0..1000).map(|at| (at * steps / 1000 - random.i64(0..=lateness)).rem_euclid(steps)));
        let values = Vec::from_iter(minutes.iter().map(|at| (*at as f64 / 20.0).sin() + noise * random.f64().powi(9)));
        let mut truth = BTreeMap::<_, f64>::new();
        minutes.iter().zip(&values).for_each(|(minute, value)| *truth.entry(*minute).or_default() += value);
        let times =
            TimestampMicrosecondArray::from_iter_values(minutes.iter().map(|at| at * MINUTE)).with_timezone("UTC");
        let method = random.choice(["haar", "fourier", "cosine", "linear"]).unwrap();
        let call = format!("approx_series(x, y, '{method}', {}, span => '4 hours')", random.usize(2..30));
        let answer = merged(&call, vec![floats(&values), Arc::new(times)], random).answer();
        let (first, last) = (*truth.first_key_value().unwrap().0, *truth.last_key_value().unwrap().0);
        assert_eq!(rows(&answer).len() as i64, last - first + 1);
        let squares = (first..)
            .zip(rows(&answer))
            .map(|(at, row)| (number(row, "value") - truth.get(&at).unwrap_or(&0.0)).powi(2));
        (squares.sum::<f64>() / rows(&answer).len() as f64).sqrt() <= number(&answer[0], "error") * (1.0 + 1e-9) + 1e-9
    });
}

#[test]
fn clusters_bound_the_cost_of_their_centres_and_find_a_drift() {
    for call in ["approx_kmeans([x, y], 4)", "approx_coreset_kmeans([x, y], 4)"] {
        for_seeds(20, |random| {
            let count = random.usize(400..5000);
            let xs = Vec::from_iter((0..count).map(|at| at as f64 / count as f64 * 100.0));
            let ys = Vec::from_iter((0..count).map(|_| random.f64()));
            let answer = merged(call, vec![floats(&xs), floats(&ys)], random).answer();
            let cost = |(x, y): (&f64, &f64)| {
                let gap = |row: &Value| {
                    (row["centre"][0].as_f64().unwrap() - x).hypot(row["centre"][1].as_f64().unwrap() - y)
                };
                rows(&answer).iter().map(gap).fold(f64::MAX, f64::min).powi(2)
            };
            let stated: f64 =
                rows(&answer).iter().map(|row| number(row, "count") * number(row, "radius").powi(2)).sum();
            assert!(xs.iter().zip(&ys).map(cost).sum::<f64>() <= stated * (1.0 + 1e-9));
            // Four equal parts of the line are best.
            assert!(stated / count as f64 <= 1.15 * 25.0 * 25.0 / 12.0, "{call}: {answer}");
        });
    }
}
