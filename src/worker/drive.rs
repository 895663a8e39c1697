//! Spreads tasks over threads, and watches their topics meanwhile.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::slot::Slot;
use super::thread::{Assignment, FoldThread};
use super::{Engine, Stop, Tasks};
use crate::log::{Log, Place, Topic};
use crate::operator::Tally;
use crate::sql::STACK_BYTES;

const TICK: Duration = Duration::from_millis(50);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// A run that has an end gives up on an unreachable log after this long. A worker waits for ever.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// For each task, the offset to read up to.
pub type Ends = BTreeMap<Place, i64>;

pub struct Drive<'a> {
    pub engine: &'a Engine,
    pub tasks: &'a Tasks,
    pub is_replay: bool,
    /// `None` follows the topics until stopped.
    pub ends: Option<&'a Ends>,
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
            // Each task that a thread has been given, with that thread.
            let (mut queues, mut assigned) =
                (Vec::<Sender<Assignment>>::new(), BTreeMap::<Place, (Arc<Slot>, usize)>::new());
            let (mut running, mut outcome, mut last_seen) = (0, Ok(Tally::default()), Instant::now());
            let mut seen_openings = None;
            loop {
                let openings = Some(self.tasks.openings.load(Relaxed));
                let may_take_more = seen_openings.is_none() || (self.ends.is_none() && !self.should_stop());
                let has_news = may_take_more && std::mem::replace(&mut seen_openings, openings) != openings;
                assigned.retain(|_, (slot, _)| slot.is_active());
                for (slot, end) in if has_news { self.unassigned(&assigned) } else { Vec::new() } {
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
                    let load = |thread: &usize| assigned.values().filter(|(_, own)| own == thread).count();
                    let thread = (0..queues.len()).min_by_key(load).unwrap_or(0);
                    // A thread that has failed takes no more, and its error is on its way.
                    let _ = queues[thread].send((slot.clone(), end));
                    assigned.insert(slot.place.clone(), (slot, thread));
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
                        last_seen = Instant::now();
                        self.tasks.log_errors.lock().remove(&name);
                        self.see(&name, topic.as_ref())
                    }
                    Ok(Event::Described(_, Err(error))) if self.ends.is_some() && last_seen.elapsed() > PATIENCE => {
                        Err(error)
                    }
                    Ok(Event::Described(name, Err(error))) => {
                        self.engine.metrics.log_failed();
                        self.tasks.log_errors.lock().insert(name, format!("{error:#}"));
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
    fn unassigned(&self, assigned: &BTreeMap<Place, (Arc<Slot>, usize)>) -> Vec<Assignment> {
        let end = |place: &Place| self.ends.map_or(Some(i64::MAX), |ends| ends.get(place).copied());
        let is_assigned = |slot: &Arc<Slot>| assigned.get(&slot.place).is_some_and(|(own, _)| Arc::ptr_eq(own, slot));
        let slots = self.tasks.all().into_iter().filter(|slot| slot.is_active() && !is_assigned(slot));
        let slots = slots.filter_map(|slot| end(&slot.place).map(|end| (slot, end)));
        let slots: Vec<_> = slots.filter(|(slot, end)| slot.lock().next_offset() < *end).collect();
        self.threads.fetch_max((assigned.len() + slots.len()).min(self.engine.settings.threads), Relaxed);
        slots
    }

    fn see(&self, name: &str, topic: Option<&Topic>) -> Result<()> {
        for slot in self.tasks.of_topic(name) {
            let (mut task, partition) = (slot.lock(), slot.place.1);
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
