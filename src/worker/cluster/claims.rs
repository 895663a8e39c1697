//! Who has each partition, and how far it is committed. A claim is the note on the changelog's offset in
//! the consumer group, so only a member can make one.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::holdings::Phase;
use super::{Cluster, Fatal};
use crate::log::{Commits, Place};

const PROGRESS_NOTE: &str = "rekap";

/// How far a source's partition is committed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mark {
    pub next_offset: i64,
    /// Whether a gap has stopped it.
    pub is_stalled: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Claim {
    /// `None` once it has let go.
    pub worker: Option<String>,
    url: Option<String>,
    mark: Option<Mark>,
}

impl Cluster {
    /// The commit that claims a partition, or lets it go.
    pub(super) fn claim(
        &self,
        place: &Place,
        mark: Option<Mark>,
        offset: i64,
        is_kept: bool,
    ) -> (Place, (i64, String)) {
        let (worker, url) = (Some(self.instance.clone()), self.identity.url.clone());
        let claim = Claim { worker: worker.filter(|_| is_kept), url: url.filter(|_| is_kept), mark };
        (self.names.changelog_place(place), (offset, serde_json::json!(claim).to_string()))
    }

    /// Claims the partitions that have been restored, or lets go of those that are leaving.
    pub(super) fn announce(&self, phase: Phase) -> Result<()> {
        let leases = self.holdings.in_phase(|own| own == phase);
        let turns = self.holdings.turns(leases.iter().map(|(place, _)| place));
        let (_turns, mut commits): (Vec<_>, _) = (turns.iter().map(|turn| turn.lock()).collect(), Commits::new());
        for (place, lease) in &leases {
            let offset = self.store.stamp(place)?.map_or(0, |stamp| stamp.next_offset);
            self.holdings.update(place, lease, |holding| {
                commits.extend([self.claim(place, holding.mark.clone(), offset, phase != Phase::Leaving)])
            });
        }
        if !commits.is_empty() {
            self.group.commit(&commits)?;
            self.show_progress(leases.iter().map(|(place, _)| place));
        }
        leases.iter().for_each(|(place, lease)| self.holdings.advance(place, lease, Phase::Claimed));
        Ok(())
    }

    /// Commits the sources' own offsets, for Kafka's tools.
    pub(super) fn show_progress<'a>(&self, places: impl Iterator<Item = &'a Place>) {
        let held = self.holdings.all();
        let offset = |place: &Place| {
            Some((place.clone(), (held.get(place)?.mark.as_ref()?.next_offset, PROGRESS_NOTE.to_owned())))
        };
        let commits: Commits = places.filter_map(offset).collect();
        if !commits.is_empty() {
            self.group.commit_unchecked(&commits);
        }
    }

    /// Another program would lose its place in `source`, if it has a group of this name.
    pub(super) fn check_group_is_free(&self, source: &str, partitions: i32) -> Result<()> {
        let places: Vec<_> = (0..partitions).map(|partition| (source.to_owned(), partition)).collect();
        // A denial looks like silence here, and joining the group will name it.
        let (name, committed) = (&self.names.0, self.group.committed(&places).unwrap_or_default());
        ensure!(
            committed.values().all(|(_, note)| note == PROGRESS_NOTE),
            Fatal(format!(
                "another program reads {source} as the consumer group {name}; give the pipeline another name"
            ))
        );
        Ok(())
    }

    /// Whether a worker that has said where it listens may still be running.
    pub fn has_listening_member(&self, places: &[Place]) -> Result<bool> {
        Ok(self.addresses(places).iter().any(Result::is_ok) && self.group.has_others()?)
    }

    pub(super) fn read_claims(&self, places: &[Place]) -> Result<BTreeMap<Place, Claim>> {
        let asked: Vec<_> = places.iter().map(|place| self.names.changelog_place(place)).collect();
        let claim = |(place, (_, note)): (Place, (i64, String))| {
            Some((self.names.source_place(&place)?, serde_json::from_str(&note).ok()?))
        };
        let claims: BTreeMap<_, Claim> = self.group.committed(&asked)?.into_iter().filter_map(claim).collect();
        self.claims.lock().extend(claims.clone());
        Ok(claims)
    }

    /// Makes the next question go by the group's latest claims.
    pub fn forget_claims(&self) {
        self.claims.lock().clear();
    }

    /// For each of `places`, which this worker does not have, where to ask, or why there is nowhere.
    pub fn addresses(&self, places: &[Place]) -> Vec<Result<String, String>> {
        let is_known = |place| self.claims.lock().get(place).is_some_and(|claim: &Claim| claim.url.is_some());
        if let Some(Err(error)) = (!places.iter().all(is_known)).then(|| self.read_claims(places)) {
            return vec![Err(format!("{error:#}")); places.len()];
        }
        let claims = self.claims.lock();
        let address = |place| match claims.get(place).and_then(|claim| Some((claim.worker.as_ref()?, &claim.url))) {
            _ if self.holdings.all().contains_key(place) => Err("it is being restored".to_owned()),
            Some((worker, _)) if *worker == self.instance => Err("no worker has it".to_owned()),
            Some((worker, None)) => Err(format!("its worker, {worker}, was started without --listen")),
            Some((worker, url)) if *url == self.identity.url => {
                Err(format!("its worker, {worker}, has the same address as this one; give each its own --advertise"))
            }
            Some((_, Some(url))) => Ok(url.clone()),
            None => Err("no worker has it".to_owned()),
        };
        places.iter().map(address).collect()
    }

    /// Whether each partition is committed up to its end, whoever has it. It is an error if one never will be.
    pub fn has_reached(&self, mut ends: BTreeMap<&Place, &i64>) -> Result<bool> {
        let own = |place: &Place| self.holdings.all().get(place).and_then(|holding| holding.mark.clone());
        ends.retain(|place, end| own(place).is_none_or(|mark| mark.next_offset < **end));
        let places: Vec<Place> = ends.keys().copied().cloned().collect();
        let claims = if places.is_empty() { Ok(BTreeMap::new()) } else { self.read_claims(&places) };
        let claims = claims.inspect_err(|error| tracing::debug!("{error:#}")).unwrap_or_default();
        for ((name, partition), Claim { worker, mark, .. }) in &claims {
            let is_stuck = worker.is_some() && mark.as_ref().is_some_and(|mark| mark.is_stalled);
            ensure!(!is_stuck, "another worker has stopped at a gap in {name}/{partition}; see `rekap status`");
        }
        let committed = |place| claims.get(place).and_then(|claim: &Claim| Some(claim.mark.as_ref()?.next_offset));
        Ok(ends.into_iter().all(|(place, end)| committed(place) >= Some(*end)))
    }
}
