//! One thread: it reads its tasks' partitions, folds them, and commits them.

use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::drive::Drive;
use super::metrics::Trigger;
use super::tasks::SharedTask;
use crate::log::{Delivery, Feed, Reader};
use crate::operator::Tally;
use crate::time;

const READ_WAIT: Duration = Duration::from_millis(20);

/// A task, and the offset at which to leave it.
pub type Assignment = (SharedTask, i64);

struct Held {
    task: SharedTask,
    end: i64,
    memory_bytes: usize,
    is_followed: bool,
    is_finished: bool,
}

pub struct FoldThread<'a> {
    drive: &'a Drive<'a>,
    /// By feed.
    held: Vec<Held>,
    tally: Tally,
}

impl<'a> FoldThread<'a> {
    /// Returns when told to stop, or when no more assignments can come and all are finished.
    pub fn run(drive: &'a Drive<'a>, assignments: &Receiver<Assignment>) -> Result<Tally> {
        if drive.is_replay {
            yield_to_other_threads();
        }
        let mut reader = drive.engine.log.reader(drive.share(drive.engine.settings.budget.readers()))?;
        let (mut thread, mut last_checkpoint) =
            (FoldThread { drive, held: Vec::new(), tally: Tally::default() }, Instant::now());
        while !drive.should_stop() {
            match assignments.try_recv() {
                Ok(assignment) => {
                    thread.hold(assignment, &mut *reader)?;
                    continue;
                }
                Err(TryRecvError::Disconnected) if thread.held.iter().all(|held| held.is_finished) => break,
                Err(_) => reader.read(READ_WAIT, &mut |feed, delivery| thread.deliver(feed, delivery))?,
            }
            for feed in 0..thread.held.len() {
                if thread.held[feed].is_finished && std::mem::take(&mut thread.held[feed].is_followed) {
                    reader.stop(feed);
                    thread.checkpoint(feed, Trigger::End)?;
                }
            }
            if last_checkpoint.elapsed() >= drive.engine.settings.checkpoint_interval {
                (0..thread.held.len()).try_for_each(|feed| thread.checkpoint(feed, Trigger::Timer))?;
                drive.tasks.store.seal()?;
                last_checkpoint = Instant::now();
            }
        }
        (0..thread.held.len()).try_for_each(|feed| thread.checkpoint(feed, Trigger::End))?;
        Ok(thread.tally)
    }

    fn hold(&mut self, (shared, end): Assignment, reader: &mut dyn Reader) -> Result<()> {
        let task = shared.lock();
        let is_followed = task.stalled.is_none() && task.next_offset() < end;
        if is_followed {
            reader.follow(self.held.len(), &task.topic, task.partition, task.next_offset())?;
        }
        self.held.push(Held {
            task: shared.clone(),
            end,
            memory_bytes: task.memory_bytes(),
            is_followed,
            is_finished: !is_followed,
        });
        Ok(())
    }

    fn deliver(&mut self, feed: Feed, delivery: Delivery) -> Result<()> {
        let (held, drive) = (&mut self.held[feed], self.drive);
        let mut task = held.task.lock();
        match delivery {
            _ if held.is_finished || task.stalled.is_some() => {}
            Delivery::Records(records) => {
                task.apply(records, held.end, time::now(), &drive.tasks.store, |source, tally| {
                    self.tally += tally;
                    if !drive.is_replay {
                        drive.engine.metrics.count(&source.name, tally);
                    }
                })?
            }
            Delivery::End(offset) => task.reach(offset.min(held.end)),
            Delivery::OutOfRange => {
                task.stalled =
                    Some(format!("{}/{} no longer has offset {}", task.topic, task.partition, task.next_offset()));
            }
        }
        held.is_finished = task.stalled.is_some() || task.next_offset() >= held.end;
        held.memory_bytes = task.memory_bytes();
        drop(task);
        self.keep_to_budget()
    }

    fn keep_to_budget(&mut self) -> Result<()> {
        let budget = self.drive.share(self.drive.engine.settings.budget.cells());
        for _ in 0..self.held.len() {
            let sizes = self.held.iter().map(|held| held.memory_bytes);
            let (largest, feed) = sizes.clone().zip(0..).max().unwrap_or_default();
            // A checkpoint copies one task's cells, and a growing table its own.
            if sizes.sum::<usize>() + largest <= budget {
                break;
            }
            self.checkpoint(feed, Trigger::Memory)?;
        }
        Ok(())
    }

    fn checkpoint(&mut self, feed: Feed, trigger: Trigger) -> Result<()> {
        let (held, started) = (&mut self.held[feed], Instant::now());
        let mut task = held.task.lock();
        let bytes = task.checkpoint(time::now(), trigger != Trigger::Timer, &self.drive.tasks.store)?;
        held.memory_bytes = task.memory_bytes();
        self.drive.engine.metrics.checkpointed(trigger, bytes, started.elapsed());
        Ok(())
    }
}

/// On Linux a priority belongs to one thread, and passes to those that it starts, such as librdkafka's.
fn yield_to_other_threads() {
    #[cfg(target_os = "linux")]
    // SAFETY: this touches no memory. If it fails, the replay merely competes as an equal.
    unsafe {
        libc::setpriority(libc::PRIO_PROCESS, 0, 19);
    }
}
