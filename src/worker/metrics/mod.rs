//! What a worker counts as it goes. `scrape` adds what can be read off at any time.

mod cluster;
mod exported;
mod scrape;
mod streams;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
pub(super) use cluster::ClusterMetrics;
use parking_lot::Mutex;
use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry, exponential_buckets};

use super::status::ReplayProgress;
use crate::operator::Tally;
use crate::query::Served;
use crate::time::{self, Micros};

/// Why a checkpoint is taken.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Trigger {
    Timer,
    Memory,
    End,
    /// Of the streams' output alone.
    Output,
}

const TRIGGERS: [&str; 4] = ["timer", "memory", "end", "output"];
const SERVED: [&str; 4] = ["summary", "log", "estimate", "refused"];

pub struct Metrics {
    started_at: Micros,
    read: IntCounterVec,
    outcomes: IntCounterVec,
    bad_values: IntCounterVec,
    /// Those that the counters above have series for.
    sources: Mutex<BTreeSet<String>>,
    log_failures: IntCounter,
    checkpoint_seconds: HistogramVec,
    checkpoint_bytes: HistogramVec,
    query_seconds: HistogramVec,
    /// The running replay's progress, and when and where it began.
    replay: Mutex<Option<(ReplayProgress, Instant, u64)>>,
    exported: exported::Exported,
}

impl Metrics {
    pub fn new() -> Result<Metrics> {
        let counters = |name, help, labels: &[&str]| IntCounterVec::new(Opts::new(name, help), labels);
        let histogram = |name, help, least, label, values: &[&str]| -> Result<HistogramVec> {
            let histogram = HistogramVec::new(
                HistogramOpts::new(name, help).buckets(exponential_buckets(least, 4.0, 10)?),
                &[label],
            )?;
            // A series that is there from the start has a rate from its first event.
            values.iter().for_each(|value| drop(histogram.with_label_values(&[value])));
            Ok(histogram)
        };
        Ok(Metrics {
            started_at: time::now(),
            read: counters("rekap_records_read_total", "Records read from a source's topic.", &["source"])?,
            outcomes: counters("rekap_records_total", "Records read, by what became of them.", &["source", "outcome"])?,
            bad_values: counters("rekap_bad_values_total", "Values that became NULL.", &["source"])?,
            sources: Mutex::default(),
            log_failures: IntCounter::new("rekap_log_failures_total", "Failures to reach the log.")?,
            checkpoint_seconds: histogram(
                "rekap_checkpoint_duration_seconds",
                "Time to commit a partition.",
                0.00025,
                "trigger",
                &TRIGGERS,
            )?,
            checkpoint_bytes: histogram(
                "rekap_checkpoint_size_bytes",
                "What a partition's commit wrote.",
                1024.0,
                "trigger",
                &TRIGGERS,
            )?,
            query_seconds: histogram(
                "rekap_query_duration_seconds",
                "Time to answer a query.",
                0.00025,
                "served",
                &SERVED,
            )?,
            replay: Mutex::default(),
            exported: exported::Exported::default(),
        })
    }

    pub(super) fn count(&self, source: &str, tally: Tally) {
        // Held so that a scrape finds the outcomes adding up.
        let mut sources = self.sources.lock();
        if !sources.contains(source) {
            sources.insert(source.to_owned());
        }
        self.read.with_label_values(&[source]).inc_by(tally.read());
        self.bad_values.with_label_values(&[source]).inc_by(tally.bad_values);
        for (outcome, count) in tally.outcomes() {
            self.outcomes.with_label_values(&[source, outcome]).inc_by(count);
        }
    }

    pub(super) fn checkpointed(&self, trigger: Trigger, bytes: usize, took: Duration) {
        if bytes > 0 {
            self.checkpoint_seconds.with_label_values(&[TRIGGERS[trigger as usize]]).observe(took.as_secs_f64());
            self.checkpoint_bytes.with_label_values(&[TRIGGERS[trigger as usize]]).observe(bytes as f64);
        }
    }

    pub(super) fn replayed(&self, done_records: u64, total_records: u64) {
        let mut replay = self.replay.lock();
        let (began, done_before) = replay.map_or((Instant::now(), done_records), |(_, began, done)| (began, done));
        let rate = done_records.saturating_sub(done_before) as f64 / began.elapsed().as_secs_f64();
        let remaining_seconds = (rate > 0.0).then(|| total_records.saturating_sub(done_records) as f64 / rate);
        *replay = Some((ReplayProgress { done_records, total_records, remaining_seconds }, began, done_before));
    }

    pub(super) fn replay_ended(&self) {
        *self.replay.lock() = None;
    }

    pub(super) fn replay(&self) -> Option<ReplayProgress> {
        self.replay.lock().map(|(progress, ..)| progress)
    }

    /// A line for each of the pipeline's metrics that fails.
    pub(super) fn failures(&self) -> Vec<String> {
        self.exported.failures()
    }

    pub(super) fn log_failed(&self) {
        self.log_failures.inc();
    }

    pub(super) fn time_query(&self) -> impl FnOnce(Option<Served>) {
        let started = Instant::now();
        move |served| {
            self.query_seconds
                .with_label_values(&[SERVED[served.map_or(SERVED.len() - 1, |served| served as usize)]])
                .observe(started.elapsed().as_secs_f64())
        }
    }

    /// Everything in `registry` and all that has been counted, with series for exactly the `live` sources.
    fn gather(&self, registry: &Registry, live: &[&str]) -> Result<Vec<prometheus::proto::MetricFamily>> {
        live.iter().for_each(|source| self.count(source, Tally::default()));
        let mut sources = self.sources.lock();
        for gone in sources.extract_if(.., |source| !live.contains(&source.as_str())) {
            self.read.remove_label_values(&[&gone])?;
            self.bad_values.remove_label_values(&[&gone])?;
            Tally::default()
                .outcomes()
                .iter()
                .try_for_each(|(outcome, _)| self.outcomes.remove_label_values(&[gone.as_str(), outcome]))?;
        }
        for counters in [&self.read, &self.outcomes, &self.bad_values] {
            registry.register(Box::new(counters.clone()))?;
        }
        for histogram in [&self.checkpoint_seconds, &self.checkpoint_bytes, &self.query_seconds] {
            registry.register(Box::new(histogram.clone()))?;
        }
        registry.register(Box::new(self.log_failures.clone()))?;
        Ok(registry.gather())
    }
}

/// Only Linux tells it this way.
pub(super) fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
