//! What a worker tells Prometheus.

use std::time::{Duration, Instant};

use anyhow::Result;
use prometheus::core::Collector;
use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};

use crate::operator::Tally;
use crate::pipeline::Source;

/// Why a checkpoint is taken.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Trigger {
    Timer,
    Memory,
    End,
}

pub struct Metrics {
    registry: Registry,
    read: IntCounterVec,
    outcomes: IntCounterVec,
    bad_values: IntCounterVec,
    log_failures: IntCounter,
    checkpoint_seconds: HistogramVec,
    query_seconds: HistogramVec,
    replay_done: IntGauge,
    replay_total: IntGauge,
}

impl Metrics {
    pub fn new() -> Result<Metrics> {
        fn add<C: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<C>) -> Result<C> {
            let metric = metric?;
            Ok(registry.register(Box::new(metric.clone())).map(|()| metric)?)
        }
        let registry = Registry::new();
        let counters = |name, help, labels: &[&str]| add(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let seconds = |name, help, label| add(&registry, HistogramVec::new(HistogramOpts::new(name, help), &[label]));
        let gauge = |name, help| add(&registry, IntGauge::new(name, help));
        Ok(Metrics {
            read: counters("rekap_records_read_total", "Records read from a source's topic.", &["source"])?,
            outcomes: counters("rekap_records_total", "Records read, by what became of them.", &["source", "outcome"])?,
            bad_values: counters("rekap_bad_values_total", "Values that became NULL.", &["source"])?,
            log_failures: add(&registry, IntCounter::new("rekap_log_failures_total", "Failures to reach the log."))?,
            checkpoint_seconds: seconds("rekap_checkpoint_duration_seconds", "Time to commit a partition.", "trigger")?,
            query_seconds: seconds("rekap_query_duration_seconds", "Time to answer a query.", "served")?,
            replay_done: gauge("rekap_replay_done_records", "Records that the latest replay has read.")?,
            replay_total: gauge("rekap_replay_records", "Records that the latest replay has to read.")?,
            registry,
        })
    }

    pub(super) fn count(&self, source: &Source, tally: Tally, is_replay: bool) {
        if is_replay {
            return;
        }
        self.read.with_label_values(&[&source.name]).inc_by(tally.read());
        self.bad_values.with_label_values(&[&source.name]).inc_by(tally.bad_values);
        for (outcome, count) in tally.outcomes() {
            self.outcomes.with_label_values(&[source.name.as_str(), outcome]).inc_by(count);
        }
    }

    pub(super) fn checkpointed(&self, trigger: Trigger, bytes: usize, took: Duration) {
        if bytes > 0 {
            self.checkpoint_seconds
                .with_label_values(&[["timer", "memory", "end"][trigger as usize]])
                .observe(took.as_secs_f64());
        }
    }

    pub(super) fn replayed(&self, done: u64, total: u64) {
        self.replay_done.set(done as i64);
        self.replay_total.set(total as i64);
    }

    pub(super) fn log_failed(&self) {
        self.log_failures.inc();
    }

    pub(super) fn time_query<T>(&self) -> impl FnOnce(&Result<T>) {
        let started = Instant::now();
        move |answer| {
            let served = if answer.is_ok() { "summary" } else { "refused" };
            self.query_seconds.with_label_values(&[served]).observe(started.elapsed().as_secs_f64());
        }
    }

    pub fn render(&self) -> Result<String> {
        Ok(TextEncoder::new().encode_to_string(&self.registry.gather())?)
    }
}
