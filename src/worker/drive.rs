//! Spreads tasks over threads, and watches their topics meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::tasks::TaskId;
use super::thread::{Assignment, FoldThread};
use super::{Engine, Stop, Tasks};
use crate::log::{Log, Topic};
use crate::operator::Tally;
use crate::sql::STACK_BYTES;

const TICK: Duration = Duration::from_millis(50);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// A run that has an end gives up on an unreachable log after this long. A worker waits for ever.
const PATIENCE: Duration = Duration::from_secs(20);

/// For each task, the offset to read up to.
pub type Ends = BTreeMap<TaskId, i64>;

pub struct Drive<'a> {
    pub engine: &'a Engine,
    pub tasks: &'a Tasks,
    pub is_replay: bool,
    /// `None` follows the topics until stopped.
    ends: Option<&'a Ends>,
    stop: Stop<'a>,
    has_failed: AtomicBool,
    threads: AtomicUsize,
}

enum Event {
    Described(String, Result<Option<Topic>>),
    ThreadEnded(Result<Tally>),
}

impl<'a> Drive<'a> {
    pub fn new(
        engine: &'a Engine,
        tasks: &'a Tasks,
        ends: Option<&'a Ends>,
        is_replay: bool,
        stop: Stop<'a>,
    ) -> Drive<'a> {
        Drive { engine, tasks, is_replay, ends, stop, has_failed: false.into(), threads: 1.into() }
    }

    pub fn should_stop(&self) -> bool {
        self.has_failed.load(Relaxed) || (self.stop)()
    }

    /// One thread's part of `bytes`.
    pub fn share(&self, bytes: usize) -> usize {
        bytes / self.engine.running_drives.load(Relaxed).max(1) / self.threads.load(Relaxed)
    }

    /// Returns with every task checkpointed, and says what became of the records that were read.
    pub fn run(&self, tick: &mut dyn FnMut()) -> Result<Tally> {
        let (events, inbox) = mpsc::channel();
        watch(self.engine.log.clone(), self.tasks.topics(), events.clone())?;
        self.engine.running_drives.fetch_add(1, Relaxed);
        let outcome = std::thread::scope(|scope| {
            let (mut queues, mut assigned) = (Vec::<Sender<Assignment>>::new(), BTreeSet::new());
            let (mut running, mut outcome, mut last_seen) = (0, Ok(Tally::default()), Instant::now());
            let mut may_have_new_tasks = true;
            loop {
                for (id, task, end) in
                    if std::mem::take(&mut may_have_new_tasks) { self.unassigned(&assigned) } else { Vec::new() }
                {
                    if queues.len() < self.threads.load(Relaxed) {
                        let ((queue, assignments), events) = (mpsc::channel(), events.clone());
                        let fold = move || {
                            let ended = catch_unwind(AssertUnwindSafe(|| FoldThread::run(self, &assignments)));
                            events.send(Event::ThreadEnded(
                                ended.unwrap_or_else(|_| Err(anyhow!("this is a bug: a thread failed"))),
                            ))
                        };
                        let thread =
                            std::thread::Builder::new().name(format!("fold-{}", queues.len())).stack_size(STACK_BYTES);
                        thread.spawn_scoped(scope, fold).inspect_err(|_| self.has_failed.store(true, Relaxed))?;
                        queues.push(queue);
                        running += 1;
                    }
                    // A thread that has failed takes no more, and its error is on its way.
                    let _ = queues[assigned.len() % queues.len()].send((task, end));
                    assigned.insert(id);
                }
                if self.ends.is_some() {
                    queues.clear();
                }
                if running == 0 && (self.ends.is_some() || self.should_stop()) {
                    return outcome;
                }
                let result = match inbox.recv_timeout(TICK) {
                    Ok(Event::ThreadEnded(ended)) => {
                        running -= 1;
                        ended.map(|tally| outcome.iter_mut().for_each(|total| *total += tally))
                    }
                    Ok(Event::Described(name, Ok(topic))) => {
                        (last_seen, may_have_new_tasks) = (Instant::now(), self.ends.is_none() && !self.should_stop());
                        *self.tasks.log_error.lock() = None;
                        self.see(&name, topic.as_ref())
                    }
                    Ok(Event::Described(_, Err(error))) if self.ends.is_some() && last_seen.elapsed() > PATIENCE => {
                        Err(error)
                    }
                    Ok(Event::Described(_, Err(error))) => {
                        self.engine.metrics.log_failed();
                        *self.tasks.log_error.lock() = Some(format!("{error:#}"));
                        tracing::warn!("{error:#}");
                        Ok(())
                    }
                    Err(_) => Ok(()),
                };
                if let Err(error) = result {
                    self.has_failed.store(true, Relaxed);
                    outcome = outcome.and(Err(error));
                }
                tick();
            }
        });
        self.engine.running_drives.fetch_sub(1, Relaxed);
        outcome
    }

    /// Also settles how many threads there are to be.
    fn unassigned(&self, assigned: &BTreeSet<TaskId>) -> Vec<(TaskId, super::tasks::SharedTask, i64)> {
        let end = |id: &TaskId| self.ends.map_or(Some(i64::MAX), |ends| ends.get(id).copied());
        let tasks = self.tasks.all().into_iter().filter(|(id, _)| !assigned.contains(id));
        let tasks = tasks
            .filter_map(|(id, task)| Some((end(&id)?, id, task)))
            .filter(|(end, _, task)| task.lock().next_offset() < *end);
        let tasks: Vec<_> = tasks.map(|(end, id, task)| (id, task, end)).collect();
        self.threads.store((assigned.len() + tasks.len()).clamp(1, self.engine.settings.threads), Relaxed);
        tasks
    }

    fn see(&self, name: &str, topic: Option<&Topic>) -> Result<()> {
        for (partition, task) in self.tasks.of_topic(name) {
            let mut task = task.lock();
            // While a task reads, it is ahead of any description, so only the topic's identity counts.
            let gap = match topic {
                None => Some(format!(
                    "{name}/{partition} was read up to offset {}, but the topic has been deleted",
                    task.next_offset()
                )),
                Some(topic) if task.stalled.is_some() || !task.is_of(topic) => task.gap(topic),
                Some(_) => None,
            };
            if let Some(gap) = gap.filter(|gap| task.stalled.as_ref() != Some(gap)) {
                if !self.is_replay {
                    tracing::error!("{gap}. {}", super::engine::GAP_ADVICE);
                }
                task.stalled = Some(gap);
            }
        }
        topic.filter(|_| !self.is_replay).map_or(Ok(()), |topic| self.tasks.see(name, topic))
    }
}

/// On a thread that nothing waits for, since asking a dead broker takes a while.
fn watch(log: Arc<dyn Log>, topics: Vec<String>, events: Sender<Event>) -> Result<()> {
    let log = Arc::downgrade(&log);
    let watch = move || -> Option<()> {
        loop {
            std::thread::sleep(WATCH_INTERVAL);
            for topic in &topics {
                events.send(Event::Described(topic.clone(), log.upgrade()?.describe(topic))).ok()?;
            }
        }
    };
    Ok(std::thread::Builder::new().name("watch".to_owned()).spawn(watch).map(drop)?)
}
