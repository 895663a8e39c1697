//! A task, as threads share it.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use parking_lot::Mutex;

use super::cluster::Lease;
use crate::log::Place;
use crate::operator::Task;

pub struct Slot {
    pub place: Place,
    pub(super) lease: Arc<Lease>,
    /// Held to fold or to commit. A commit lets go of the task itself, so that queries need not wait for Kafka.
    pub(super) turn: Mutex<()>,
    /// An offset that its last owner may have answered for, and until when queries wait for it to get there.
    pub(super) arrears: Option<(i64, Instant)>,
    task: Mutex<Task>,
    is_closed: AtomicBool,
}

impl Slot {
    pub(super) fn new(task: Task, lease: Arc<Lease>) -> Slot {
        let (place, task) = ((task.topic.clone(), task.partition), Mutex::new(task));
        Slot { place, lease, turn: Mutex::default(), arrears: None, task, is_closed: false.into() }
    }

    /// Whether it may fold and commit.
    pub(super) fn is_active(&self) -> bool {
        !self.is_closed() && self.lease.is_valid()
    }

    /// Whether the store may have moved on without it, so that what was read from it is void.
    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, SeqCst);
    }

    /// Whether an answer from it would go back on an earlier one.
    pub(super) fn is_in_arrears(&self) -> bool {
        self.arrears.is_some_and(|(offset, until)| Instant::now() < until && self.lock().next_offset() < offset)
    }
}

impl Deref for Slot {
    type Target = Mutex<Task>;

    fn deref(&self) -> &Mutex<Task> {
        &self.task
    }
}
