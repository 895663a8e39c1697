//! How a pipeline stands. `rekap status`, the `system` tables and the metrics all show this.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::operator::stream::Counts;
use crate::store::BuildId;
use crate::time::Micros;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    pub pipeline: String,
    pub partitions: Vec<PartitionStatus>,
    /// Every build of a summary, live or not.
    pub summaries: Vec<SummaryStatus>,
    /// For each stage of a stream, each partition that it reads.
    pub streams: Vec<StreamStatus>,
    pub gaps: Vec<String>,
    /// Why the log cannot be reached, in which case the lags are as old as the last contact.
    pub log_error: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PartitionStatus {
    pub topic: String,
    pub partition: i32,
    /// The offsets that the log held when it was last seen.
    pub start_offset: Option<i64>,
    pub end_offset: i64,
    pub next_offset: i64,
    pub lag_records: i64,
    /// How long ago the oldest unread record was first seen, if a worker is running.
    pub lag_seconds: Option<f64>,
    pub checkpoint_age_seconds: f64,
    pub memory_bytes: u64,
    /// The gap that has stopped it.
    pub stalled: Option<String>,
    /// In a cluster, the address of the worker that has it.
    pub worker: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SummaryStatus {
    pub name: String,
    pub build: BuildId,
    /// `live`, `history`, `branch` or `retired`.
    pub role: String,
    pub branch: Option<String>,
    pub source: String,
    pub tilt: String,
    /// RFC 3339: the times of the events that it holds, and its seam.
    pub covers_from: Option<String>,
    pub covers_to: Option<String>,
    pub seam: Option<String>,
    pub stored_bytes: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StreamStatus {
    pub stream: String,
    pub topic: String,
    pub partition: i32,
    pub watermark_micros: Option<Micros>,
    pub counts: Counts,
}

impl Status {
    /// For each stream: what all its stages have counted, and its least watermark.
    pub fn stream_totals(&self) -> BTreeMap<&str, (Counts, Option<Micros>)> {
        let mut totals = BTreeMap::<_, (Counts, Option<Micros>)>::new();
        for stage in &self.streams {
            let (counts, watermark) = totals.entry(stage.stream.as_str()).or_default();
            *counts += stage.counts;
            *watermark = watermark.iter().chain(&stage.watermark_micros).min().copied();
        }
        totals
    }

    /// Since the least recent partition was last committed.
    pub fn checkpoint_age_seconds(&self) -> f64 {
        self.partitions.iter().map(|at| at.checkpoint_age_seconds).fold(0.0, f64::max)
    }
}

impl PartitionStatus {
    /// The share of what the log holds that is unread. At 1, the next deletion loses records.
    pub fn unread_ratio(&self) -> f64 {
        let held = self.end_offset - self.start_offset.unwrap_or(0);
        if self.lag_records == 0 { 0.0 } else { (self.lag_records as f64 / held.max(1) as f64).min(1.0) }
    }
}
