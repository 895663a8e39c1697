//! The text of `/metrics`. Gauges are made anew for each scrape, so a series goes when its subject does.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use prometheus::{GaugeVec, IntCounter, Opts, Registry, TextEncoder};

use crate::query::PartitionStatus;
use crate::worker::Engine;

pub(super) struct Gauges(pub Registry);

impl Gauges {
    /// Each series is its label values and its value.
    pub fn add<L: AsRef<[String]>>(
        &self,
        name: &str,
        help: &str,
        labels: &[&str],
        series: impl IntoIterator<Item = (L, f64)>,
    ) -> Result<()> {
        let gauges = GaugeVec::new(Opts::new(name, help), labels)?;
        for (values, value) in series {
            gauges.get_metric_with_label_values(values.as_ref())?.set(value);
        }
        Ok(self.0.register(Box::new(gauges))?)
    }

    /// Nothing is exported for `None`.
    fn one(&self, name: &str, help: &str, value: impl Into<Option<f64>>) -> Result<()> {
        self.add(name, help, &[], value.into().map(|value| ([], value)))
    }
}

impl Engine {
    pub fn scrape(&self) -> Result<String> {
        let all = self.everywhere(&|| false);
        let (status, pipeline) = (all.own_status(true)?, all.tasks.builds.view(None)?.pipeline);
        let gauges =
            Gauges(Registry::new_custom(None, Some(HashMap::from([("pipeline".to_owned(), pipeline.name.clone())])))?);
        gauges.add(
            "rekap_build_info",
            "The release, as a label.",
            &["version"],
            [([env!("CARGO_PKG_VERSION").to_owned()], 1.0)],
        )?;

        let by_partition = |name, help, value: fn(&PartitionStatus) -> f64| {
            let series = status.partitions.iter().map(|at| ([at.topic.clone(), at.partition.to_string()], value(at)));
            gauges.add(name, help, &["topic", "partition"], series)
        };
        by_partition("rekap_lag_records", "Offsets that have not been read yet.", |at| at.lag_records as f64)?;
        by_partition("rekap_lag_seconds", "How long ago the oldest unread record was first seen.", |at| {
            at.lag_seconds.unwrap_or(0.0)
        })?;
        by_partition(
            "rekap_retention_unread_ratio",
            "The unread share of the log; at 1 retention loses records.",
            PartitionStatus::unread_ratio,
        )?;
        by_partition("rekap_log_start_offset", "The oldest offset that the log holds.", |at| {
            at.start_offset.unwrap_or(0) as f64
        })?;
        by_partition("rekap_partition_stalled", "1 if a gap has stopped the partition.", |at| {
            f64::from(at.stalled.is_some())
        })?;
        gauges.one(
            "rekap_gaps_accepted",
            "Gaps that have been accepted, whose records are lost.",
            status.gaps.len() as f64,
        )?;
        gauges.one(
            "rekap_log_reachable",
            "0 if the last look at the log failed.",
            f64::from(status.log_error.is_none()),
        )?;
        gauges.one(
            "rekap_start_time_seconds",
            "When the worker started, since 1970.",
            (self.metrics.started_at / crate::time::SECOND) as f64,
        )?;
        gauges.one(
            "rekap_checkpoint_age_seconds",
            "Since the least recent partition was last committed.",
            status.checkpoint_age_seconds(),
        )?;
        gauges.one(
            "rekap_checkpoint_interval_seconds",
            "The checkpoint interval.",
            self.settings.checkpoint_interval.as_secs_f64(),
        )?;

        let restoring = self.cluster.as_ref().map_or(0, |cluster| cluster.holdings.restoring());
        let partitions = all.tasks.all_places().ok().map(|places| places.len() as f64);
        gauges.one("rekap_partitions", "The partitions of the whole pipeline.", partitions)?;
        gauges.one(
            "rekap_partitions_owned",
            "The partitions that this worker folds.",
            status.partitions.len() as f64,
        )?;
        gauges.one("rekap_partitions_restoring", "Those that it is reading from the changelog.", restoring as f64)?;
        self.cluster.iter().try_for_each(|cluster| cluster.metrics.add_to(&gauges.0))?;

        gauges.one("rekap_memory_budget_bytes", "The memory budget.", self.settings.budget.0 as f64)?;
        gauges.one(
            "rekap_memory_resident_bytes",
            "The memory that the process holds.",
            super::resident_bytes().map(|bytes| bytes as f64),
        )?;
        let cells: u64 = status.partitions.iter().map(|at| at.memory_bytes).sum();
        gauges.one("rekap_memory_cells_bytes", "The memory that live cells take.", cells as f64)?;
        let mut sizes = BTreeMap::new();
        status.summaries.iter().for_each(|build| {
            *sizes.entry([build.name.clone(), build.role.clone()]).or_default() += build.stored_bytes as f64
        });
        gauges.add("rekap_state_bytes", "About what a summary's builds take on disk.", &["summary", "role"], sizes)?;

        let health = self.store.health()?;
        gauges.one("rekap_rocksdb_stalled", "1 while RocksDB delays or stops writes.", f64::from(health.is_stalled))?;
        gauges.one(
            "rekap_rocksdb_pending_compaction_bytes",
            "What RocksDB has yet to compact.",
            health.pending_compaction_bytes as f64,
        )?;
        let errors = IntCounter::new("rekap_rocksdb_errors_total", "Failures of RocksDB's background work.")?;
        errors.inc_by(health.background_errors);
        gauges.0.register(Box::new(errors))?;

        let replay = self.metrics.replay();
        gauges.one("rekap_replay_running", "1 while a replay or a verification runs.", f64::from(replay.is_some()))?;
        gauges.one(
            "rekap_replay_records",
            "Records that the replay has to read.",
            replay.map(|at| at.total_records as f64),
        )?;
        gauges.one(
            "rekap_replay_done_records",
            "Records that the replay has read.",
            replay.map(|at| at.done_records as f64),
        )?;
        gauges.one(
            "rekap_replay_remaining_seconds",
            "The time left, at the rate so far.",
            replay.and_then(|at| at.remaining_seconds),
        )?;

        super::streams::add_to(&gauges, &status.streams)?;
        self.metrics.exported.add_to(&gauges, pipeline)?;
        let sources: Vec<_> = pipeline.sources.iter().map(|source| source.name.as_str()).collect();
        Ok(TextEncoder::new().encode_to_string(&self.metrics.gather(&gauges.0, &sources)?)?)
    }
}
