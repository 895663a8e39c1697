//! Covering a query's times with the coarsest buckets that will do.
//!
//! Only buckets that have cells are looked at, from the coarsest level down, so the choice depends on
//! the query and the events alone. A horizon can turn an answer into a refusal, but never changes it.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Purpose;
use super::cache::{Cache, Cached};
use super::time_rules::{Fit, TimeRules};
use crate::operator::{Fold, Progress};
use crate::pipeline::Summary;
use crate::sql::Allowance;
use crate::store::keys::Shelf;
use crate::store::{Cursor, Store};
use crate::time::{Micros, overlap};

/// Times that a build cannot answer for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Uncovered {
    pub times: Range<Micros>,
    /// The finest level that holds them, which is too coarse; `None` if all have expired.
    pub level: Option<usize>,
    pub horizons: Vec<Micros>,
}

/// Buckets are by start and level, in order.
#[derive(Default)]
pub struct Cover {
    pub whole: Vec<(Micros, usize)>,
    /// For a rough reading, those of which only a part is wanted.
    pub cut: Vec<(Micros, usize)>,
    /// The times that neither holds, and the first of those that was found.
    pub gaps: Vec<Range<Micros>>,
    pub uncovered: Option<Uncovered>,
}

/// Which buckets a fold had at one moment.
pub struct Snapshot<'a> {
    pub shelf: Shelf,
    pub stored: Cursor<'a>,
    cache: &'a Cache,
    summary: Arc<Summary>,
    progress: Progress,
    edition: u64,
    in_memory: Vec<(usize, Micros)>,
}

impl<'a> Snapshot<'a> {
    pub fn of(fold: &Fold, store: &'a Store, cache: &'a Cache) -> Snapshot<'a> {
        Snapshot {
            shelf: fold.shelf(),
            stored: store.cursor(),
            cache,
            summary: fold.plan().summary.clone(),
            progress: fold.progress().clone(),
            edition: fold.edition(),
            in_memory: fold.buckets_in_memory(),
        }
    }

    /// Whether `fold` has only gained events in the same buckets, and stored nothing.
    pub fn has_the_buckets_of(&self, fold: &Fold) -> bool {
        let (now, then) = (fold.progress(), &self.progress);
        (self.edition, &then.horizons, then.oldest) == (fold.edition(), &now.horizons, now.oldest)
            && self.in_memory.len() == fold.buckets_in_memory().len()
    }

    pub fn times_of(&self, (start, level): (Micros, usize)) -> Range<Micros> {
        self.summary.tilt.levels()[level].width.bucket(start, self.summary.source.spelling.zone)
    }

    /// By level, how many buckets it has, and from when to when.
    pub fn levels_of(&self, cover: &Cover) -> Vec<(usize, Range<Micros>)> {
        let mut levels = vec![(0, crate::time::NEVER); self.progress.horizons.len()];
        for &(start, level) in cover.whole.iter().chain(&cover.cut) {
            let (count, starts) = &mut levels[level];
            (*count, *starts) = (*count + 1, starts.start.min(start)..starts.end.max(start));
        }
        for (level, (_, times)) in levels.iter_mut().enumerate().filter(|(_, (count, _))| *count > 0) {
            times.end = self.times_of((times.end, level)).end;
        }
        levels
    }

    /// Those of a level that have cells and overlap `times`, in order.
    fn buckets(&mut self, level: usize, times: Range<Micros>) -> Result<Vec<Range<Micros>>> {
        let times = self.times_of((times.start, level)).start..times.end;
        let key = Cache::key(&("starts", self.edition, level, &times));
        let mut starts = match self.cache.get(key) {
            Some(Cached::Starts(starts)) => starts,
            _ => {
                let starts = self.stored.bucket_starts(self.shelf, level, times.clone())?;
                self.cache.put(key, Cached::Starts(starts.clone()));
                starts
            }
        };
        starts.extend(
            self.in_memory.iter().filter(|(own, start)| *own == level && times.contains(start)).map(|own| own.1),
        );
        starts.sort_unstable();
        starts.dedup();
        Ok(starts.into_iter().map(|start| self.times_of((start, level))).collect())
    }
}

impl TimeRules {
    /// The buckets that hold the wanted events within `window`.
    pub fn cover(
        &self,
        held: &mut Snapshot,
        window: &Range<Micros>,
        purpose: Purpose,
        allowance: &Allowance,
    ) -> Result<Cover> {
        let (Progress { horizons, oldest, .. }, mut cover) = (held.progress.clone(), Cover::default());
        let mut leave = |gap: Range<Micros>, times, level| {
            cover.gaps.push(overlap(&gap, &self.range));
            cover.uncovered.get_or_insert_with(|| Uncovered { times, level, horizons: horizons.clone() });
        };
        let expired = overlap(&(oldest..horizons[horizons.len() - 1]), window);
        if self.wants_any_of(expired.clone())? {
            leave(expired.clone(), expired, None);
        }
        let wanted = overlap(&overlap(&self.range, window), &(oldest..Micros::MAX));
        let (mut whole, mut cut, mut open) =
            (Vec::new(), Vec::new(), vec![horizons[horizons.len() - 1]..Micros::MAX; 1]);
        for level in (0..horizons.len()).rev() {
            let mut buckets = Vec::new();
            for span in open.drain(..).map(|span| overlap(&span, &wanted)).filter(|span| !span.is_empty()) {
                buckets.extend(held.buckets(level, span)?);
                allowance.check()?;
            }
            let finer_from = level.checked_sub(1).map_or(Micros::MAX, |finer| horizons[finer]);
            for (bucket, fit) in buckets.iter().zip(self.fits(&buckets)?).filter(|(_, fit)| *fit != Fit::Unwanted) {
                let is_within = overlap(bucket, window) == *bucket;
                if fit == Fit::Whole && is_within {
                    whole.push((bucket.start, level));
                    continue;
                }
                let too_coarse = overlap(&(bucket.start..finer_from.min(bucket.end)), window);
                if self.wants_any_of(too_coarse.clone())? {
                    if purpose == Purpose::Rough && is_within && self.can_cut(bucket)? {
                        cut.push((bucket.start, level));
                        continue;
                    }
                    leave(too_coarse, bucket.clone(), Some(level));
                }
                match open.last_mut() {
                    Some(last) if last.end == bucket.start && finer_from <= bucket.start => last.end = bucket.end,
                    _ => open.push(bucket.start.max(finer_from)..bucket.end),
                }
            }
        }
        whole.sort_unstable();
        cut.sort_unstable();
        Ok(Cover { whole, cut, ..cover })
    }
}
