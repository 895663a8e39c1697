//! A set of builds, as one task for each partition that they read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use parking_lot::{Mutex, RwLock};

use super::status::Glances;
use crate::log::Topic;
use crate::operator::{FoldPlan, LanePlan, Ledger, Reject, Task};
use crate::pipeline::Summary;
use crate::query::{self, Builds, CellSource, Partial, Reading, Status, Uncovered};
use crate::sql::QueryMemory;
use crate::store::{BuildId, Store};
use crate::time::{self, Micros};

/// A topic and a partition.
pub type TaskId = (String, i32);
pub type SharedTask = Arc<Mutex<Task>>;

pub struct Tasks {
    pub store: Arc<Store>,
    /// Why the log could not be reached when it was last tried.
    pub log_error: Mutex<Option<String>>,
    pub(super) glances: Glances,
    builds: Builds,
    lanes: BTreeMap<String, Vec<LanePlan>>,
    tasks: RwLock<BTreeMap<TaskId, SharedTask>>,
}

impl Tasks {
    /// Every build that folds, as of its last checkpoint.
    pub fn stored(store: Arc<Store>) -> Result<Tasks> {
        let builds = Builds::plan(store.catalog())?;
        let mut members = Vec::new();
        if builds.catalog.live.is_some() {
            let live = builds.view(None)?;
            members.extend(
                live.pipeline
                    .indexes_and_summaries()
                    .map(|summary| (live.edition.builds[&summary.name], summary.clone())),
            );
        }
        let current = members.len();
        let others = builds
            .catalog
            .builds
            .iter()
            .filter(|(id, build)| !build.is_dormant && members.iter().all(|(known, _)| known != *id));
        members.extend(others.map(|(&id, _)| (id, builds.summary(id).clone())).collect::<Vec<_>>());
        let tasks = Tasks::new(store, builds, members, current)?;
        for (topic, lanes) in &tasks.lanes {
            let (mut stored, mut partitions) = (tasks.store.cursor(), BTreeSet::new());
            for fold in lanes.iter().flat_map(|lane| &lane.folds) {
                partitions.extend(stored.partitions(fold.build)?);
            }
            for partition in partitions {
                tasks.open(topic, partition, &|_| 0, &Ledger::default())?;
            }
        }
        Ok(tasks)
    }

    /// No task is open yet. The first `current` members decide their records' outcomes, and keep their
    /// own sources; the others share a source's decoding where they can.
    pub fn new(
        store: Arc<Store>,
        builds: Builds,
        members: Vec<(BuildId, Arc<Summary>)>,
        current: usize,
    ) -> Result<Tasks> {
        let mut lanes = BTreeMap::<_, Vec<LanePlan>>::new();
        for (position, (build, summary)) in members.into_iter().enumerate() {
            let (lanes, is_current) = (lanes.entry(summary.source.topic.clone()).or_default(), position < current);
            let own = lanes
                .iter()
                .position(|lane| Arc::ptr_eq(&lane.source, &summary.source))
                .map(|lane| (lane, summary.clone()));
            let shared = || {
                lanes
                    .iter()
                    .enumerate()
                    .find_map(|(lane, plan)| Some((lane, Arc::new(summary.on(&plan.source).filter(|_| !is_current)?))))
            };
            let (lane, summary) = own.or_else(shared).unwrap_or((lanes.len(), summary));
            if lane == lanes.len() {
                lanes.push(LanePlan { source: summary.source.clone(), folds: Vec::new() });
            }
            lanes[lane].folds.push(Arc::new(FoldPlan::new(build, summary, is_current)?));
        }
        Ok(Tasks {
            store,
            log_error: Mutex::default(),
            glances: Glances::default(),
            builds,
            lanes,
            tasks: RwLock::default(),
        })
    }

    pub fn topics(&self) -> Vec<String> {
        self.lanes.keys().cloned().collect()
    }

    pub fn all(&self) -> Vec<(TaskId, SharedTask)> {
        self.tasks.read().iter().map(|(id, task)| (id.clone(), task.clone())).collect()
    }

    pub fn of_topic(&self, topic: &str) -> Vec<(i32, SharedTask)> {
        let partitions = (topic.to_owned(), 0)..=(topic.to_owned(), i32::MAX);
        self.tasks.read().range(partitions).map(|((_, partition), task)| (*partition, task.clone())).collect()
    }

    pub fn get(&self, topic: &str, partition: i32) -> Option<SharedTask> {
        self.tasks.read().get(&(topic.to_owned(), partition)).cloned()
    }

    /// Opens the partition's task, unless it is open. See [`Task::open`].
    pub fn open(
        &self,
        topic: &str,
        partition: i32,
        first_offset: &dyn Fn(BuildId) -> i64,
        ledger: &Ledger,
    ) -> Result<SharedTask> {
        if let Some(task) = self.get(topic, partition) {
            return Ok(task);
        }
        let task = Arc::new(Mutex::new(Task::open(&self.lanes[topic], partition, first_offset, ledger, &self.store)?));
        Ok(self.tasks.write().entry((topic.to_owned(), partition)).or_insert(task).clone())
    }

    /// Takes note of each partition's end. A new partition is read from offset 0, so that records it has
    /// already lost are a gap.
    pub fn see(&self, name: &str, topic: &Topic) -> Result<()> {
        for partition in 0..topic.partitions.len() as i32 {
            self.open(name, partition, &|_| 0, &Ledger::default())?.lock().see(topic, time::now());
        }
        Ok(())
    }

    /// Like `see`, for tasks that are not reading: those that face a gap are also stopped.
    pub fn survey(&self, name: &str, topic: &Topic) -> Result<()> {
        self.see(name, topic)?;
        for (_, task) in self.of_topic(name) {
            let mut task = task.lock();
            task.stalled = task.gap(topic);
        }
        Ok(())
    }

    pub fn checkpoint(&self, evict: bool) -> Result<()> {
        self.all().iter().try_for_each(|(_, task)| task.lock().checkpoint(time::now(), evict, &self.store).map(drop))
    }

    /// How many offsets have been read, and how many there are to read up to `ends`: counting from where
    /// each task's history begins, or else not counting what has been read.
    pub fn progress(&self, ends: &BTreeMap<TaskId, i64>, from_beginning: bool) -> (u64, u64) {
        let (mut done, mut total) = (0, 0);
        for ((topic, partition), &end) in ends {
            let Some(task) = self.get(topic, *partition) else { continue };
            let task = task.lock();
            let next = task.next_offset().min(end);
            let first =
                task.folds().map(|fold| fold.progress().first_offset).filter(|_| from_beginning).fold(next, i64::min);
            (done, total) = (done + (next - first) as u64, total + (end - first) as u64);
        }
        (done, total)
    }

    /// The first boundary of the build's coarsest level from which every partition holds it whole.
    pub fn held_from(&self, build: BuildId) -> Micros {
        let (entry, summary) = (&self.builds.catalog.builds[&build], self.builds.summary(build));
        let horizons = self.of_topic(&entry.topic).into_iter().filter_map(|(_, task)| {
            let progress = task.lock().fold(build).progress().clone();
            progress.horizons.last().copied().filter(|horizon| *horizon > progress.oldest)
        });
        horizons.fold(summary.first_whole_bucket(entry.seam), Micros::max)
    }

    fn task_for(&self, build: BuildId, partition: i32) -> SharedTask {
        self.get(&self.builds.catalog.builds[&build].topic, partition).expect("queries ask only the listed partitions")
    }
}

impl CellSource for Tasks {
    fn builds(&self) -> &Builds {
        &self.builds
    }

    fn status(&self) -> Result<Status> {
        self.gather_status()
    }

    fn log_error(&self) -> Option<String> {
        self.log_error.lock().clone()
    }

    fn partitions(&self, topic: &str) -> Vec<i32> {
        self.of_topic(topic).into_iter().map(|(partition, _)| partition).collect()
    }

    fn partial(&self, partition: i32, reading: &Reading, memory: &QueryMemory) -> Result<Result<Partial, Uncovered>> {
        query::partial(&self.task_for(reading.build, partition), &self.store, reading, memory)
    }

    fn rejects(&self, index: BuildId, partition: i32) -> Result<Vec<Reject>> {
        self.task_for(index, partition)
            .lock()
            .fold(index)
            .account()
            .map_or(Ok(Vec::new()), |account| account.rejects(&self.store))
    }
}
