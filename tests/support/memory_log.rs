//! A log in memory that cuts batches at random, forgets records, and fails on cue.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use rekap::log::{Delivery, Feed, Log, Reader, Record, Records, Topic, Writer};
use rekap::pipeline::Pipeline;
use rekap::store::{Directory, Store};
use rekap::worker::{Engine, Settings, Start};

#[derive(Clone)]
pub struct MemoryLog(pub Arc<Mutex<State>>);

pub struct State {
    pub partitions: Vec<Partition>,
    pub random: fastrand::Rng,
    /// Readers fail once this many more batches have been delivered, as if the process had died.
    pub crash_after: Option<u32>,
    /// What happens to the log once this many more batches have been delivered.
    pub mishap: Option<(u32, Mishap)>,
    pub delivered_records: usize,
}

pub type Mishap = Box<dyn FnOnce(&mut Vec<Partition>) + Send>;

#[derive(Default, Clone)]
pub struct Partition {
    pub start: i64,
    pub end: i64,
    pub records: BTreeMap<i64, Option<Vec<u8>>>,
}

impl Partition {
    pub fn push(&mut self, value: Option<Vec<u8>>) -> i64 {
        self.records.insert(self.end, value);
        self.end += 1;
        self.end - 1
    }

    pub fn expire_below(&mut self, offset: i64) {
        self.start = self.start.max(offset);
        self.records = self.records.split_off(&self.start);
    }
}

impl MemoryLog {
    pub fn new(partitions: usize, seed: u64) -> MemoryLog {
        let (partitions, random) = (vec![Partition::default(); partitions], fastrand::Rng::with_seed(seed));
        MemoryLog(Arc::new(Mutex::new(State {
            partitions,
            random,
            crash_after: None,
            mishap: None,
            delivered_records: 0,
        })))
    }
}

impl MemoryLog {
    /// An engine in `folder` that has folded all of this log.
    pub fn folded(&self, pipeline: &str, folder: &Path) -> Engine {
        let store = Store::open(&Directory::new(folder.to_owned()), 8 << 20).unwrap();
        let engine = Engine::new(store, Arc::new(self.clone()), Settings::default()).unwrap();
        engine.adopt(&Pipeline::plan(pipeline).unwrap(), &Start::Earliest).unwrap();
        catch_up(&engine).unwrap();
        engine
    }
}

pub fn catch_up(engine: &Engine) -> Result<()> {
    engine.run(Some(&engine.survey(false)?), &|| false, &mut |_| {}).map(drop)
}

impl Log for MemoryLog {
    fn name(&self) -> String {
        "the test's log".to_owned()
    }

    fn describe(&self, _: &str) -> Result<Option<Topic>> {
        let partitions = self.0.lock().partitions.iter().map(|partition| partition.start..partition.end).collect();
        Ok(Some(Topic { id: "only".to_owned(), partitions }))
    }

    fn create(&self, _: &str, _: i32) -> Result<()> {
        bail!("tests fill this log directly")
    }

    fn delete(&self, _: &str) -> Result<()> {
        bail!("tests fill this log directly")
    }

    fn writer(&self, _: &str) -> Result<Box<dyn Writer>> {
        bail!("tests fill this log directly")
    }

    fn reader(&self, _: usize) -> Result<Box<dyn Reader>> {
        Ok(Box::new(MemoryReader { log: self.clone(), feeds: BTreeMap::new() }))
    }
}

struct MemoryReader {
    log: MemoryLog,
    /// Each one's partition and next offset.
    feeds: BTreeMap<Feed, (usize, i64)>,
}

impl Reader for MemoryReader {
    fn follow(&mut self, feed: Feed, _: &str, partition: i32, offset: i64) -> Result<()> {
        self.feeds.insert(feed, (partition as usize, offset));
        Ok(())
    }

    fn stop(&mut self, feed: Feed) {
        self.feeds.remove(&feed);
    }

    fn keep_headers(&mut self) {}

    fn read(&mut self, _: Duration, deliver: &mut dyn FnMut(Feed, Delivery) -> Result<()>) -> Result<()> {
        let mut state = self.log.0.lock();
        match &mut state.crash_after {
            Some(0) => bail!("crashed on cue"),
            left => left.iter_mut().for_each(|left| *left -= 1),
        }
        match state.mishap.take() {
            Some((0, mishap)) => mishap(&mut state.partitions),
            later => state.mishap = later.map(|(left, mishap)| (left - 1, mishap)),
        }
        let Some((&feed, (partition, next))) = state.random.choice(&mut self.feeds) else { return Ok(()) };
        let size = 1 << state.random.usize(0..10);
        let (partition, mut records) = (&state.partitions[*partition], Records::default());
        for (&offset, value) in partition.records.range(*next..).take(size) {
            records.push(Record { offset, timestamp_ms: None, key: None, value: value.as_deref() });
        }
        let delivery = match records.len() {
            _ if *next < partition.start => Delivery::OutOfRange,
            0 => Delivery::End(partition.end),
            _ => Delivery::Records(&records),
        };
        if let Delivery::Records(records) = delivery {
            *next = records.offset(records.len() - 1) + 1;
            state.delivered_records += records.len();
        }
        drop(state);
        deliver(feed, delivery)
    }
}
