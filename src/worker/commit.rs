//! The one place where checkpoints are committed.

use std::sync::Arc;

use anyhow::Result;

use super::Tasks;
use super::cluster::{Change, Mark};
use super::slot::Slot;
use crate::operator::Task;
use crate::store::{Checkpoint, Notes};
use crate::time;

/// Small checkpoints share a transaction, up to this size.
const TRANSACTION_BYTES: usize = 4 << 20;

pub(super) fn mark_of(task: &Task) -> Mark {
    Mark { next_offset: task.next_offset(), is_stalled: task.stalled.is_some() }
}

impl Tasks {
    /// Commits what has changed, and with `evict` frees the cells' memory. Returns the bytes written.
    pub fn commit(&self, slots: &[Arc<Slot>], evict: bool) -> Result<usize> {
        // Turns are always taken in this order.
        let (mut slots, mut total): (Vec<_>, _) = (slots.iter().filter(|_| self.store.is_writable()).collect(), 0);
        slots.sort_by_key(|slot| &slot.place);
        let mut slots = slots.into_iter().peekable();
        while slots.peek().is_some() {
            let (mut turns, mut batch, mut bytes) = (Vec::new(), Vec::new(), 0);
            while let Some(slot) = slots.next_if(|_| bytes < TRANSACTION_BYTES) {
                turns.push(slot.turn.lock());
                if slot.is_active() {
                    let mut task = slot.lock();
                    let checkpoint = task.changes(time::now(), &self.store)?;
                    bytes += checkpoint.bytes();
                    batch.push((&**slot, checkpoint, self.are_live.then(|| mark_of(&task))));
                }
            }
            self.save(&batch)?;
            for (slot, ..) in batch.iter().filter(|(slot, ..)| slot.is_active()) {
                slot.lock().mark_saved(time::now(), evict);
            }
            total += bytes;
        }
        Ok(total)
    }

    pub fn commit_all(&self, evict: bool) -> Result<()> {
        self.commit(&self.all(), evict).map(drop)
    }

    /// In a cluster, the checkpoint of a slot that ceases to be active may be left out.
    pub(super) fn save(&self, batch: &[(&Slot, Checkpoint, Option<Mark>)]) -> Result<()> {
        let Some(cluster) = &self.cluster else {
            return batch.iter().try_for_each(|(_, checkpoint, _)| self.store.commit(checkpoint, Notes::new()));
        };
        let changes = batch.iter().map(|(slot, checkpoint, mark)| Change {
            place: &slot.place,
            lease: &slot.lease,
            checkpoint,
            mark: mark.clone(),
        });
        cluster.commit(&changes.collect::<Vec<_>>())
    }
}
