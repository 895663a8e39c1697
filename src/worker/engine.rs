//! The engine: a store, the log that it follows, and the live tasks between them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::{Mutex, MutexGuard, RwLock, RwLockWriteGuard};

use super::drive::{Drive, Ends};
use super::metrics::Metrics;
use super::{Budget, Stop, Tasks};
use crate::log::Log;
use crate::operator::Tally;
use crate::store::{Command, Store};

pub const GAP_ADVICE: &str = "To go on without those records, start the worker with `rekap run --accept-gap`";

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub threads: usize,
    pub budget: Budget,
    pub checkpoint_interval: Duration,
}

impl Default for Settings {
    fn default() -> Settings {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        Settings { threads, budget: Budget::DEFAULT, checkpoint_interval: Duration::from_secs(30) }
    }
}

pub struct Engine {
    pub store: Arc<Store>,
    pub log: Arc<dyn Log>,
    pub settings: Settings,
    pub metrics: Metrics,
    /// A query holds the read lock throughout, so that it sees one version of the catalog.
    pub(super) live: RwLock<Arc<Tasks>>,
    /// Held while the live tasks read.
    reading: Mutex<()>,
    wants_pause: AtomicBool,
    /// Held by the one order that may change the state.
    pub(super) ordered: Mutex<()>,
    pub(super) running_drives: AtomicUsize,
}

/// While it is held, the live tasks stand still and are checkpointed, and no query runs.
pub(super) struct Pause<'a> {
    engine: &'a Engine,
    pub tasks: RwLockWriteGuard<'a, Arc<Tasks>>,
    _reading: MutexGuard<'a, ()>,
}

impl Engine {
    pub fn new(store: Store, log: Arc<dyn Log>, settings: Settings) -> Result<Engine> {
        let store = Arc::new(store);
        let live = RwLock::new(Arc::new(Tasks::stored(store.clone())?));
        let (reading, wants_pause, ordered, running_drives) = Default::default();
        Ok(Engine {
            store,
            log,
            settings,
            metrics: Metrics::new()?,
            live,
            reading,
            wants_pause,
            ordered,
            running_drives,
        })
    }

    pub fn tasks(&self) -> Arc<Tasks> {
        self.live.read().clone()
    }

    /// Compares the live tasks with their topics, while none is reading, and stops those that face a
    /// gap unless that is accepted. Returns the partitions' ends.
    pub fn survey(&self, accept_gap: bool) -> Result<Ends> {
        let (tasks, mut ends) = (self.tasks(), Ends::new());
        for name in tasks.topics() {
            let topic = self.log.existing(&name)?;
            tasks.survey(&name, &topic)?;
            for (partition, task) in tasks.of_topic(&name) {
                let mut task = task.lock();
                if let Some(gap) = task.stalled.clone().filter(|_| accept_gap) {
                    tracing::warn!("accepting a gap: {gap}");
                    task.accept_gap(&gap, &topic);
                    task.checkpoint(crate::time::now(), false, &self.store)?;
                }
                ends.extend(
                    topic.partitions.get(partition as usize).map(|offsets| ((name.clone(), partition), offsets.end)),
                );
            }
        }
        Ok(ends)
    }

    pub fn gaps(&self) -> Vec<String> {
        self.tasks().all().iter().filter_map(|(_, task)| task.lock().stalled.clone()).collect()
    }

    /// Folds until `stop`, or until the `ends` if there are any, and checkpoints.
    pub fn run(&self, ends: Option<&Ends>, stop: Stop, tick: &mut dyn FnMut(&Tasks)) -> Result<Tally> {
        if ends.is_none() {
            self.gaps().iter().for_each(|gap| tracing::error!("{gap}. {GAP_ADVICE}"));
        }
        let mut tally = Tally::default();
        loop {
            let (tasks, reading) = (self.tasks(), self.reading.lock());
            // A pause may have changed the tasks between those two steps.
            if !self.live.try_read().is_some_and(|live| Arc::ptr_eq(&live, &tasks)) {
                continue;
            }
            let was_paused = AtomicBool::new(false);
            let pauses = || {
                was_paused.fetch_or(self.wants_pause.load(Relaxed), Relaxed);
                was_paused.load(Relaxed)
            };
            tally += Drive::new(self, &tasks, ends, false, &|| stop() || pauses()).run(&mut || tick(&tasks))?;
            if stop() || !was_paused.into_inner() {
                tasks.checkpoint(true)?;
                break;
            }
            drop(reading);
        }
        if ends.is_some() && !stop() && !self.gaps().is_empty() {
            self.survey(false)?;
            let gaps = self.gaps();
            ensure!(!gaps.is_empty(), "a partition could not be read for a while; run again");
            anyhow::bail!("reading has stopped at a gap: {}.\n{GAP_ADVICE}", gaps.join("; "));
        }
        Ok(tally)
    }

    pub(super) fn pause(&self) -> Result<Pause<'_>> {
        // Most of the writing is done before anything has to wait for it.
        self.tasks().checkpoint(false)?;
        let tasks = self.live.write();
        self.wants_pause.store(true, Relaxed);
        let pause = Pause { engine: self, tasks, _reading: self.reading.lock() };
        self.wants_pause.store(false, Relaxed);
        pause.tasks.checkpoint(false)?;
        Ok(pause)
    }
}

impl Pause<'_> {
    /// Changes the catalog, and the live tasks with it.
    pub fn apply(mut self, command: Command) -> Result<()> {
        let store = &self.engine.store;
        store.apply(command)?;
        let tasks = Tasks::stored(store.clone())?;
        for ((topic, partition), task) in tasks.all() {
            if let Some(before) = self.tasks.get(&topic, partition) {
                task.lock().succeed(&mut before.lock());
            }
        }
        *self.tasks = Arc::new(tasks);
        drop(self);
        store.sweep()
    }
}
