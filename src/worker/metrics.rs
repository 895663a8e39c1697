//! What a worker tells Prometheus.

use std::time::{Duration, Instant};

use anyhow::Result;
use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry, TextEncoder};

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
}

impl Metrics {
    pub fn new() -> Result<Metrics> {
        let registry = Registry::new();
        let metrics = Metrics {
            read: IntCounterVec::new(
                Opts::new("rekap_records_read_total", "Records read from a source's topic."),
                &["source"],
            )?,
            outcomes: IntCounterVec::new(
                Opts::new("rekap_records_total", "Records read, by what became of them."),
                &["source", "outcome"],
            )?,
            bad_values: IntCounterVec::new(
                Opts::new("rekap_bad_values_total", "Values that could not be read and became NULL."),
                &["source"],
            )?,
            log_failures: IntCounter::new("rekap_log_failures_total", "Times that the log could not be reached.")?,
            checkpoint_seconds: HistogramVec::new(
                HistogramOpts::new("rekap_checkpoint_duration_seconds", "Time to commit one partition."),
                &["trigger"],
            )?,
            query_seconds: HistogramVec::new(
                HistogramOpts::new("rekap_query_duration_seconds", "Time to answer a query."),
                &["served"],
            )?,
            registry,
        };
        metrics.registry.register(Box::new(metrics.read.clone()))?;
        metrics.registry.register(Box::new(metrics.outcomes.clone()))?;
        metrics.registry.register(Box::new(metrics.bad_values.clone()))?;
        metrics.registry.register(Box::new(metrics.log_failures.clone()))?;
        metrics.registry.register(Box::new(metrics.checkpoint_seconds.clone()))?;
        metrics.registry.register(Box::new(metrics.query_seconds.clone()))?;
        Ok(metrics)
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

    pub(super) fn replayed(&self, _done: u64, _total: u64) {}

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
