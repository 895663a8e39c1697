//! How often the 95% bounds of an estimate hold the truth, over a thousand trials each.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, Float64Array, StringArray};
use fastrand::Rng;
use rekap::query::{Options, Served};
use rekap::summary::estimate::{Observation, Surroundings};
use rekap::summary::sample::{Drawn, Sampler, rows_to_sample};
use rekap::summary::{Kind, Question as Asked, Side, values};
use rekap::time::{DAY, HOUR};
use rekap::worker::Question;

use crate::support::memory_log::MemoryLog;
use crate::support::{ask, at, utc};

const TRIALS: usize = 1000;
const LEAST_HELD: usize = 930;

type Law = fn(&mut Rng) -> f64;

fn normal(random: &mut Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}

const LAWS: [(&str, Law); 5] = [
    ("uniform", |random| random.f64() * 100.0),
    ("log-normal", |random| (2.0 * normal(random)).exp()),
    ("Pareto", |random| (1.0 - random.f64()).powf(-1.0 / 1.1)),
    ("mostly zero", |random| if random.u8(0..100) == 0 { 1000.0 } else { 0.0 }),
    ("of both signs", |random| normal(random) * (1.5 * normal(random)).exp()),
];

fn quantile(values: &mut [f64], rank: f64) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(((rank * values.len() as f64).ceil() as usize).max(1) - 1).copied()
}

/// The count, sum, mean, median and 99th percentile.
fn truths(values: &mut [f64]) -> [Option<f64>; 5] {
    let (count, sum) = (values.len() as f64, (!values.is_empty()).then(|| values.iter().sum::<f64>()));
    [Some(count), sum, sum.map(|sum| sum / count), quantile(values, 0.5), quantile(values, 0.99)]
}

fn holds(truth: Option<f64>, lower: Option<f64>, upper: Option<f64>) -> bool {
    let slack = 1e-9 * truth.unwrap_or(0.0).abs();
    truth.is_none_or(|truth| {
        lower.zip(upper).is_some_and(|(lower, upper)| (lower - slack..=upper + slack).contains(&truth))
    })
}

#[test]
fn a_sample_s_bounds_hold_however_few_rows_match() {
    const EVENTS: usize = 4000;
    let questions = [Asked::Count, Asked::Total, Asked::Mean, Asked::Quantile(0.5), Asked::Quantile(0.99)];
    let (mut random, mut failures) = (Rng::with_seed(7), Vec::new());
    for ((name, law), is_weighted) in LAWS.into_iter().flat_map(|law| [(law, false), (law, true)]) {
        let (sampler, shares, mut held) =
            (Sampler { size: 200, is_weighted, numbers: 1 }, [1.0, 0.3, 0.03, 0.003], [[0; 5]; 4]);
        for trial in 0..TRIALS {
            let events: Vec<_> = (0..EVENTS).map(|_| (law(&mut random), random.f64())).collect();
            let numbers: ArrayRef = Arc::new(Float64Array::from_iter_values(events.iter().map(|event| event.0)));
            let places: ArrayRef =
                Arc::new(StringArray::from_iter_values((0..EVENTS).map(|place| format!("{place:04}"))));
            let rows = rows_to_sample(
                &[trial as i32; EVENTS],
                &Vec::from_iter(0..EVENTS as i64),
                is_weighted.then_some(&numbers),
                &[numbers.clone(), places],
            )
            .unwrap();
            let (mut cell, mut saved, mut drawn) = (Kind::of(sampler).column(), Vec::new(), Drawn::default());
            cell.grow(1);
            cell.update(&[Arc::new(rows)], &[&[0; EVENTS]]).unwrap();
            cell.save(0, &mut saved);
            sampler.draw(&saved, usize::MAX, &mut drawn).unwrap();
            let place = |row: &[u8]| String::from_utf8_lossy(&row[row.len() - 4..]).parse::<usize>().unwrap();
            let sampled: Vec<_> = drawn.rows.iter().map(|row| events[place(row)]).collect();
            let mut surroundings = Surroundings::default();
            sampled.iter().zip(&drawn.odds).for_each(|(event, odds)| surroundings.add(Some(event.0), *odds));
            for (share, held) in shares.into_iter().zip(&mut held) {
                let matching =
                    sampled.iter().zip(&drawn.weights).filter(|(event, weight)| event.1 < share && **weight > 0.0);
                let mut rows: Vec<_> =
                    matching.map(|(event, weight)| Observation { value: event.0, weight: *weight }).collect();
                let truths =
                    truths(&mut events.iter().filter(|event| event.1 < share).map(|event| event.0).collect::<Vec<_>>());
                for ((question, truth), held) in questions.into_iter().zip(truths).zip(held) {
                    let [lower, upper] = [Side::Lower(0.95), Side::Upper(0.95)]
                        .map(|side| surroundings.answer(&mut rows, question, side));
                    *held += usize::from(holds(truth, lower, upper));
                }
            }
        }
        println!("{name}, weighted {is_weighted}: {held:?}");
        failures.extend(
            held.iter()
                .flatten()
                .any(|held| *held < LEAST_HELD)
                .then(|| format!("{name}, weighted {is_weighted}: {held:?}")),
        );
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

/// Each day is a trial, with samples and buckets of its own.
#[test]
fn bounds_hold_through_sql() {
    const DAILY: usize = 600;
    let (mut random, log, start) = (Rng::with_seed(8), MemoryLog::new(2, 8), at("2020-01-01"));
    let event = |random: &mut Rng| (random.i64(0..DAY), random.u8(0..40).min(random.u8(0..40)), LAWS[1].1(random));
    let days: Vec<Vec<_>> = (0..TRIALS).map(|_| (0..DAILY).map(|_| event(&mut random)).collect()).collect();
    for (day, (time, kind, x)) in
        (0..).zip(&days).flat_map(|(day, events)| events.iter().map(move |event| (day, event)))
    {
        let record = format!(r#"{{"ts":"{}","kind":{kind},"x":{x}}}"#, utc(start + day * DAY + time));
        log.0.lock().partitions[random.usize(0..2)].push(Some(record.into()));
    }
    let calls = "approx_count(*), approx_sum(x), approx_avg(x), approx_quantile(x, 0.5), approx_quantile(x, 0.99)";
    let sample = |options| format!("SAMPLE s ON e (kind, x) WITH (size = 40, tilt = '1 day'{options})");
    let summary = "SUMMARY s WITH (tilt = '1 day') AS SELECT kind, count(*), sum(x), count(x), min(x), max(x), approx_quantile(x, 0.5), approx_distinct(x) FROM e GROUP BY 1";
    for definition in [sample(""), sample(", weight = 'x'"), sample(", stratify_by = 'kind'"), summary.to_owned()] {
        let (folder, source) = (
            tempfile::tempdir().unwrap(),
            "CREATE SOURCE e (ts TIMESTAMP, kind INT, x DOUBLE) WITH (event_time = 'ts')",
        );
        let engine = log.folded(&format!("CREATE PIPELINE p; {source}; CREATE {definition};"), folder.path());
        let calls = if definition == summary { format!("{calls}, approx_distinct(x)") } else { calls.to_owned() };
        let filter = |calls: &str, most: u8| {
            calls
                .replace("), ", ")|")
                .split('|')
                .map(|call| format!("{call} FILTER (WHERE kind <= {most})"))
                .collect::<Vec<_>>()
                .join(", ")
        };
        for most in [40, 2] {
            let (calls, filter) = if definition == summary {
                (calls.clone(), format!("AND kind <= {most}"))
            } else {
                (filter(&calls, most), String::new())
            };
            let sql = format!(
                "SELECT {calls} FROM e WHERE extract(hour FROM ts) < 17 {filter} GROUP BY date_trunc('day', ts) ORDER BY date_trunc('day', ts)"
            );
            let options = Options { with_bounds: true, ..Options::without_log(None) };
            let answer = engine.answer(&Question::Query { sql, options }, &Default::default()).unwrap();
            assert_eq!(
                (answer.served, answer.rows.num_rows(), answer.bounds.len()),
                (Served::Estimate, TRIALS, answer.rows.num_columns())
            );
            for bounds in &answer.bounds {
                let sides = [&bounds.lower, &bounds.upper].map(|side| (values::floats(side).unwrap(), side));
                let is_held = |(day, events): &(usize, &Vec<(i64, u8, f64)>)| {
                    let mut values: Vec<_> = events
                        .iter()
                        .filter(|event| event.0 < 17 * HOUR && event.1 <= most)
                        .map(|event| event.2)
                        .collect();
                    let distinct = values.iter().map(|value| value.to_bits()).collect::<BTreeSet<_>>().len() as f64;
                    let [lower, upper] =
                        sides.each_ref().map(|(floats, side)| side.is_valid(*day).then(|| floats[*day]));
                    holds(truths(&mut values).get(bounds.column).copied().unwrap_or(Some(distinct)), lower, upper)
                };
                let held = days.iter().enumerate().filter(is_held).count();
                assert!(
                    held >= LEAST_HELD,
                    "{definition}: column {} of kinds to {most} held {held} times",
                    bounds.column
                );
            }
        }
    }
}

#[test]
fn bounds_allow_for_branches_and_strata_in_which_no_row_matches() {
    let (log, folder) = (MemoryLog::new(1, 0), tempfile::tempdir().unwrap());
    for id in 0..20_000 {
        let record =
            format!(r#"{{"ts":"2024-03-01","id":{id},"city":"{}"}}"#, if id == 500 { "rare" } else { "usual" });
        log.0.lock().partitions[0].push(Some(record.into()));
    }
    let pipeline = "CREATE PIPELINE p; CREATE SOURCE e (ts TIMESTAMP, id INT, city TEXT) WITH (event_time = 'ts');
        CREATE SAMPLE s ON e (id) WITH (size = 20, stratify_by = 'city');";
    let engine = log.folded(pipeline, folder.path());
    for call_and_rest in [
        "approx_sum(CASE WHEN id BETWEEN 450 AND 549 THEN 1 ELSE 0 END)) FROM e",
        "approx_sum(CASE id / 100 WHEN 700 THEN 0 WHEN 70 THEN 1 END)) FROM e",
        "approx_sum(CAST(id BETWEEN 1450 AND 1549 AS INT))) FROM e",
        "approx_sum(greatest(0, 1 - abs(id / 100 - 70)))) FROM e",
        "approx_count(*)) FROM e WHERE id BETWEEN 450 AND 549 GROUP BY ROLLUP (city) HAVING grouping(city) = 1",
    ] {
        let bound =
            |side| ask(&engine, &format!("SELECT {side}_bound({call_and_rest}")).unwrap().0.parse::<f64>().unwrap();
        assert!((bound("lower")..=bound("upper")).contains(&100.0), "{call_and_rest}");
    }
}
