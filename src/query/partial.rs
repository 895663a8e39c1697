//! One partition's part of an answer: its cells, merged in the order of their times and keys.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::cache::{Cache, Cached};
use super::cover::{Cover, Snapshot, Uncovered};
use super::merger::Merger;
use super::time_rules::TimeRules;
use super::{Purpose, Reading, Span};
use crate::operator::{Ledger, Progress, Task, saved_measures};
use crate::sql::Allowance;
use crate::store::keys::BUCKET_BYTES;
use crate::store::{BuildId, Entries, Store};
use crate::time::{MINUTE, Micros};

/// Buckets that end this long before the newest event seldom change again.
const SETTLED: Micros = 5 * MINUTE;
/// A bucket's cells are counted no further.
const COUNTED_CELLS: usize = 2048;

/// What a partition's part of a query is read from.
#[derive(Clone, Copy)]
pub struct Shelves<'a> {
    pub task: &'a Mutex<Task>,
    pub store: &'a Store,
    pub cache: &'a Cache,
    pub allowance: &'a Allowance,
}

/// How a partition stood when it was read.
#[derive(Clone, Serialize, Deserialize)]
pub struct Standing {
    pub progress: Progress,
    pub ledger: Ledger,
    pub stalled: Option<String>,
}

impl Standing {
    pub(super) fn of(task: &Task, build: BuildId, index: BuildId) -> Standing {
        let (progress, ledger) = (task.fold(build).progress().clone(), task.ledger(index).clone());
        Standing { progress, ledger, stalled: task.stalled.clone() }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Partial {
    pub rows: Rows,
    /// For each bucket that the query cuts, about what share of it is wanted.
    pub cut: Vec<(Rows, f64)>,
    pub standing: Standing,
    /// By level, how many buckets were read, and from when to when.
    pub levels: Vec<(usize, Range<Micros>)>,
    pub cells: u64,
    pub uncovered: Option<Uncovered>,
    pub edges: Option<Span>,
}

#[derive(Serialize, Deserialize)]
pub struct Rows(#[serde(with = "crate::format::ipc")] pub RecordBatch);

impl Partial {
    pub fn bytes(&self) -> usize {
        let columns = self.cut.iter().map(|(rows, _)| rows).chain([&self.rows]).flat_map(|rows| rows.0.columns());
        columns.map(|column| column.to_data().get_slice_memory_size().unwrap_or(0)).sum()
    }
}

/// Some buckets of a build, as they were at one moment.
pub(super) struct Chosen<'a> {
    pub snapshot: Snapshot<'a>,
    pub cover: Cover,
    pub unsaved: Entries,
    /// Of the cover's whole buckets.
    editions: Vec<u64>,
    pub partial: Partial,
}

/// What a cover is for.
pub(super) struct Wish<'a> {
    pub build: BuildId,
    pub index: BuildId,
    pub time: &'a TimeRules,
    pub window: &'a Range<Micros>,
    pub purpose: Purpose,
    pub measures: &'a [usize],
}

impl<'a> Shelves<'a> {
    /// Ingestion waits while the unsaved cells are copied, but seldom while the buckets are chosen.
    pub(super) fn choose(self, wish: Wish, empty: RecordBatch) -> Result<Chosen<'a>> {
        let cover_of = |snapshot: &mut Snapshot| wish.time.cover(snapshot, wish.window, wish.purpose, self.allowance);
        let mut snapshot = Snapshot::of(self.task.lock().fold(wish.build), self.store, self.cache);
        let mut cover = cover_of(&mut snapshot)?;
        let mut task = self.task.lock();
        if !snapshot.has_the_buckets_of(task.fold(wish.build)) {
            snapshot = Snapshot::of(task.fold(wish.build), self.store, self.cache);
            cover = cover_of(&mut snapshot)?;
        }
        let has_edges = wish.purpose == Purpose::WithEdges && !cover.gaps.is_empty();
        let edges = has_edges.then(|| Span::of(&task, wish.index, cover.gaps.clone(), self.store)).transpose()?;
        let (levels, uncovered) = (snapshot.levels_of(&cover), cover.uncovered.take());
        let standing = Standing::of(&task, wish.build, wish.index);
        let mut partial = Partial { rows: Rows(empty), cut: Vec::new(), standing, levels, cells: 0, uncovered, edges };
        if wish.purpose == Purpose::Count {
            partial.cells = cover.whole.len() as u64;
            cover.whole = cover.whole.get(cover.whole.len() / 2).into_iter().copied().collect();
        } else if partial.uncovered.is_some() && !has_edges {
            cover = Cover::default();
        }
        let (fold, wanted): (_, HashSet<_>) =
            (task.fold_mut(wish.build), cover.whole.iter().chain(&cover.cut).collect());
        let unsaved = fold.unsaved_cells(|level, start| wanted.contains(&(start, level)), wish.measures);
        let editions = fold.editions_of(&cover.whole);
        drop(task);
        self.allowance.take(unsaved.memory_bytes())?;
        Ok(Chosen { snapshot, cover, unsaved, editions, partial })
    }

    pub fn partial(self, reading: &Reading) -> Result<Partial> {
        let Reading { program, purpose, build, index, ref window, .. } = *reading;
        let measures = if purpose == Purpose::Count { &[][..] } else { &reading.measures };
        let wish = Wish { build, index, time: &program.time, window, purpose, measures };
        let mut chosen = self.choose(wish, RecordBatch::new_empty(program.schema.clone()))?;
        if purpose == Purpose::Count {
            chosen.partial.cells *=
                chosen.cover.whole.first().copied().map_or(Ok(0), |bucket| chosen.count_cells(bucket))?;
        } else {
            chosen.partial.rows = Rows(self.merge_whole(reading, &mut chosen)?);
            for bucket in chosen.cover.cut.clone() {
                let mut merger = Merger::new(reading, self.allowance)?;
                chosen.scan(bucket, |group, value| merger.add(bucket.0, group, value))?;
                let share = program.time.share_of(&chosen.snapshot.times_of(bucket))?;
                chosen.partial.cut.push((Rows(merger.finish()?), share));
            }
        }
        self.allowance.give_back(chosen.unsaved.memory_bytes());
        Ok(chosen.partial)
    }

    /// Saving and loading cells changes nothing, so the bits are the same whatever the cache has.
    fn merge_whole(self, reading: &Reading, chosen: &mut Chosen) -> Result<RecordBatch> {
        let (buckets, newest) = (chosen.cover.whole.clone(), chosen.partial.standing.progress.newest);
        let is_settled = |bucket| chosen.is_saved(bucket) && chosen.snapshot.times_of(bucket).end + SETTLED <= newest;
        let settled = buckets.iter().take_while(|bucket| is_settled(**bucket)).count();
        let outline = (&reading.program.outline, &reading.dimensions, &reading.measures, &chosen.editions[..settled]);
        let (key, mut merger) = (Cache::key(&outline), Merger::new(reading, self.allowance)?);
        let mut first = 0;
        if let Some(Cached::Merged(rows)) = self.cache.get(key) {
            if settled == buckets.len() {
                return Ok(rows);
            }
            merger.resume(&rows)?;
            first = settled;
        }
        let is_slim = |measure: &usize| !reading.summary.measures[*measure].kind.is_large();
        let needs_no_sketch = reading.measures.iter().all(is_slim) && self.cache.most_bytes > 0;
        for (position, &bucket) in buckets.iter().enumerate().skip(first) {
            if needs_no_sketch && chosen.is_saved(bucket) {
                self.scan_slim(reading, chosen, position, &mut merger)?;
            } else {
                chosen.scan(bucket, |group, value| merger.add(bucket.0, group, value))?;
            }
            if position + 1 == settled && settled > 1 && merger.bytes() < self.cache.most_bytes {
                self.cache.put(key, Cached::Merged(merger.rows()?));
            }
        }
        merger.finish()
    }

    fn scan_slim(self, reading: &Reading, chosen: &mut Chosen, position: usize, merger: &mut Merger) -> Result<()> {
        let (bucket, key) = (chosen.cover.whole[position], u128::from(chosen.editions[position]));
        if let Some(Cached::Slim(cells)) = self.cache.get(key) {
            return cells.iter().try_for_each(|(group, value)| merger.add(bucket.0, group, value));
        }
        let (measures, mut slim) = (&reading.summary.measures, Some(Entries::default()));
        chosen.scan(bucket, |group, value| {
            slim.take_if(|slim| slim.bytes() > self.cache.most_bytes / 8);
            if let Some(slim) = &mut slim {
                let saved = saved_measures(value, measures.len())?.into_iter().zip(measures);
                let kept = saved.map(|(saved, measure)| if measure.kind.is_large() { &[][..] } else { saved });
                slim.put(&[group], &kept.map(serde_bytes::Bytes::new).collect::<Vec<_>>());
            }
            merger.add(bucket.0, group, value)
        })?;
        slim.into_iter().for_each(|slim| self.cache.put(key, Cached::Slim(Arc::new(slim))));
        Ok(())
    }
}

impl Chosen<'_> {
    fn keys_of(&self, (start, level): (Micros, usize)) -> Range<Vec<u8>> {
        self.snapshot.shelf.buckets(level, start..start + 1)
    }

    fn is_saved(&self, bucket: (Micros, usize)) -> bool {
        self.unsaved.within(&self.keys_of(bucket)).next().is_none()
    }

    /// Visits each cell's group and value.
    pub fn scan(&mut self, bucket: (Micros, usize), mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        let keys = self.keys_of(bucket);
        self.snapshot.stored.scan(&keys, &self.unsaved, |key, value| visit(&key[BUCKET_BYTES..], value))
    }

    pub fn count_cells(&mut self, bucket: (Micros, usize)) -> Result<u64> {
        let mut count = 0;
        let scanned = self.scan(bucket, |_, _| {
            count += 1;
            anyhow::ensure!(count < COUNTED_CELLS, "there are enough");
            Ok(())
        });
        if count < COUNTED_CELLS { scanned.map(|()| count as u64) } else { Ok(count as u64) }
    }
}
