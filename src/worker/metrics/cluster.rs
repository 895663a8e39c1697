//! What a member of a cluster counts.

use anyhow::Result;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, exponential_buckets};

use crate::log::Rebalance;

const EVENTS: [&str; 3] = ["assigned", "revoked", "lost"];

pub struct ClusterMetrics {
    rebalances: IntCounterVec,
    pub commit_failures: IntCounter,
    pub changelog_bytes: IntCounter,
    pub restored_bytes: IntCounter,
    pub restore_seconds: Histogram,
}

impl ClusterMetrics {
    pub fn new() -> Result<ClusterMetrics> {
        let rebalances = Opts::new("rekap_rebalances_total", "Times that partitions came or went.");
        let rebalances = IntCounterVec::new(rebalances, &["event"])?;
        EVENTS.iter().for_each(|event| drop(rebalances.with_label_values(&[event])));
        let restores = HistogramOpts::new("rekap_restore_duration_seconds", "Time to restore some partitions.");
        Ok(ClusterMetrics {
            rebalances,
            commit_failures: IntCounter::new(
                "rekap_commit_failures_total",
                "Transactions that had to be tried again.",
            )?,
            changelog_bytes: IntCounter::new("rekap_changelog_bytes_total", "Committed to Kafka, before compression.")?,
            restored_bytes: IntCounter::new(
                "rekap_restored_bytes_total",
                "Read from changelogs, after decompression.",
            )?,
            restore_seconds: Histogram::with_opts(restores.buckets(exponential_buckets(0.01, 4.0, 10)?))?,
        })
    }

    pub fn rebalanced(&self, rebalance: &Rebalance) {
        let (event, is_news) = match rebalance {
            Rebalance::Assigned(places) => (EVENTS[0], !places.is_empty()),
            Rebalance::Revoked(places) => (EVENTS[1], !places.is_empty()),
            Rebalance::Lost => (EVENTS[2], true),
        };
        self.rebalances.with_label_values(&[event]).inc_by(u64::from(is_news));
    }

    pub(super) fn add_to(&self, registry: &Registry) -> Result<()> {
        for counter in [&self.commit_failures, &self.changelog_bytes, &self.restored_bytes] {
            registry.register(Box::new(counter.clone()))?;
        }
        registry.register(Box::new(self.rebalances.clone()))?;
        Ok(registry.register(Box::new(self.restore_seconds.clone()))?)
    }
}
