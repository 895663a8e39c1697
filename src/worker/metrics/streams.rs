//! The streams' series. Their counts are stored with each partition, and move with it between workers.

use anyhow::Result;
use prometheus::{IntCounterVec, Opts};

use super::scrape::Gauges;
use crate::operator::stream::Counts;
use crate::query::StreamStatus;
use crate::time::SECOND;

const LABELS: [&str; 3] = ["stream", "topic", "partition"];

pub(super) fn add_to(gauges: &Gauges, stages: &[StreamStatus]) -> Result<()> {
    let labels = |at: &StreamStatus| [at.stream.clone(), at.topic.clone(), at.partition.to_string()];
    let counter = |name, help, count: fn(&Counts) -> u64| {
        let counters = IntCounterVec::new(Opts::new(name, help), &LABELS)?;
        stages.iter().for_each(|at| counters.with_label_values(&labels(at)).inc_by(count(&at.counts)));
        gauges.0.register(Box::new(counters))
    };
    counter("rekap_stream_records_total", "Rows and tombstones that a stream has written.", |own| own.records)?;
    counter("rekap_stream_late_events_total", "Events that came too late to be taken.", |own| own.late_events)?;
    counter("rekap_stream_late_versions_total", "Versions that came after events that they hold for.", |own| {
        own.late_versions
    })?;
    counter("rekap_stream_failures_total", "Failed expressions, and rows that were too large.", |own| own.failures)?;
    let watermarks = stages.iter().filter_map(|at| Some((labels(at), at.watermark_micros? as f64 / SECOND as f64)));
    gauges.add("rekap_stream_watermark_seconds", "How far event time has come, since 1970.", &LABELS, watermarks)
}
