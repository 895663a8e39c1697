//! Gathering how the tasks stand, without waiting for one that is busy.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Tasks;
use super::tasks::TaskId;
use crate::operator::{Reject, Task};
use crate::query::{self, CellSource, PartitionStatus, Status, SummaryStatus};
use crate::store::{BuildId, Catalog, Edition};
use crate::time::{self, Micros, SECOND};

/// For all busy tasks together: longer than a batch takes, and much shorter than a large checkpoint.
const TASKS_WAIT: Duration = Duration::from_millis(3);
const RECENT_REJECTS: usize = 5;

/// What each task last showed.
#[derive(Default)]
pub struct Glances(Mutex<BTreeMap<TaskId, Glance>>);

struct Glance {
    partition: PartitionStatus,
    waiting_since: Option<Micros>,
    checkpointed_at: Micros,
    gaps: Vec<String>,
    /// The event times that each build holds.
    held: Vec<(BuildId, Range<Micros>)>,
}

/// All that `rekap status` shows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Overview {
    pub is_worker_running: bool,
    #[serde(flatten)]
    pub status: Status,
    pub replay: Option<ReplayProgress>,
    /// Whether the same command would resume a replay that was interrupted.
    pub has_interrupted_replay: bool,
    pub rejects: Vec<RecentReject>,
    /// The worker's, against its budget.
    pub resident_bytes: Option<u64>,
    pub budget_bytes: Option<u64>,
    /// Failing metrics, and RocksDB's stalls and errors.
    pub faults: Vec<String>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ReplayProgress {
    pub done_records: u64,
    pub total_records: u64,
    pub remaining_seconds: Option<f64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RecentReject {
    pub topic: String,
    pub partition: i32,
    #[serde(flatten)]
    pub reject: Reject,
}

impl Glance {
    fn of(task: &Task, before: Option<&Glance>) -> Glance {
        let held = task.folds().map(|fold| {
            let progress = fold.progress();
            let from = progress.horizons.last().map_or(progress.oldest, |horizon| progress.oldest.max(*horizon));
            (fold.shelf().build, from..progress.newest.saturating_add(1))
        });
        let partition = PartitionStatus {
            topic: task.topic.clone(),
            partition: task.partition,
            start_offset: task.log_start,
            end_offset: task.next_offset() + task.lag(),
            next_offset: task.next_offset(),
            lag_records: task.lag(),
            lag_seconds: None,
            checkpoint_age_seconds: 0.0,
            memory_bytes: task.memory_bytes() as u64,
            stalled: task.stalled.clone(),
        };
        let checkpointed_at =
            task.checkpointed_at.or(before.map(|before| before.checkpointed_at)).unwrap_or_else(time::now);
        let gaps = task.ledgers().flat_map(|ledger| ledger.gaps.iter().cloned()).collect();
        Glance { partition, waiting_since: task.waiting_since(), checkpointed_at, gaps, held: held.collect() }
    }
}

impl Tasks {
    pub(super) fn gather_status(&self) -> Result<Status> {
        let (builds, mut glances) = (self.builds(), self.glances.0.lock());
        let deadline = Instant::now() + TASKS_WAIT;
        for (id, task) in self.all() {
            let task = if glances.contains_key(&id) { task.try_lock_until(deadline) } else { Some(task.lock()) };
            if let Some(task) = task {
                let glance = Glance::of(&task, glances.get(&id));
                glances.insert(id, glance);
            }
        }
        let (now, mut held) = (time::now(), BTreeMap::<BuildId, Range<Micros>>::new());
        for (build, times) in glances.values().flat_map(|glance| &glance.held).filter(|(_, times)| !times.is_empty()) {
            let all = held.entry(*build).or_insert(times.clone());
            *all = all.start.min(times.start)..all.end.max(times.end);
        }
        let seconds_since = |time: Micros| (now - time).max(0) as f64 / SECOND as f64;
        let partition = |glance: &Glance| PartitionStatus {
            lag_seconds: self.store.is_writable().then(|| glance.waiting_since.map_or(0.0, seconds_since)),
            checkpoint_age_seconds: seconds_since(glance.checkpointed_at),
            ..glance.partition.clone()
        };
        let summary = |(&id, build): (&BuildId, &crate::store::Build)| {
            let (summary, (role, branch, name)) = (builds.summary(id), role(&builds.catalog, id));
            let show = |time| time::display(time, summary.source.spelling.zone);
            let times =
                held.get(&id).map(|times| times.start.max(build.seam)..times.end).filter(|times| !times.is_empty());
            (!summary.is_index()).then(|| SummaryStatus {
                name: name.unwrap_or(&build.name).clone(),
                build: id,
                role: role.to_owned(),
                branch: branch.cloned(),
                source: summary.source.name.clone(),
                tilt: summary.tilt.to_string(),
                covers_from: times.as_ref().map(|times| show(times.start)),
                covers_to: times.map(|times| show(times.end - 1)),
                seam: (build.seam > Micros::MIN).then(|| show(build.seam)),
                stored_bytes: self.store.stored_bytes(id),
            })
        };
        let mut gaps: Vec<_> = glances.values().flat_map(|glance| glance.gaps.iter().cloned()).collect();
        gaps.sort();
        gaps.dedup();
        Ok(Status {
            pipeline: builds.view(None)?.pipeline.name.clone(),
            partitions: glances.values().map(partition).collect(),
            summaries: builds.catalog.builds.iter().filter_map(summary).collect(),
            gaps,
            log_error: self.log_error(),
        })
    }

    /// As of a stopped worker.
    pub fn overview(&self) -> Result<Overview> {
        let rejects = query::rejects(&self.builds().view(None)?, self)?;
        let mut latest: Vec<_> =
            rejects.chunk_by(|a, b| (&a.0, a.1) == (&b.0, b.1)).flat_map(|run| run.iter().rev().enumerate()).collect();
        latest.sort_by_key(|(age, _)| *age);
        let recent = |(_, (topic, partition, reject)): (usize, &(String, i32, Reject))| RecentReject {
            topic: topic.clone(),
            partition: *partition,
            reject: reject.clone(),
        };
        Ok(Overview {
            is_worker_running: false,
            status: self.gather_status()?,
            replay: None,
            resident_bytes: None,
            budget_bytes: None,
            faults: Vec::new(),
            has_interrupted_replay: self.store.catalog().staged.is_some(),
            rejects: latest.into_iter().take(RECENT_REJECTS).map(recent).collect(),
        })
    }
}

/// A build's role, its branch, and its name where it is current.
fn role(catalog: &Catalog, build: BuildId) -> (&'static str, Option<&String>, Option<&String>) {
    fn name_in(edition: &Edition, build: BuildId) -> Option<&String> {
        edition.builds.iter().find(|(_, current)| **current == build).map(|(name, _)| name)
    }
    if let Some(name) = catalog.live.as_ref().and_then(|live| name_in(live, build)) {
        ("live", None, Some(name))
    } else if let Some((branch, name)) =
        catalog.branches.iter().find_map(|(branch, edition)| Some((branch, name_in(edition, build)?)))
    {
        ("branch", Some(branch), Some(name))
    } else if catalog.reached_from(catalog.in_use()).contains(&build) {
        ("history", None, None)
    } else {
        ("retired", None, None)
    }
}
