//! One seed picks the events, the batch cuts, the crashes, the memory, the edits, and what the log
//! forgets. The judge is a naive recomputation that shares no code with the engine.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use rekap::pipeline::Pipeline;
use rekap::store::{Directory, Store};
use rekap::time::{DAY, HOUR, MINUTE, Micros};
use rekap::worker::{Budget, Engine, Order, Replay, Settings, Start};

use crate::support::memory_log::{MemoryLog, Partition, catch_up};
use crate::support::{ask, ask_with, assert_mentions, at, eventually, for_seeds, utc};

/// What edits change: the meaning of `net`, and which measures there are.
#[derive(Clone, Copy, PartialEq)]
struct Edition {
    discount: i64,
    has_max: bool,
}

impl Edition {
    fn sql(self) -> String {
        format!(
            "CREATE PIPELINE p;
             CREATE SOURCE e (ts TIMESTAMP, k TEXT, v BIGINT, f DOUBLE, net BIGINT AS (v - {})) WITH (event_time = 'ts');
             CREATE SUMMARY s WITH (tilt = '1 minute for 6 hours, 1 hour for 60 days, 1 day') AS
             SELECT k, count(*), sum(v), sum(net), sum(f), stddev(f), approx_distinct(v), approx_quantile(f, 0.5),
                    approx_top_k(v, 3){} FROM e GROUP BY k;
             CREATE SUMMARY large WITH (tilt = '1 day') AS SELECT min(v) FROM e WHERE v > 500;
             CREATE SAMPLE few ON e (k, v, f) WITH (size = 30, weight = 'f', tilt = '1 day');",
            self.discount,
            if self.has_max { ", max(v)" } else { "" }
        )
    }
}

const EVERYTHING: &str = "SELECT date_trunc('day', ts), k, sum(f), stddev(f), approx_distinct(v), approx_quantile(f, 0.9), approx_top_k(v, 3)
    FROM e GROUP BY ROLLUP (date_trunc('day', ts), k) ORDER BY 1, 2, 3";

struct Event {
    partition: usize,
    offset: i64,
    time: Micros,
    key: u32,
    value: Option<i64>,
}

struct World<'a> {
    random: &'a mut Rng,
    folder: tempfile::TempDir,
    log: MemoryLog,
    /// The same records, but it forgets none.
    whole_log: MemoryLog,
    events: Vec<Event>,
    rejected: usize,
    clock: Micros,
    /// The live one is last.
    editions: Vec<Edition>,
}

fn open(folder: &tempfile::TempDir, log: &MemoryLog, settings: Settings) -> Engine {
    let store = Store::open(&Directory::new(folder.path().to_owned()), 4 << 20).unwrap();
    let mut engine = Engine::new(store, Arc::new(log.clone()), settings).unwrap();
    // The budgets are far below any that a user can give.
    engine.query_memory = rekap::sql::Allowance::unlimited();
    engine
}

impl World<'_> {
    fn engine(&mut self) -> Engine {
        let budget = Budget(self.random.choice([300_000, 2_000_000, 1 << 30]).unwrap());
        let checkpoint_interval = Duration::from_millis(self.random.choice([2, 60_000]).unwrap());
        open(
            &self.folder,
            &self.log,
            Settings { threads: self.random.usize(1..4), budget, checkpoint_interval, ..Settings::default() },
        )
    }

    fn produce(&mut self) {
        let (mut log, mut whole_log, random) = (self.log.0.lock(), self.whole_log.0.lock(), &mut *self.random);
        if random.u8(0..8) == 0 {
            [&mut log, &mut whole_log].into_iter().for_each(|log| log.partitions.push(Partition::default()));
        }
        let step = random.choice([1000, 2 * MINUTE]).unwrap();
        for _ in 0..random.usize(0..1500) {
            self.clock += random.i64(0..step);
            let lateness = if random.u8(0..50) == 0 { DAY } else { 5 * MINUTE };
            let (time, key) = (self.clock - random.i64(0..lateness), random.u32(1..9).ilog2());
            let (value, partition) =
                ((random.u8(0..20) > 0).then(|| random.i64(0..3000)), random.usize(..log.partitions.len()));
            let text = format!(
                r#"{{"ts":"{}","k":"k{key}","v":{},"f":{}}}"#,
                utc(time),
                value.map_or("null".to_owned(), |value| value.to_string()),
                random.f64() * 1e3
            );
            let kind = random.u8(0..100);
            let record = match kind {
                0 => None,
                1 => Some(text.as_bytes()[..random.usize(..text.len())].to_vec()),
                _ => Some(text.into_bytes()),
            };
            whole_log.partitions[partition].push(record.clone());
            let offset = log.partitions[partition].push(record);
            self.rejected += usize::from(kind == 1);
            self.events.extend((kind > 1).then_some(Event { partition, offset, time, key, value }));
        }
    }

    /// Does `work` until it gets through without a crash.
    fn despite_crashes(&mut self, work: impl Fn(&Engine) -> Result<()>) {
        loop {
            self.log.0.lock().crash_after = self.random.bool().then(|| self.random.u32(0..60));
            let Err(error) = work(&self.engine()) else { break };
            assert_mentions(&format!("{error:#}"), "crashed on cue");
        }
        self.log.0.lock().crash_after = None;
    }

    /// Retention or compaction, of records that have been committed.
    fn forgetting(&mut self) -> impl FnOnce(&mut Vec<Partition>) + Send + use<> {
        let mut random = self.random.fork();
        move |partitions| {
            let (partition, is_compaction) = (random.choice(partitions).unwrap(), random.bool());
            let cut = random.i64(partition.start..=partition.end);
            if is_compaction {
                partition.records.retain(|offset, _| *offset >= cut || random.u8(0..50) > 0)
            } else {
                partition.expire_below(cut)
            }
        }
    }

    fn replay(&mut self, replay: Replay) {
        if self.random.u8(0..4) == 0 {
            self.log.0.lock().mishap = Some((self.random.u32(0..20), Box::new(self.forgetting())));
        }
        self.despite_crashes(|engine| {
            let outcome = engine.execute(&Order::Replay(replay.clone()), &|| false, &mut drop)?;
            assert!(
                !outcome.has_differences && !outcome.lines.iter().any(|line| line.contains("partition")),
                "{:?}",
                outcome.lines
            );
            Ok(())
        });
        self.log.0.lock().mishap = None;
    }

    fn step(&mut self) {
        let live = *self.editions.last().unwrap();
        let edited = Edition { discount: self.random.i64(0..3), has_max: self.random.bool() };
        let some_time =
            |world: &mut World| utc(at("2024-03-01") + world.random.i64(0..=world.clock - at("2024-03-01")));
        match self.random.u8(0..12) {
            0..4 => {
                self.produce();
                self.despite_crashes(catch_up);
            }
            4 => self.produce_under_a_worker(),
            5 => self.forgetting()(&mut self.log.0.lock().partitions),
            6 => self.replay(Replay::default()),
            7 => {
                let (from, verify) = (some_time(self), self.random.bool());
                let to = self.random.bool().then(|| utc(at(&from) + DAY));
                self.replay(Replay { from: Some(from), to, only: vec!["s".to_owned()], verify, ..Replay::default() });
            }
            8 | 9 if edited != live => {
                let branch = self.random.bool().then(|| "trial".to_owned());
                self.replay(Replay { sql: Some(edited.sql()), branch: branch.clone(), ..Replay::default() });
                if branch.is_some() {
                    self.judge(&open(&self.folder, &self.log, Settings::default()));
                    self.engine()
                        .execute(&Order::Promote { branch, accept_history: false }, &|| false, &mut drop)
                        .unwrap();
                }
                self.editions.push(edited);
            }
            10 if self.editions.len() > 1 => {
                self.engine().execute(&Order::Rollback, &|| false, &mut drop).unwrap();
                self.editions.pop();
            }
            _ => self.replay(Replay { verify: true, ..Replay::default() }),
        }
    }

    /// Answers come from unsaved cells, and a replay runs beside the live tasks.
    fn produce_under_a_worker(&mut self) {
        self.produce();
        let (engine, stop) = (self.engine(), AtomicBool::new(false));
        engine.survey(false).unwrap();
        std::thread::scope(|scope| {
            let worker = scope.spawn(|| engine.run(None, &|| stop.load(Relaxed), &mut |_| {}));
            let judged = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                if self.random.bool() {
                    engine.execute(&Order::Replay(Replay::default()), &|| false, &mut drop).unwrap();
                }
                eventually("the worker catches up", || engine.tasks().all().iter().all(|task| task.lock().lag() == 0));
                self.judge(&engine);
            }));
            stop.store(true, Relaxed);
            worker.join().unwrap().unwrap();
            judged.unwrap();
        });
    }

    /// For each bucket of `width` from `from` on, and each key, what `measure` makes of its values.
    fn expected(&self, width: Micros, from: Micros, measure: impl Fn(&[Option<i64>]) -> String) -> String {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for event in self.events.iter().filter(|event| event.time >= from) {
            groups.entry((event.time / width * width, event.key)).or_default().push(event.value);
        }
        groups
            .iter()
            .map(|((start, key), values)| format!("{},k{key},{}", utc(*start), measure(values)))
            .collect::<Vec<_>>()
            .join("\n")
    }

    fn judge(&self, engine: &Engine) {
        let by = |unit: &str, measure: &str, from: Micros| {
            let sql = format!(
                "SELECT date_trunc('{unit}', ts), k, {measure} FROM e WHERE ts >= '{}' GROUP BY 1, 2 ORDER BY 1, 2",
                utc(from)
            );
            ask(engine, &sql).map(|(rows, _)| rows)
        };
        let text = |number: Option<i64>| number.map_or(String::new(), |number| number.to_string());
        let sum = |values: &[Option<i64>], less: i64| {
            text(values.iter().flatten().map(|value| value - less).reduce(|a, b| a + b))
        };
        // What every edition keeps is never lost.
        let last_hours = (self.clock - 5 * HOUR) / MINUTE * MINUTE;
        for (unit, width, from) in [("day", DAY, 0), ("hour", HOUR, 0), ("minute", MINUTE, last_hours)] {
            let expected = self.expected(width, from, |values| format!("{},{}", values.len(), sum(values, 0)));
            assert!(by(unit, "count(*), sum(v)", from).unwrap() == expected, "the totals by {unit} are wrong");
        }
        let least = self.events.iter().filter_map(|event| event.value).filter(|value| *value > 500).min();
        assert_eq!(ask(engine, "SELECT min(v), 0 FROM e WHERE v > 500").unwrap().0, format!("{},0", text(least)));

        // What an edit brought is right from the last lost event on, and before that right or refused.
        let log = self.log.0.lock();
        let lost =
            self.events.iter().filter(|event| !log.partitions[event.partition].records.contains_key(&event.offset));
        let whole_from = lost.map(|event| event.time / HOUR * HOUR + HOUR).max().unwrap_or(0);
        drop(log);
        let edition = *self.editions.last().unwrap();
        for from in [0, whole_from] {
            // So is what only the log has.
            let sql = format!(
                "SELECT date_trunc('hour', ts), k, sum(v - 7) FROM e WHERE ts >= '{}' GROUP BY 1, 2 ORDER BY 1, 2",
                utc(from)
            );
            match ask_with(engine, &sql, Default::default()) {
                Ok((rows, _)) => assert!(rows == self.expected(HOUR, from, |values| sum(values, 7))),
                Err(refusal) => assert!(from < whole_from && refusal.contains("log"), "{refusal}"),
            }
            let measures = if edition.has_max { "sum(net), max(v)" } else { "sum(net), NULL" };
            let greatest =
                |values: &[Option<i64>]| text(values.iter().flatten().copied().max().filter(|_| edition.has_max));
            match by("hour", measures, from) {
                Ok(rows) => assert!(
                    rows == self.expected(HOUR, from, |values| format!(
                        "{},{}",
                        sum(values, edition.discount),
                        greatest(values)
                    ))
                ),
                Err(refusal) => assert!(from < whole_from && refusal.contains("seam"), "{refusal}"),
            }
        }
    }
}

#[test]
fn answers_stay_right_whatever_happens() {
    for_seeds(30, |random| {
        let (partitions, first) = (random.usize(1..4), Edition { discount: 0, has_max: false });
        let (log, whole_log) = (MemoryLog::new(partitions, random.u64(..)), MemoryLog::new(partitions, 0));
        let (folder, clock) = (tempfile::tempdir().unwrap(), at("2024-03-01"));
        let mut world =
            World { random, folder, log, whole_log, events: Vec::new(), rejected: 0, clock, editions: vec![first] };
        let pipeline = Pipeline::plan(&first.sql()).unwrap();
        world.engine().adopt(&pipeline, &Start::Earliest).unwrap();
        for _ in 0..14 {
            world.step();
            let engine = world.engine();
            world.judge(&engine);
        }

        // Floats and sketches agree bit for bit with a run that nothing disturbed.
        let calm_folder = tempfile::tempdir().unwrap();
        let (calm, engine) = (open(&calm_folder, &world.whole_log, Settings::default()), world.engine());
        calm.adopt(&pipeline, &Start::Earliest).and_then(|()| catch_up(&calm)).unwrap();
        let by_day = EVERYTHING.replace("ROLLUP (date_trunc('day', ts), k)", "1, 2");
        assert!(ask(&engine, &by_day).unwrap().0 == ask(&calm, &by_day).unwrap().0);
        let estimates =
            "SELECT k, approx_sum(f), upper_bound(approx_count(*)) FROM e WHERE v < 900 GROUP BY k ORDER BY k";
        assert_eq!(ask(&engine, estimates).unwrap().0, ask(&calm, estimates).unwrap().0);
        if world.editions.len() == 1 {
            assert!(ask(&engine, EVERYTHING).unwrap().0 == ask(&calm, EVERYTHING).unwrap().0);
        }
        assert_eq!(ask(&calm, "SELECT count(*) FROM system.rejects").unwrap().0, world.rejected.to_string());
    });
}

#[test]
fn a_ranged_replay_reads_only_the_offsets_that_the_index_names() {
    let (folder, log) = (tempfile::tempdir().unwrap(), MemoryLog::new(1, 0));
    for minute in 0..10 * 1440 {
        log.0.lock().partitions[0]
            .push(Some(format!(r#"{{"ts":"{}","v":1}}"#, utc(at("2024-03-01") + minute * MINUTE)).into_bytes()));
    }
    let engine = open(&folder, &log, Settings::default());
    engine
        .adopt(&Pipeline::plan(&Edition { discount: 0, has_max: false }.sql()).unwrap(), &Start::Earliest)
        .and_then(|()| catch_up(&engine))
        .unwrap();
    let one_day =
        Replay { from: Some("2024-03-04".to_owned()), to: Some("2024-03-05".to_owned()), ..Replay::default() };
    log.0.lock().delivered_records = 0;
    let outcome = engine.execute(&Order::Replay(one_day), &|| false, &mut drop).unwrap();
    assert_eq!(outcome.tally.read(), 1440);
    assert!(log.0.lock().delivered_records < 2000);
    assert_mentions(&outcome.lines.join("\n"), "s: rebuilt 25 buckets");
}

#[test]
fn an_interrupted_replay_resumes_from_its_own_checkpoint() {
    let (folder, log) = (tempfile::tempdir().unwrap(), MemoryLog::new(1, 0));
    for _ in 0..20_000 {
        log.0.lock().partitions[0].push(Some(br#"{"ts":"2024-03-01","v":1}"#.to_vec()));
    }
    let engine = open(&folder, &log, Settings { checkpoint_interval: Duration::ZERO, ..Settings::default() });
    engine
        .adopt(&Pipeline::plan(&Edition { discount: 0, has_max: false }.sql()).unwrap(), &Start::Earliest)
        .and_then(|()| catch_up(&engine))
        .unwrap();
    let edit = Order::Replay(Replay { sql: Some(Edition { discount: 0, has_max: true }.sql()), ..Replay::default() });
    log.0.lock().delivered_records = 0;
    log.0.lock().crash_after = Some(50);
    assert!(engine.execute(&edit, &|| false, &mut drop).is_err() && ask(&engine, "SELECT max(v) FROM e").is_err());
    log.0.lock().crash_after = None;
    engine.execute(&edit, &|| false, &mut drop).unwrap();
    assert_eq!(log.0.lock().delivered_records, 20_000);
    assert_eq!(ask(&engine, "SELECT count(*), max(v) FROM e").unwrap().0, "20000,1");
}
