//! Generated queries, each answered by Rekap and by plain DataFusion over the raw events.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, Decimal128Array, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray,
};
use datafusion::arrow::compute::concat_batches;
use datafusion::prelude::{SessionConfig, SessionContext};
use fastrand::Rng;
use rekap::format::output;
use rekap::query::{Options, Served};
use rekap::time::{DAY, HOUR, MINUTE, Micros, SECOND};
use rekap::worker::Question;

use crate::support::memory_log::{MemoryLog, catch_up};
use crate::support::{at, for_seeds, utc};

const PIPELINE: &str = "
CREATE PIPELINE generated;
CREATE SOURCE e (ts TIMESTAMP, a TEXT, b BIGINT, n BIGINT, price DECIMAL(9, 2)) WITH (event_time = 'ts', time_zone = '{zone}');
CREATE SUMMARY fine WITH (tilt = '1 minute for 1 day, 1 hour for 4 days, 1 day') AS
SELECT a, b, count(*), count(n), sum(n), min(n), max(n), sum(price), count(price), max(ts) FROM e GROUP BY a, b;
CREATE SUMMARY coarse WITH (tilt = '1 hour, 1 day, 1 month') AS SELECT a, count(*), sum(n), count(n) FROM e GROUP BY a;
CREATE SUMMARY large WITH (tilt = '15 minutes') AS SELECT b, count(*), max(price), sum(n) FILTER (WHERE a = 'x') FROM e WHERE n > 50 GROUP BY b;";

const DAYS: Micros = 9;
const QUERIES: usize = 500;

struct Event {
    time: Micros,
    a: Option<&'static str>,
    b: Option<i64>,
    n: Option<i64>,
    cents: i64,
}

/// It spans a month's end, and the night when Europe's clocks go forward.
fn start() -> Micros {
    at("2024-03-25")
}

/// Often on a bucket's boundary, where mistakes are made.
fn time(random: &mut Rng) -> Micros {
    let unit = random.choice([1, SECOND, MINUTE, HOUR, HOUR, DAY]).unwrap();
    (start() + random.i64(0..DAYS * DAY)) / unit * unit
}

fn event(random: &mut Rng) -> Event {
    let (a, cents) =
        (random.choice([None, Some("x"), Some("x"), Some("y"), Some("")]).unwrap(), random.i64(-500..99_999));
    let time = time(random);
    let mut number = |range| (random.u8(0..8) > 0).then(|| random.i64(range));
    Event { time, a, b: number(0..4), n: number(-20..100), cents }
}

fn table(events: &[Event], zone: &str) -> RecordBatch {
    let times = TimestampMicrosecondArray::from_iter_values(events.iter().map(|event| event.time));
    let prices = Decimal128Array::from_iter_values(events.iter().map(|event| event.cents.into()));
    let columns: [(_, ArrayRef); 5] = [
        ("ts", Arc::new(times.with_timezone(zone))),
        ("a", Arc::new(events.iter().map(|event| event.a).collect::<StringArray>())),
        ("b", Arc::new(events.iter().map(|event| event.b).collect::<Int64Array>())),
        ("n", Arc::new(events.iter().map(|event| event.n).collect::<Int64Array>())),
        ("price", Arc::new(prices.with_precision_and_scale(9, 2).unwrap())),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

fn some<'a>(random: &mut Rng, count: std::ops::RangeInclusive<usize>, choices: &[&'a str]) -> Vec<&'a str> {
    let count = random.usize(count);
    random.choose_multiple(choices.iter().copied(), count)
}

fn query(random: &mut Rng) -> String {
    let literal = |random: &mut Rng| format!("'{}'", utc(time(random)));
    let mut filters: Vec<_> = match random.u8(0..9) {
        0 | 1 => vec![],
        2 => vec![format!("ts {} {}", random.choice(["<", "<=", ">", ">=", "=", "<>"]).unwrap(), literal(random))],
        3 => vec![format!(
            "ts {}BETWEEN {} AND {}",
            random.choice(["", "NOT "]).unwrap(),
            literal(random),
            literal(random)
        )],
        4 => vec![format!("(ts < {} OR a = 'y')", literal(random))],
        5 => vec![format!("extract(hour FROM ts) < {}", random.u8(0..24))],
        _ => vec![format!("ts >= {}", literal(random)), format!("ts < {}", literal(random))],
    };
    let others = [
        "a = 'x'",
        "a IS NULL",
        "a IN ('y', '')",
        "b > 1",
        "(b IS DISTINCT FROM 2)",
        "n > 50",
        "n > 50",
        "price < 300",
    ];
    filters.extend(some(random, 0..=2, &others).into_iter().map(str::to_owned));
    let times = [
        "date_trunc('hour', ts)",
        "date_trunc('day', ts)",
        "date_trunc('month', ts)",
        "extract(dow FROM ts)",
        "date_trunc('week', ts)",
    ];
    let groups =
        [some(random, 0..=2, &["a", "a", "b", "upper(a)", "b % 2", "b + 1"]), some(random, 0..=1, &times)].concat();
    let groups: Vec<_> = groups.iter().copied().collect::<std::collections::BTreeSet<_>>().into_iter().collect();
    let calls = [
        "count(*)",
        "count(*) + 1",
        "count(n)",
        "sum(n)",
        "min(n)",
        "max(n)",
        "avg(n)",
        "sum(price)",
        "max(price)",
        "max(ts)",
        "max(a)",
        "count(DISTINCT a)",
        "count(DISTINCT n)",
        "sum(b)",
        "sum(n) FILTER (WHERE a = 'x')",
        "count(*) FILTER (WHERE b = 1)",
    ];
    let columns = [groups.clone(), some(random, 1..=3, &calls)].concat();
    let columns: Vec<_> = columns.iter().enumerate().map(|(number, column)| format!("{column} AS c{number}")).collect();
    let filter = if filters.is_empty() { String::new() } else { format!("WHERE {}", filters.join(" AND ")) };
    let grouping = match random.u8(0..6) {
        _ if groups.is_empty() => String::new(),
        0 => format!("GROUP BY ROLLUP ({})", groups.join(", ")),
        1 => format!("GROUP BY CUBE ({})", groups.join(", ")),
        2 => format!("GROUP BY {} HAVING count(*) > 2", groups.join(", ")),
        _ => format!("GROUP BY {}", groups.join(", ")),
    };
    let select = format!("SELECT {} FROM e {filter} {grouping}", columns.join(", "));
    match random.u8(0..16) {
        0 => format!("SELECT ts, a, n FROM e {filter}"),
        // The oracle itself can sort totals wrongly.
        1 if !grouping.contains("CUBE") && !grouping.contains("ROLLUP") => {
            format!("WITH t AS ({select}) SELECT *, rank() OVER (ORDER BY c0), (SELECT sum(n) FROM e) FROM t")
        }
        2 => format!("SELECT * FROM ({select}) t JOIN (SELECT DISTINCT a FROM e) u ON u.a = 'x'"),
        _ => select,
    }
}

/// In order, and with numbers alike whatever their type.
fn lines(rows: &RecordBatch) -> Vec<Vec<Option<String>>> {
    let columns = output::texts(rows).unwrap();
    let plain =
        |text: &str| text.parse::<f64>().map_or_else(|_| text.to_owned(), |number| format!("{:.11e}", number + 0.0));
    let columns: Vec<Vec<_>> = columns.iter().map(|texts| texts.iter().map(|text| text.map(plain)).collect()).collect();
    let mut lines: Vec<Vec<_>> =
        (0..rows.num_rows()).map(|row| columns.iter().map(|column| column[row].clone()).collect()).collect();
    lines.sort();
    lines
}

#[test]
fn exact_answers_are_those_of_the_raw_events() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    for_seeds(6, |random| {
        let (zone, log) =
            (random.choice(["UTC", "Europe/Oslo", "Asia/Kolkata"]).unwrap(), MemoryLog::new(3, random.u64(..)));
        let (mut events, mut ways, folder) = (Vec::new(), BTreeMap::new(), tempfile::tempdir().unwrap());
        let engine = log.folded(&PIPELINE.replace("{zone}", zone), folder.path());
        let mut oracle = SessionContext::new();
        for number in 0..QUERIES {
            // What earlier queries have cached must not outlive new events.
            if number % 50 == 0 {
                let mut fresh: Vec<_> = (0..if number == 0 { 2000 } else { 10 }).map(|_| event(random)).collect();
                fresh.sort_by_cached_key(|event| event.time + random.i64(0..HOUR));
                for Event { time, a, b, n, cents } in &fresh {
                    let record =
                        serde_json::json!({"ts": utc(*time), "a": a, "b": b, "n": n, "price": *cents as f64 / 100.0});
                    log.0.lock().partitions[random.usize(0..3)].push(Some(record.to_string().into()));
                }
                events.extend(fresh);
                catch_up(&engine).unwrap();
                oracle = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1));
                oracle.register_batch("e", table(&events, zone)).unwrap();
            }
            if number == QUERIES * 2 / 3 {
                log.0.lock().partitions.iter_mut().for_each(|partition| partition.expire_below(random.i64(0..400)));
            }
            let (sql, scan_limit) = (query(random), if random.u8(0..4) == 0 { 0 } else { Options::SCAN_LIMIT });
            let question = Question::Query { sql: sql.clone(), options: Options { scan_limit, ..Options::default() } };
            let answer = match engine.answer(&question, &Arc::default()) {
                Ok(answer) => answer,
                Err(refusal) => {
                    let is_about_log =
                        format!("{refusal:#}").contains("log") || format!("{refusal:#}").contains("scan-limit");
                    assert!(is_about_log && (scan_limit == 0 || number >= QUERIES * 2 / 3), "{sql}\n{refusal:#}");
                    continue;
                }
            };
            let expected = runtime.block_on(async { oracle.sql(&sql).await?.collect().await }).expect(&sql);
            let expected = expected.first().map(|first| lines(&concat_batches(&first.schema(), &expected).unwrap()));
            assert_eq!(lines(&answer.rows), expected.unwrap_or_default(), "in {zone}: {sql}");
            *ways.entry(answer.served).or_insert(0) += 1;
        }
        assert!(
            ways[&Served::Summary] > QUERIES / 10 && ways[&Served::Log] > QUERIES / 10 && ways.len() == 2,
            "{ways:?}"
        );
    });
}
