//! Every kind of stream under seeded events, batches, budgets and crashes, against a naive recomputation.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use rekap::log::{EmbeddedLog, Log};
use rekap::pipeline::Pipeline;
use rekap::store::{Directory, Store};
use rekap::time::SECOND;
use rekap::worker::{Budget, Engine, Settings, Start};
use serde_json::{Value, json};

use crate::support::flaky_log::{FlakyLog, Luck};
use crate::support::memory_log::catch_up;
use crate::support::site::Site;
use crate::support::{at, for_seeds, utc};

const PIPELINE: &str = "
CREATE PIPELINE {name};
CREATE SOURCE e (ts TIMESTAMP, k BIGINT, id BIGINT, x DOUBLE) WITH (event_time = 'ts');
CREATE SOURCE pay (ts TIMESTAMP, k BIGINT, id BIGINT, v BIGINT) WITH (event_time = 'ts');
CREATE TABLE tiers (k INT, tier BIGINT, ts TIMESTAMP) WITH (key = 'k', event_time = 'ts');
CREATE STREAM odd AS SELECT id FROM e WHERE id % 2 = 1;
CREATE STREAM tumbled WITH (lateness = '10 minutes') AS SELECT window_start, k, count(*) AS n, sum(id) AS ids, sum(x) AS x
FROM tumble(e, ts, INTERVAL '1 minute') GROUP BY 1, 2 HAVING count(*) % 3 > 0;
CREATE STREAM hopped WITH (lateness = '10 minutes') AS
SELECT window_start, k, count(*) AS n, sum(id) AS ids, approx_top_k(id % 900, 1) AS x
FROM hop(e, ts, INTERVAL '1 minute', INTERVAL '30 minutes') GROUP BY 1, 2;
CREATE STREAM visits WITH (lateness = '10 minutes') AS SELECT window_start, k, count(*) AS n, sum(id) AS ids, stddev(x) AS x
FROM session(e, ts, INTERVAL '20 seconds') GROUP BY 1, 2;
CREATE STREAM counted AS SELECT window_start, k, count(*) AS n, sum(id) AS ids FROM hop(e, ts, 4, 12) GROUP BY 1, 2;
CREATE STREAM once WITH (unique_key = 'id', unique_for = '1 day') AS SELECT ts, id FROM e;
CREATE SUMMARY total AS SELECT count(*) FROM once;
CREATE STREAM joined AS SELECT id, tier FROM pay LEFT JOIN tiers ON pay.k = tiers.k;
CREATE STREAM rises AS SELECT * FROM pay MATCH_RECOGNIZE (
  PARTITION BY k ORDER BY ts MEASURES low.id AS id, count(up.*) AS n, sum(up.v) AS v
  PATTERN (low up{2,} down) WITHIN INTERVAL '40 seconds' DEFINE up AS v > PREV(v), down AS v < PREV(v));";
const CLOSED: i64 = 605;
const ROUND_SECONDS: i64 = 1200;

#[derive(Clone, Copy)]
struct Event {
    /// Seconds after the start.
    time: i64,
    k: i64,
    id: i64,
    v: i64,
}

#[derive(Default)]
struct World {
    /// By partition.
    events: Vec<Vec<Event>>,
    payments: Vec<Event>,
    tiers: Vec<Event>,
}

fn time_text(seconds: i64) -> String {
    utc(at("2024-03-01") + seconds * SECOND)
}

impl World {
    fn add_round(&mut self, round: i64, random: &mut Rng, log: &dyn Log) {
        let mut writers = ["e", "pay", "tiers"].map(|topic| log.writer(topic).unwrap());
        let mut append = |topic: usize, partition: usize, Event { time, k, id, v }| {
            let record = json!({"ts": time_text(time), "k": k, "id": id, "v": v, "tier": v, "x": (id as f64).sqrt()});
            writers[topic].append(partition as i32, None, Some(record.to_string().as_bytes())).unwrap();
        };
        for time in round * ROUND_SECONDS..(round + 1) * ROUND_SECONDS {
            let (partition, id) = (random.usize(..self.events.len()), time);
            let event = match (random.u8(..100), self.events[partition].len() % 250) {
                (_, 7) => Event { time: time + 40_000, k: 0, id, v: 0 },
                (0..5, _) if time > 0 => *random.choice(self.events.iter().flatten().collect::<Vec<_>>()).unwrap(),
                (5..20, _) => Event { time: time - random.i64(0..900), k: random.i64(0..8), id, v: 0 },
                _ => Event { time: time - random.i64(0..5), k: random.i64(0..8), id, v: 0 },
            };
            // A resent event from a wrong clock would be one wrong clock too many.
            let event = if event.time > time && event.id != id { Event { time, id, ..event } } else { event };
            self.events[partition].push(event);
            append(0, partition, event);
            // Neighbours change places, which `wait` makes up for.
            let payment = Event { time: time ^ 1, k: random.i64(0..5), id, v: random.i64(0..100) };
            self.payments.push(payment);
            append(1, random.usize(..3), payment);
            if random.u8(..40) == 0 {
                self.tiers.push(Event { time, ..payment });
                append(2, payment.k as usize % 2, Event { time, ..payment });
            }
        }
        writers.iter_mut().for_each(|writer| writer.flush().unwrap());
    }

    /// The events that are not late, given when each one's window `closes`.
    fn taken(&self, closes: impl Fn(i64) -> i64) -> Vec<Event> {
        let mut taken = Vec::new();
        for events in &self.events {
            let mut watermark = i64::MIN;
            for (at, event) in events.iter().enumerate() {
                taken.extend((closes(event.time) + CLOSED > watermark).then_some(event));
                let mut recent: Vec<_> = events[at.saturating_sub(999)..=at].iter().map(|own| -own.time).collect();
                watermark =
                    watermark.max(if recent.len() > 10 { -*recent.select_nth_unstable(10).1 } else { i64::MIN });
            }
        }
        taken
    }

    fn hops(&self, minutes: i64) -> Vec<Vec<Event>> {
        let mut windows = BTreeMap::<_, Vec<_>>::new();
        for event in self.taken(|time| (time.div_euclid(60) + 1) * 60) {
            for start in (0..minutes).map(|back| (event.time.div_euclid(60) - back) * 60) {
                windows.entry((start, event.k)).or_default().push(Event { time: start, ..event });
            }
        }
        windows.into_values().collect()
    }

    fn sessions(&self) -> Vec<Vec<Event>> {
        let mut events = self.taken(|time| time + 21);
        events.sort_by_key(|event| (event.k, event.time));
        events.chunk_by(|a, b| a.k == b.k && b.time - a.time <= 20).map(<[_]>::to_vec).collect()
    }

    fn counts(&self) -> Vec<Vec<Event>> {
        let mut windows = Vec::new();
        for (events, k) in self.events.iter().flat_map(|events| (0..8).map(move |k| (events, k))) {
            let own: Vec<_> = events.iter().copied().filter(|event| event.k == k).collect();
            windows.extend(own.windows(12).step_by(4).map(<[_]>::to_vec));
        }
        windows
    }

    fn rises(&self) -> Vec<Value> {
        let (mut payments, mut found) = (self.payments.clone(), Vec::new());
        payments.sort_by_key(|event| (event.k, event.time));
        for mut rest in payments.chunk_by(|a, b| a.k == b.k) {
            while let [low, later @ ..] = rest {
                let ups = rest.windows(2).take_while(|pair| pair[1].v > pair[0].v).count();
                let ends =
                    later.get(ups).is_some_and(|down| ups >= 2 && down.v < rest[ups].v && down.time <= low.time + 40);
                let v: i64 = later[..ups].iter().map(|up| up.v).sum();
                found.extend(ends.then(|| json!({"k": low.k, "id": low.id, "n": ups, "v": v})));
                rest = &rest[if ends { ups + 2 } else { 1 }..];
            }
        }
        found
    }

    fn expected(&self) -> BTreeMap<&'static str, Vec<Value>> {
        let rows = |windows: Vec<Vec<Event>>| {
            let row = |own: Vec<Event>| {
                let (start, ids) =
                    (own.iter().map(|event| event.time).min().unwrap(), own.iter().map(|event| event.id));
                json!({"window_start": time_text(start), "k": own[0].k, "n": own.len(), "ids": ids.sum::<i64>()})
            };
            windows.into_iter().map(row).collect()
        };
        let all = || self.events.iter().flatten();
        let once = BTreeSet::from_iter(all().map(|event| (event.time, event.id)));
        let tier =
            |paid: &Event| self.tiers.iter().rfind(|own| own.k == paid.k && own.time <= paid.time).map(|own| own.v);
        BTreeMap::from([
            ("odd", all().filter(|event| event.id % 2 == 1).map(|event| json!({"id": event.id})).collect()),
            ("tumbled", rows(self.hops(1).into_iter().filter(|own| own.len() % 3 > 0).collect())),
            ("hopped", rows(self.hops(30))),
            ("visits", rows(self.sessions())),
            ("counted", rows(self.counts())),
            ("once", once.into_iter().map(|(time, id)| json!({"ts": time_text(time), "id": id})).collect()),
            ("joined", self.payments.iter().map(|paid| json!({"id": paid.id, "tier": tier(paid)})).collect()),
            ("rises", self.rises()),
        ])
    }
}

fn run(name: &str, folder: &Path, log: Arc<dyn Log>, settings: Settings) -> anyhow::Result<Engine> {
    let engine = Engine::new(Store::open(&Directory::new(folder.join(name)), 8 << 20)?, log, settings)?;
    engine.adopt(&Pipeline::plan(&PIPELINE.replace("{name}", name))?, &Start::Earliest)?;
    catch_up(&engine).map(|()| engine)
}

#[test]
fn streams_stay_right_whatever_happens() {
    for_seeds(4, |random| {
        let (site, partitions) = (Site::embedded(), random.usize(1..5));
        let log = EmbeddedLog::new(Directory::new(site.data()).embedded_log());
        [("e", partitions as i32), ("pay", 3), ("tiers", 2)]
            .iter()
            .for_each(|(topic, count)| log.create(topic, *count).unwrap());
        let mut world = World { events: vec![Vec::new(); partitions], ..World::default() };
        for round in 0..3 {
            world.add_round(round, random, &log);
            for attempt in 0.. {
                let mut chance = |most: u32| if attempt < 6 && random.bool() { random.u32(1..most) } else { u32::MAX };
                let (batches, appends) = (chance(400), chance(6000));
                let luck = Arc::new(Luck { batches, appends, random: random.fork() }.into());
                let settings = Settings {
                    threads: random.usize(1..4),
                    budget: Budget(random.choice([400 << 10, 1 << 30]).unwrap()),
                    checkpoint_interval: Duration::from_millis(random.choice([20, 30_000]).unwrap()),
                    ..Settings::default()
                };
                match run("rough", site.folder.path(), Arc::new(FlakyLog { log: log.clone(), luck }), settings) {
                    Ok(_) => break,
                    Err(error) => assert!(format!("{error:#}").contains("crashed on cue"), "{error:#}"),
                }
            }
        }
        let calm = run("calm", site.folder.path(), Arc::new(log.clone()), Settings::default()).unwrap();
        for (stream, expected) in world.expected() {
            let written = site.last_values(&format!("rough-{stream}"));
            assert!(written == site.last_values(&format!("calm-{stream}")), "{stream} differs from a calm run");
            let exact_part = |text: &String| {
                let mut row: BTreeMap<String, Value> = serde_json::from_str(text).unwrap();
                row.remove("x");
                format!("{row:?}")
            };
            let sorted = |rows: Vec<String>| {
                let mut rows = Vec::from_iter(rows.iter().map(exact_part));
                rows.sort();
                rows
            };
            let (written, expected) = (sorted(written), sorted(expected.iter().map(Value::to_string).collect()));
            assert_eq!(written.iter().zip(&expected).find(|(a, b)| a != b), None, "in {stream}");
            assert!(written.len() == expected.len() && written.len() > 50, "{stream} has {} rows", written.len());
        }
        assert!(calm.stream_counts()["tumbled"].late_events > 0);
    });
}
