//! `tumble` and `hop`. An event updates its pane, as long as the slide, and a window merges the panes that it has.
//! Long windows also keep panes of two coarser levels, so that they merge few.

use std::ops::Range;

use anyhow::{Context, Result};

use super::answers::{Answers, Row};
use super::gatherer::{Bench, Operator, STEP_TIMERS};
use super::inputs::Due;
use super::parcel::Rows;
use super::pieces::{Folder, Group};
use super::state::{Saved, State};
use super::timers::Alarm;
use crate::packed::Packed;
use crate::pipeline::stream::Grouping;
use crate::store::Store;
use crate::store::keys::{self, Shelf};
use crate::summary::NO_CELL;
use crate::time::{DAY, Micros, Width, Zone};

const MAX_PANES_OF_ONE_LEVEL: u32 = 24;

/// An entry's key is its level, its pane's start, and its group. A window is written by the entry of its last pane.
pub struct Panes {
    /// From fine to coarse.
    levels: Vec<Width>,
    panes: u32,
    zone: Zone,
    folder: Folder,
    state: State<Group>,
    /// Of the last window that was written: its times, and the level and start of the panes that make it.
    cover: (Range<Micros>, Vec<(u8, Micros)>),
}

fn push_key(keys: &mut Packed, level: u8, start: Micros, group: &[u8]) {
    keys.push_with(|key| {
        key.push(level);
        key.extend_from_slice(&keys::ordered(start));
        key.extend_from_slice(group);
    });
}

fn split_key(key: &[u8]) -> Result<(Micros, &[u8])> {
    let (start, group) = key.get(1..).and_then(<[u8]>::split_first_chunk).context("a stored key is damaged")?;
    Ok((keys::unordered(*start), group))
}

impl Panes {
    pub fn open(pane: Width, panes: u32, grouping: &Grouping, shelf: Shelf, store: &Store) -> Result<Panes> {
        let factor = (2..).find(|factor| factor * factor * factor >= i64::from(panes)).unwrap_or(2);
        let times = |count: i64| match pane {
            Width::Fixed(length) => Width::Fixed(length * count),
            Width::Months(months) => Width::Months(months * count),
        };
        let coarser = [factor, factor * factor].map(times).into_iter();
        let coarser = coarser.filter(|level| panes > MAX_PANES_OF_ONE_LEVEL && pane.divides(*level));
        Ok(Panes {
            levels: [pane].into_iter().chain(coarser).collect(),
            panes,
            zone: grouping.summary.source.spelling.zone,
            folder: Folder::new(grouping)?,
            state: State::open(shelf, 0, &grouping.summary.measures, store)?,
            cover: Default::default(),
        })
    }

    /// When no window needs a pane that begins at `start`. A change of clocks can lengthen a window.
    fn expiry(&self, start: Micros) -> Micros {
        start + self.levels[0].longest() * Micros::from(self.panes) + if self.zone == Zone::UTC { 0 } else { DAY }
    }

    fn cover_window(&mut self, end: Micros) {
        if self.cover.0.end == end && !self.cover.1.is_empty() {
            return;
        }
        let start = (0..self.panes).fold(end, |end, _| self.levels[0].bucket(end - 1, self.zone).start);
        let (mut at, mut panes) = (start, Vec::new());
        while at < end {
            let buckets =
                self.levels.iter().enumerate().map(|(level, width)| (level as u8, width.bucket(at, self.zone)));
            let fits = |(level, bucket): &(u8, Range<Micros>)| *level == 0 || (bucket.start == at && bucket.end <= end);
            let Some((level, bucket)) = buckets.rev().find(fits) else { break };
            panes.push((level, at));
            at = bucket.end;
        }
        self.cover = (start..end, panes);
    }

    /// Writes the window that ends with the entry's pane, and passes the turn on to the next that has changed.
    fn write(&mut self, entry: u32, answers: &mut Answers, store: &Store) -> Result<()> {
        let (start, group) = split_key(self.state.key(entry)).map(|(start, group)| (start, group.to_vec()))?;
        let (end, mut keys) = (self.levels[0].bucket(start, self.zone).end, Packed::default());
        let (left, before) = self.state.change(entry, |own, _| (std::mem::take(&mut own.left), own.written.pop()));
        self.cover_window(end);
        self.cover.1.iter().for_each(|&(level, start)| push_key(&mut keys, level, start, &group));
        if left > 1 {
            push_key(&mut keys, 0, end, &group);
        }
        let (entries, before) = (self.state.find(&keys, store)?, before.map(|(_, hash)| hash));
        let cell =
            answers.add(&group, Row { times: self.cover.0.clone(), entry: Some(entry), before, ..Row::default() });
        let (panes, next) = entries.split_at(self.cover.1.len());
        for piece in panes.iter().flat_map(|pane| &self.state.get(*pane).pieces) {
            answers.pool.merge(cell, &self.state.pool, piece.cell)?;
        }
        if let [next] = *next {
            self.state.change(next, |own, _| own.left = own.left.max(left - 1));
            self.state.arm(next, Alarm::Write, self.levels[0].bucket(end, self.zone).end);
        }
        self.state.arm(entry, Alarm::Free, self.expiry(start));
        Ok(())
    }
}

impl Operator for Panes {
    fn take_rows(&mut self, rows: &Rows, wanted: &[usize], bench: &mut Bench) -> Result<()> {
        let mut cells = vec![vec![NO_CELL; rows.times.len()]; self.levels.len()];
        for (level, cells) in cells.iter_mut().enumerate() {
            let (mut keys, mut panes, mut pane) = (Packed::default(), Vec::with_capacity(wanted.len()), 0..0);
            for &row in wanted {
                if !pane.contains(&rows.times[row]) {
                    pane = self.levels[level].bucket(rows.times[row], self.zone);
                }
                push_key(&mut keys, level as u8, pane.start, rows.keys.get(row));
                panes.push(pane.clone());
            }
            let windows = if level == 0 && !rows.are_past { self.panes } else { 0 };
            for ((entry, &row), pane) in self.state.find(&keys, bench.store)?.into_iter().zip(wanted).zip(panes) {
                cells[row] = self.state.change(entry, |group, pool| {
                    group.left = group.left.max(windows);
                    group.piece(rows.partition, pane.start, |_| true, pool).cell
                });
                let (alarm, time) =
                    if windows > 0 { (Alarm::Write, pane.end) } else { (Alarm::Free, self.expiry(pane.start)) };
                self.state.arm(entry, alarm, time);
            }
        }
        self.folder.fold(rows, &cells, &mut self.state, bench.out)
    }

    fn step(&mut self, due: Due, bench: &mut Bench) -> Result<bool> {
        let mut answers = Answers::of_window(bench.stream)?;
        while !answers.is_full()
            && let Some(entry) = self.state.next_due(Alarm::Write, due.write, bench.store)?
        {
            self.write(entry, &mut answers, bench.store)?;
        }
        if !answers.is_empty() {
            return answers.upsert(&mut self.state, bench.out).map(|()| true);
        }
        for done in 0..STEP_TIMERS {
            let Some(entry) = self.state.next_due(Alarm::Free, due.free, bench.store)? else { return Ok(done > 0) };
            self.state.change(entry, |group, pool| {
                group.written = Vec::new();
                group.free(|_| true, pool)
            })?;
        }
        Ok(true)
    }

    fn state(&mut self) -> &mut dyn Saved {
        &mut self.state
    }
}
