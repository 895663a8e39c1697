//! A task: every fold over one partition of one topic.

use std::ops::Range;

use anyhow::Result;

use super::backlog::Backlog;
use super::lane::Lane;
use super::{Fold, LanePlan, Ledger, Tally};
use crate::log::{Records, Topic};
use crate::pipeline::Source;
use crate::store::{BuildId, Checkpoint, Store};
use crate::time::Micros;

pub struct Task {
    pub topic: String,
    pub partition: i32,
    /// Why the task reads no further, if a gap has stopped it.
    pub stalled: Option<String>,
    /// The oldest offset that the partition held when it was last seen.
    pub log_start: Option<i64>,
    pub checkpointed_at: Option<Micros>,
    backlog: Backlog,
    lanes: Vec<Lane>,
}

impl Task {
    /// A build without state for the partition begins at its `first_offset`, and an index with `ledger`.
    pub fn open(
        lanes: &[LanePlan],
        partition: i32,
        first_offset: &dyn Fn(BuildId) -> i64,
        ledger: &Ledger,
        store: &Store,
    ) -> Result<Task> {
        let topic = lanes[0].source.topic.clone();
        let lanes =
            lanes.iter().map(|plan| Lane::open(plan, partition, first_offset, ledger, store)).collect::<Result<_>>()?;
        Ok(Task {
            topic,
            partition,
            stalled: None,
            log_start: None,
            checkpointed_at: None,
            backlog: Backlog::default(),
            lanes,
        })
    }

    pub fn folds(&self) -> impl Iterator<Item = &Fold> {
        self.lanes.iter().flat_map(|lane| &lane.folds)
    }

    fn folds_mut(&mut self) -> impl Iterator<Item = &mut Fold> {
        self.lanes.iter_mut().flat_map(|lane| &mut lane.folds)
    }

    /// The build must be one of this task's.
    pub fn fold(&self, build: BuildId) -> &Fold {
        self.folds().find(|fold| fold.shelf().build == build).expect("a task has every build of its topic")
    }

    pub fn fold_mut(&mut self, build: BuildId) -> &mut Fold {
        self.folds_mut().find(|fold| fold.shelf().build == build).expect("a task has every build of its topic")
    }

    pub fn ledger(&self, index: BuildId) -> &Ledger {
        &self.fold(index).account().expect("an index has an account").ledger
    }

    pub fn ledgers(&self) -> impl Iterator<Item = &Ledger> {
        self.folds().filter_map(|fold| Some(&fold.account()?.ledger))
    }

    fn ledgers_mut(&mut self) -> impl Iterator<Item = &mut Ledger> {
        self.folds_mut().filter_map(|fold| Some(&mut fold.account_mut()?.ledger))
    }

    pub fn next_offset(&self) -> i64 {
        self.folds().map(|fold| fold.progress().next_offset).min().unwrap_or(i64::MAX)
    }

    /// How many offsets lie between here and the partition's end, when that was last seen.
    pub fn lag(&self) -> i64 {
        self.ledgers().map(|ledger| ledger.known_end - self.next_offset()).fold(0, i64::max)
    }

    /// When the oldest unread record was first seen.
    pub fn waiting_since(&self) -> Option<Micros> {
        self.backlog.waiting_since(self.next_offset())
    }

    /// Folds the records below `end`, and tells `count` what became of them in each source.
    /// After an error the task may be half updated, and must not be checkpointed.
    pub fn apply(
        &mut self,
        records: &Records,
        end: i64,
        now: Micros,
        store: &Store,
        mut count: impl FnMut(&Source, Tally),
    ) -> Result<()> {
        let below_end = records.count_below(end);
        for lane in &mut self.lanes {
            if let Some(tally) = lane.apply(records, below_end, now, store)? {
                count(&lane.source, tally);
            }
        }
        if below_end < records.len() {
            self.reach(end);
        }
        Ok(())
    }

    /// The partition has no further records below `offset`, only markers and holes.
    pub fn reach(&mut self, offset: i64) {
        self.folds_mut().for_each(|fold| fold.reach(offset));
    }

    /// Takes note of the partition's end. An index that has not met its topic before learns its identity.
    pub fn see(&mut self, topic: &Topic, now: Micros) {
        let Some(&Range { start, end }) = topic.partitions.get(self.partition as usize) else { return };
        if self.is_of(topic) {
            self.log_start = Some(start);
            self.backlog.see(end, self.next_offset(), now);
        }
        for ledger in self.ledgers_mut().filter(|ledger| ledger.topic_id.is_empty() || ledger.topic_id == topic.id) {
            ledger.topic_id.clone_from(&topic.id);
            ledger.known_end = end;
        }
    }

    /// Takes over what `before` knew of the partition and has not stored.
    pub fn succeed(&mut self, before: &mut Task) {
        (self.stalled, self.log_start, self.checkpointed_at) =
            (before.stalled.clone(), before.log_start, before.checkpointed_at);
        self.backlog = std::mem::take(&mut before.backlog);
    }

    pub fn is_of(&self, topic: &Topic) -> bool {
        self.ledgers().all(|ledger| ledger.topic_id.is_empty() || ledger.topic_id == topic.id)
    }

    /// What is wrong, if reading `topic` cannot go on from where it stopped. `topic` must have been
    /// described after the task last read, or a busy partition would seem to have shrunk.
    pub fn gap(&self, topic: &Topic) -> Option<String> {
        let (place, next) = (format!("{}/{}", self.topic, self.partition), self.next_offset());
        if !self.is_of(topic) {
            return Some(format!(
                "{place} was read up to offset {next}, but the topic has been made anew or is on another cluster"
            ));
        }
        let offsets = topic.partitions.get(self.partition as usize)?;
        if next < offsets.start {
            Some(format!("offsets {next} to {} of {place} were deleted before they were read", offsets.start - 1))
        } else {
            (next > offsets.end)
                .then(|| format!("{place} was read up to offset {next}, but has been cut back to {}", offsets.end))
        }
    }

    /// Records `gap`, and goes on from the nearest offset that `topic` has.
    pub fn accept_gap(&mut self, gap: &str, topic: &Topic) {
        let (offsets, is_anew) =
            (topic.partitions.get(self.partition as usize).cloned().unwrap_or(0..0), !self.is_of(topic));
        for fold in self.folds_mut() {
            fold.restart_at(if is_anew {
                offsets.start
            } else {
                fold.progress().next_offset.clamp(offsets.start, offsets.end)
            });
        }
        for ledger in self.ledgers_mut() {
            ledger.topic_id.clone_from(&topic.id);
            ledger.known_end = offsets.end;
            ledger.gaps.push(gap.to_owned());
        }
        self.stalled = None;
    }

    /// What has changed since the last checkpoint. Nothing may be folded until it has been stored.
    pub fn changes(&mut self, now: Micros, store: &Store) -> Result<Checkpoint> {
        self.folds_mut().for_each(|fold| fold.advance(0..0, now));
        let mut checkpoint = Checkpoint::default();
        self.folds().try_for_each(|fold| fold.add_changes(&mut checkpoint, store))?;
        Ok(checkpoint)
    }

    /// Its changes have been stored. With `evict` it frees the cells' memory.
    pub fn mark_saved(&mut self, now: Micros, evict: bool) {
        self.folds_mut().for_each(|fold| fold.mark_saved(evict));
        self.checkpointed_at = Some(now);
    }

    /// About what one record can add to its memory, if each of its cells is full and has to be loaded.
    pub fn most_bytes_per_record(&self) -> usize {
        self.folds().map(|fold| fold.plan().most_bytes_per_record).sum()
    }

    pub fn memory_bytes(&self) -> usize {
        self.folds().map(Fold::memory_bytes).sum()
    }
}
