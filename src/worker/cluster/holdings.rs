//! The partitions that the group has given to this worker.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::Mark;
use crate::log::Place;

const REJOIN_WAIT: Duration = Duration::from_secs(60);

/// The right to commit a partition, from one restore until the partition moves or its commits fail.
#[derive(Debug, Default)]
pub struct Lease {
    ends_at: Mutex<Option<Instant>>,
}

impl Lease {
    pub fn is_valid(&self) -> bool {
        self.ends_at.lock().is_none_or(|end| Instant::now() < end)
    }

    pub(super) fn end_within(&self, time: Duration) {
        let (mut ends_at, end) = (self.ends_at.lock(), Instant::now() + time);
        *ends_at = Some(ends_at.map_or(end, |sooner| sooner.min(end)));
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Restoring,
    /// The other workers have yet to be told.
    Restored,
    Claimed,
    Leaving,
}

pub(super) struct Holding {
    pub lease: Arc<Lease>,
    pub phase: Phase,
    /// As last committed.
    pub mark: Option<Mark>,
}

#[derive(Default)]
pub struct Holdings {
    held: Mutex<BTreeMap<Place, Holding>>,
    /// Held through a partition's commit or restore, so that the store takes them in the changelog's order.
    turns: Mutex<BTreeMap<Place, Arc<Mutex<()>>>>,
    /// Whether the group has taken this worker in, since it started or was last dropped.
    pub(super) is_member: AtomicBool,
    /// When a commit found that the group does not know this worker, if it has not been taken in since.
    ousted_at: Mutex<Option<Instant>>,
}

impl Holdings {
    pub(super) fn all(&self) -> MutexGuard<'_, BTreeMap<Place, Holding>> {
        self.held.lock()
    }

    pub(super) fn places(&self) -> Vec<Place> {
        self.held.lock().keys().cloned().collect()
    }

    pub(super) fn turns<'a>(&self, places: impl Iterator<Item = &'a Place>) -> Vec<Arc<Mutex<()>>> {
        let mut turns = self.turns.lock();
        places.map(|place| turns.entry(place.clone()).or_default().clone()).collect()
    }

    /// Of a partition that is ready to be folded.
    pub fn lease(&self, place: &Place) -> Option<Arc<Lease>> {
        let held = self.held.lock();
        let holding = held.get(place).filter(|holding| holding.phase != Phase::Restoring && holding.lease.is_valid());
        holding.map(|holding| holding.lease.clone())
    }

    pub(super) fn in_phase(&self, is_wanted: impl Fn(Phase) -> bool) -> Vec<(Place, Arc<Lease>)> {
        let held = self.held.lock();
        let wanted = held.iter().filter(|(_, holding)| is_wanted(holding.phase) && holding.lease.is_valid());
        wanted.map(|(place, holding)| (place.clone(), holding.lease.clone())).collect()
    }

    pub fn restored(&self) -> Vec<Place> {
        self.in_phase(|phase| phase != Phase::Restoring).into_iter().map(|(place, _)| place).collect()
    }

    pub fn restoring(&self) -> usize {
        self.in_phase(|phase| phase == Phase::Restoring).len()
    }

    pub fn is_handing_over(&self) -> bool {
        self.held.lock().values().any(|holding| holding.phase == Phase::Leaving)
    }

    /// Whether it is a member, and other workers can ask it about all that it has been given.
    pub fn are_ready(&self) -> bool {
        let is_ready = |holding: &Holding| matches!(holding.phase, Phase::Claimed | Phase::Leaving);
        self.may_claim() && self.held.lock().values().all(is_ready)
    }

    /// Changes a holding, unless its partition has moved since `lease` was given.
    pub(super) fn update(&self, place: &Place, lease: &Arc<Lease>, change: impl FnOnce(&mut Holding)) {
        self.held.lock().get_mut(place).filter(|holding| Arc::ptr_eq(&holding.lease, lease)).map(change);
    }

    pub(super) fn advance(&self, place: &Place, lease: &Arc<Lease>, to: Phase) {
        self.update(place, lease, |holding| {
            if holding.phase != Phase::Leaving {
                holding.phase = to;
            }
        });
    }

    /// The group's own word of that may be waiting behind a handover, which is waiting for the commit.
    pub(super) fn oust(&self, lease: &Lease) {
        let held = self.held.lock();
        if lease.is_valid() {
            *self.ousted_at.lock() = Some(Instant::now());
            held.values().for_each(|holding| holding.lease.end_within(Duration::ZERO));
        }
    }

    /// A claim that is made while it joins again would get this instance fenced for good.
    pub(super) fn may_claim(&self) -> bool {
        self.is_member.load(Relaxed) && self.ousted_at.lock().is_none_or(|ousted| ousted.elapsed() > REJOIN_WAIT)
    }

    pub(super) fn take(&self, places: impl IntoIterator<Item = Place>) {
        *self.ousted_at.lock() = None;
        let fresh = |place| (place, Holding { lease: Arc::default(), phase: Phase::Restoring, mark: None });
        self.held.lock().extend(places.into_iter().map(fresh));
    }

    /// Those whose commits have failed must be restored again, since the last one may have gone through.
    pub(super) fn renew(&self) {
        for holding in self.held.lock().values_mut() {
            if !holding.lease.is_valid() && holding.phase != Phase::Leaving {
                *holding = Holding { lease: Arc::default(), phase: Phase::Restoring, mark: None };
            }
        }
    }

    pub(super) fn give_up(&self, places: &[Place]) {
        let mut held = self.held.lock();
        places
            .iter()
            .filter_map(|place| held.remove(place))
            .for_each(|holding| holding.lease.end_within(Duration::ZERO));
    }
}
