//! Making the live tasks stand still.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};

use super::{Engine, Tasks};

/// How long a replay may keep the tasks still between its steps. After that its coordinator may be dead.
const HOLD: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Pauses {
    /// Held while the live tasks read.
    reading: Mutex<()>,
    wanted: AtomicUsize,
    /// The attempt at a replay that keeps them still, and until when.
    hold: Mutex<Option<(u64, Instant)>>,
}

/// While it lives, the live tasks stand still.
pub struct Pause<'a>(&'a Pauses);

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.wanted.fetch_sub(1, SeqCst);
    }
}

impl Pauses {
    pub fn is_wanted(&self) -> bool {
        self.wanted.load(SeqCst) > 0 || self.holder().is_some()
    }

    /// The right to read, until a pause is wanted.
    pub fn read(&self) -> Option<MutexGuard<'_, ()>> {
        Some(self.reading.lock()).filter(|_| !self.is_wanted())
    }

    pub fn holder(&self) -> Option<u64> {
        self.hold.lock().filter(|(_, until)| Instant::now() < *until).map(|(attempt, _)| attempt)
    }

    pub fn release(&self) {
        *self.hold.lock() = None;
    }
}

impl Pause<'_> {
    /// Keeps the tasks still for a while longer.
    pub fn hold_for(self, attempt: u64) {
        *self.0.hold.lock() = Some((attempt, Instant::now() + HOLD));
    }
}

impl Engine {
    /// Returns with the `live` tasks committed.
    pub(super) fn pause(&self, live: &Tasks) -> Result<Pause<'_>> {
        // Most of the writing is done before anything has to wait for it.
        live.commit_all(false)?;
        self.pauses.wanted.fetch_add(1, SeqCst);
        let pause = Pause(&self.pauses);
        drop(self.pauses.reading.lock());
        live.commit_all(true).map(|()| pause)
    }
}
