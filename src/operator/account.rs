//! What became of a source's records in one partition. It is stored with the source's index.

use std::collections::VecDeque;
use std::ops::AddAssign;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::format::{Flaw, excerpt};
use crate::log::Record;
use crate::store::keys::Shelf;
use crate::store::{Entries, Store};

/// How many of a partition's latest rejects are kept.
const KEPT_REJECTS: usize = 1000;
const REJECT_MEMORY_BYTES: usize = 512;

/// Every record that is read has exactly one outcome.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// Folded into at least one cell, or given to a stream.
    pub applied: u64,
    /// Passed no summary's filter.
    pub filtered: u64,
    /// Older than every level of the summaries whose filter it passed.
    pub expired: u64,
    pub tombstones: u64,
    pub rejected: u64,
    /// Not an outcome: values, in records that were not rejected, that became NULL.
    pub bad_values: u64,
}

impl Tally {
    pub fn outcomes(&self) -> [(&'static str, u64); 5] {
        let Tally { applied, filtered, expired, tombstones, rejected, .. } = *self;
        [
            ("applied", applied),
            ("filtered", filtered),
            ("expired", expired),
            ("tombstone", tombstones),
            ("rejected", rejected),
        ]
    }

    pub fn read(&self) -> u64 {
        self.outcomes().iter().map(|(_, count)| count).sum()
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Tally) {
        self.applied += other.applied;
        self.filtered += other.filtered;
        self.expired += other.expired;
        self.tombstones += other.tombstones;
        self.rejected += other.rejected;
        self.bad_values += other.bad_values;
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    pub topic_id: String,
    /// The partition's end when it was last seen.
    pub known_end: i64,
    pub tally: Tally,
    /// Each accepted gap, described.
    pub gaps: Vec<String>,
}

/// A rejected record, or a bad value.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reject {
    pub offset: i64,
    pub field: Option<String>,
    pub reason: String,
    pub excerpt: String,
}

pub struct Account {
    pub ledger: Ledger,
    shelf: Shelf,
    saved: Option<Ledger>,
    unsaved_rejects: VecDeque<Reject>,
    /// Whether `unsaved_rejects` are all, rather than those after the stored ones.
    has_all_rejects: bool,
}

impl Account {
    pub(super) fn open(shelf: Shelf, new: &Ledger, store: &Store) -> Result<Account> {
        let saved: Option<Ledger> = store.get(&shelf.ledger())?;
        let ledger = saved.clone().unwrap_or_else(|| new.clone());
        Ok(Account { ledger, shelf, saved, unsaved_rejects: VecDeque::new(), has_all_rejects: false })
    }

    pub(super) fn record<'a>(&mut self, tally: Tally, flaws: &[Flaw], record_of_row: impl Fn(usize) -> Record<'a>) {
        self.ledger.tally += tally;
        for flaw in &flaws[flaws.len().saturating_sub(KEPT_REJECTS)..] {
            let Record { offset, value, .. } = record_of_row(flaw.row);
            let excerpt =
                if flaw.excerpt.is_empty() { excerpt(value.unwrap_or_default()) } else { flaw.excerpt.clone() };
            if self.unsaved_rejects.len() == KEPT_REJECTS {
                self.unsaved_rejects.pop_front();
            }
            self.unsaved_rejects.push_back(Reject {
                offset,
                field: flaw.field.clone(),
                reason: flaw.reason.clone(),
                excerpt,
            });
        }
    }

    /// The latest rejects, in the order that they were read.
    pub fn rejects(&self, store: &Store) -> Result<Vec<Reject>> {
        let stored = if self.has_all_rejects { None } else { store.get(&self.shelf.rejects())? };
        let mut rejects: Vec<Reject> = stored.unwrap_or_default();
        rejects.extend(self.unsaved_rejects.iter().cloned());
        Ok(rejects.split_off(rejects.len().saturating_sub(KEPT_REJECTS)))
    }

    /// Adds those that a replay has `found`, and that are not listed yet.
    pub fn add_rejects(&mut self, mut found: Vec<Reject>, store: &Store) -> Result<()> {
        let known = self.rejects(store)?;
        found.retain(|reject| !known.contains(reject));
        if found.is_empty() {
            return Ok(());
        }
        self.unsaved_rejects = known.into_iter().chain(found).collect();
        self.unsaved_rejects.make_contiguous().sort_by_key(|reject| reject.offset);
        self.unsaved_rejects.drain(..self.unsaved_rejects.len().saturating_sub(KEPT_REJECTS));
        self.has_all_rejects = true;
        Ok(())
    }

    pub(super) fn has_changed(&self) -> bool {
        self.has_all_rejects || self.saved.as_ref() != Some(&self.ledger)
    }

    pub(super) fn add_changes(&self, entries: &mut Entries, store: &Store) -> Result<()> {
        entries.put(&[&self.shelf.ledger()], &self.ledger);
        if self.has_all_rejects || !self.unsaved_rejects.is_empty() {
            entries.put(&[&self.shelf.rejects()], &self.rejects(store)?);
        }
        Ok(())
    }

    pub(super) fn mark_saved(&mut self) {
        (self.saved, self.unsaved_rejects, self.has_all_rejects) = (Some(self.ledger.clone()), VecDeque::new(), false);
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.unsaved_rejects.len() * REJECT_MEMORY_BYTES
    }
}
