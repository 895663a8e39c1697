//! Where one partition's log has the events of some times, by the source's index.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Standing;
use super::time_rules::{Fit, TimeRules};
use crate::operator::{IndexRow, Task};
use crate::store::{BuildId, Store};
use crate::time::{HOUR, Micros, overlap};

#[derive(Clone, Serialize, Deserialize)]
pub struct Span {
    pub partition: i32,
    /// Both are in order, and no two of either overlap.
    pub times: Vec<Range<Micros>>,
    pub buckets: Vec<IndexRow>,
    /// Of the index.
    pub standing: Standing,
}

impl Span {
    pub fn of(task: &Task, index: BuildId, times: Vec<Range<Micros>>, store: &Store) -> Result<Span> {
        let (fold, times, mut buckets) = (task.fold(index), joined(times), BTreeMap::new());
        for wanted in &times {
            let is_wanted = |row: &IndexRow| !overlap(&row.times, wanted).is_empty();
            let hours =
                IndexRow::read(fold, IndexRow::HOURS, wanted.start.saturating_sub(2 * HOUR)..wanted.end, store)?;
            for hour in hours.into_iter().filter(is_wanted) {
                let has_minutes = fold.progress().horizons[IndexRow::MINUTES] <= hour.times.start;
                let rows = if has_minutes && overlap(&hour.times, wanted) != hour.times {
                    IndexRow::read(fold, IndexRow::MINUTES, hour.times, store)?
                } else {
                    vec![hour]
                };
                buckets.extend(rows.into_iter().filter(is_wanted).map(|row| (row.times.start, row)));
            }
        }
        let standing = Standing::of(task, index, index);
        Ok(Span { partition: task.partition, times, buckets: buckets.into_values().collect(), standing })
    }

    pub(super) fn keep_wanted(&mut self, rules: &TimeRules) -> Result<()> {
        let times: Vec<_> = self.buckets.iter().map(|bucket| bucket.times.clone()).collect();
        let mut fits = rules.fits(&times)?.into_iter();
        self.buckets.retain(|_| fits.next() != Some(Fit::Unwanted));
        Ok(())
    }

    pub(super) fn offsets(&self) -> Vec<Range<i64>> {
        joined(self.buckets.iter().map(|bucket| bucket.offsets.clone()).collect())
    }

    /// How many it takes to read.
    pub(super) fn records(&self) -> u64 {
        self.offsets().iter().map(|offsets| (offsets.end - offsets.start) as u64).sum()
    }
}

fn joined(mut ranges: Vec<Range<i64>>) -> Vec<Range<i64>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|later, earlier| {
        let touches = later.start <= earlier.end;
        earlier.end = if touches { earlier.end.max(later.end) } else { earlier.end };
        touches
    });
    ranges
}
