//! `rekap status`.

use std::io::IsTerminal;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray};
use indicatif::{HumanCount, HumanDuration};

use super::site::Site;
use super::{Exit, print};
use crate::format::output::{self, printable};
use crate::operator::stream::Counts;
use crate::query::{PartitionStatus, SummaryStatus};
use crate::time::{self, Micros, Zone};
use crate::worker::{Overview, RecentReject, WorkerStatus};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// Of more partitions, only the worst are listed.
const LISTED_PARTITIONS: usize = 16;
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";

/// Shows how the pipeline stands: partitions, lag, summaries, builds, gaps and recent rejects
#[derive(Args)]
#[command(after_help = "Example:\n  rekap status --watch")]
pub struct Status {
    /// Print one JSON object, on one line
    #[arg(long)]
    json: bool,
    /// Show it again every second
    #[arg(long)]
    watch: bool,
}

impl Status {
    pub fn run(self, site: &Site) -> Result<Exit> {
        loop {
            let (overview, mut text) = (site.overview()?, Vec::new());
            if self.json {
                serde_json::to_writer(&mut text, &overview)?;
                text.push(b'\n');
            } else {
                text.extend(if self.watch && std::io::stdout().is_terminal() { CLEAR_SCREEN } else { b"" });
                write_text(overview, &mut text)?;
            }
            print(&text)?;
            if !self.watch {
                return Ok(Exit::Done);
            }
            std::thread::sleep(WATCH_INTERVAL);
        }
    }
}

fn write_text(overview: Overview, text: &mut Vec<u8>) -> Result<()> {
    let Overview { is_worker_running, mut status, replay, has_interrupted_replay, rejects, .. } = overview;
    let lag: i64 = status.partitions.iter().map(|at| at.lag_records).sum();
    let stalled: Vec<_> = status.partitions.iter().filter_map(|at| at.stalled.as_ref()).collect();
    let reading = match (stalled.len(), lag) {
        _ if overview.missing_partitions > 0 => format!("{} PARTITIONS CANNOT BE ASKED", overview.missing_partitions),
        (0, _) if status.log_error.is_some() => "the LOG IS UNREACHABLE, so the lag is unknown".to_owned(),
        (0, 0) => "caught up".to_owned(),
        (0, lag) => format!("{} records behind", HumanCount(lag as u64)),
        (stalled, _) => format!("STOPPED at a gap in {stalled} of {} partitions", status.partitions.len()),
    };
    let mut lines = vec![format!(
        "{}: {}, {reading}",
        status.pipeline,
        if is_worker_running { "running" } else { "no worker is running" }
    )];
    lines.extend(overview.resident_bytes.zip(overview.budget_bytes).map(|(resident, budget)| {
        let age = status.checkpoint_age_seconds();
        format!("memory {} of {}; checkpointed within {age:.0} s", ByteSize(resident), ByteSize(budget))
    }));
    lines.extend(status.log_error.iter().chain(&overview.faults).map(|fault| format!("fault: {fault}")));
    lines.extend(stalled.iter().map(|gap| format!("stopped: {gap}")));
    lines.extend(status.gaps.iter().map(|gap| format!("accepted gap: {gap}")));
    lines.extend(replay.map(|replay| {
        let left = replay
            .remaining_seconds
            .map(|seconds| format!(", {} left", HumanDuration(Duration::from_secs_f64(seconds))));
        format!(
            "replaying: {} of {} records{}",
            HumanCount(replay.done_records),
            HumanCount(replay.total_records),
            left.unwrap_or_default()
        )
    }));
    lines.extend(
        has_interrupted_replay
            .then(|| "a replay is unfinished; if it was interrupted, the same command resumes it".to_owned()),
    );
    lines.iter().for_each(|line| text.extend(format!("{}\n", printable(line)).bytes()));

    let worker = |worker: &WorkerStatus| {
        let memory = format!("{} of {}", ByteSize(worker.resident_bytes.unwrap_or(0)), ByteSize(worker.budget_bytes));
        let own = status.partitions.iter().filter(|at| at.worker == worker.url);
        let lag: i64 = own.map(|at| at.lag_records).sum();
        Some([worker.url.clone()?, worker.partitions.to_string(), lag.to_string(), memory])
    };
    write_table(
        "Workers",
        ["worker", "partitions", "lag", "memory"],
        overview.workers.iter().filter_map(worker),
        text,
    )?;

    let mut title = "Partitions".to_owned();
    if status.partitions.len() > LISTED_PARTITIONS {
        title = format!("Partitions: the {LISTED_PARTITIONS} furthest behind, of {}", status.partitions.len());
        status.partitions.sort_by_key(|at| (at.stalled.is_none(), -at.lag_records));
        status.partitions.truncate(LISTED_PARTITIONS);
    }
    let partition = |at: &PartitionStatus| {
        let waited = at.lag_seconds.map_or(String::new(), |seconds| format!("{seconds:.1} s"));
        let unread = format!("{:.0}%", 100.0 * at.unread_ratio());
        [
            format!("{}/{}", at.topic, at.partition),
            at.next_offset.to_string(),
            at.lag_records.to_string(),
            waited,
            unread,
        ]
    };
    write_table(
        &title,
        ["partition", "next offset", "lag", "waiting", "of the log unread"],
        status.partitions.iter().map(partition),
        text,
    )?;
    let summary = |build: &SummaryStatus| {
        let role = build.branch.as_ref().map_or(build.role.clone(), |branch| format!("branch {branch}"));
        let [from, to, seam] =
            [&build.covers_from, &build.covers_to, &build.seam].map(|time| time.clone().unwrap_or_default());
        [build.name.clone(), build.build.to_string(), role, from, to, seam, ByteSize(build.stored_bytes).to_string()]
    };
    write_table(
        "Summaries",
        ["summary", "build", "role", "from", "to", "seam", "size"],
        status.summaries.iter().map(summary),
        text,
    )?;
    let stream = |(name, (counts, watermark)): (&str, (Counts, Option<Micros>))| {
        let [records, events, versions] =
            [counts.records, counts.late_events, counts.late_versions].map(|count| count.to_string());
        [
            name.to_owned(),
            watermark.map(|time| time::display(time, Zone::UTC)).unwrap_or_default(),
            records,
            events,
            versions,
        ]
    };
    let names = ["stream", "watermark", "written", "late events", "late versions"];
    write_table("Streams", names, status.stream_totals().into_iter().map(stream), text)?;
    let reject = |RecentReject { topic, partition, reject }: &RecentReject| {
        let field = reject.field.clone().unwrap_or_else(|| "(record)".to_owned());
        [format!("{topic}/{partition}"), reject.offset.to_string(), field, reject.reason.chars().take(70).collect()]
    };
    write_table("Recent rejects", ["partition", "offset", "field", "reason"], rejects.iter().map(reject), text)
}

/// Nothing is written if there are no rows.
fn write_table<const N: usize>(
    title: &str,
    names: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    text: &mut Vec<u8>,
) -> Result<()> {
    let rows: Vec<_> = rows.collect();
    if rows.is_empty() {
        return Ok(());
    }
    let column = |(at, name)| {
        (name, Arc::new(StringArray::from_iter_values(rows.iter().map(|row: &[String; N]| &row[at]))) as ArrayRef)
    };
    text.extend(format!("\n{title}\n").bytes());
    output::table(&RecordBatch::try_from_iter(names.into_iter().enumerate().map(column))?, &[], text)
}
