//! `session`. An event joins a piece of its partition that is within the gap, and pieces are never merged in place:
//! a session is whichever of them form a chain when it is written.

use anyhow::Result;

use super::answers::{Answers, Row};
use super::gatherer::{Bench, Operator, STEP_TIMERS};
use super::inputs::Due;
use super::parcel::Rows;
use super::pieces::{Folder, Group, Piece};
use super::state::{Saved, State};
use super::timers::Alarm;
use crate::pipeline::stream::Grouping;
use crate::store::Store;
use crate::store::keys::Shelf;
use crate::summary::NO_CELL;
use crate::time::Micros;

pub struct Sessions {
    gap: Micros,
    folder: Folder,
    state: State<Group>,
    /// Of the group at hand: each session's first and last time, and whether it is unwritten.
    chains: Vec<(Micros, Micros, bool)>,
    key: Vec<u8>,
}

impl Sessions {
    pub fn open(gap: Micros, grouping: &Grouping, shelf: Shelf, store: &Store) -> Result<Sessions> {
        let state = State::open(shelf, 0, &grouping.summary.measures, store)?;
        Ok(Sessions { gap, folder: Folder::new(grouping)?, state, chains: Vec::new(), key: Vec::new() })
    }

    /// An event that is a whole gap after `last` still joins, and one that is not yet late can be a gap further back.
    fn timer(&self, last: Micros, is_unwritten: bool) -> (Alarm, Micros) {
        if is_unwritten { (Alarm::Write, last + self.gap + 1) } else { (Alarm::Free, last + 2 * self.gap + 1) }
    }

    fn chain(&mut self, entry: u32) {
        self.chains.clear();
        self.chains
            .extend(self.state.get(entry).pieces.iter().map(|piece| (piece.first, piece.last, piece.is_unwritten)));
        self.chains.sort_unstable();
        self.chains.dedup_by(|(first, last, is_unwritten), earlier| {
            let joins = *first <= earlier.1 + self.gap;
            if joins {
                (earlier.1, earlier.2) = (earlier.1.max(*last), earlier.2 | *is_unwritten);
            }
            joins
        });
    }

    /// Writes and frees those of a group's sessions that are due.
    fn settle(&mut self, entry: u32, due: Due, answers: &mut Answers) -> Result<()> {
        self.chain(entry);
        self.state.key(entry).clone_into(&mut self.key);
        let mut next = None::<(Alarm, Micros)>;
        for &(first, last, is_unwritten) in &self.chains {
            let (times, is_in) = (first..last + self.gap, |piece: &Piece| (first..=last).contains(&piece.first));
            let timer = match self.timer(last, is_unwritten) {
                (Alarm::Write, time) if time <= due.write => {
                    self.state.change(entry, |group, pool| {
                        let mut before = None;
                        for (start, hash) in group.written.extract_if(.., |(start, _)| (first..=last).contains(start)) {
                            if start == first {
                                before = Some(hash);
                            } else {
                                answers.add(
                                    &self.key,
                                    Row { times: start..start, before: Some(hash), is_void: true, ..Row::default() },
                                );
                            }
                        }
                        let cell = answers.add(&self.key, Row { times, entry: Some(entry), before, ..Row::default() });
                        group.pieces.iter_mut().filter(|piece| is_in(piece)).try_for_each(|piece| {
                            piece.is_unwritten = false;
                            answers.pool.merge(cell, pool, piece.cell)
                        })
                    })?;
                    self.timer(last, false)
                }
                (Alarm::Free, time) if time <= due.free => {
                    self.state.change(entry, |group, pool| {
                        group.written.retain(|(start, _)| *start != first);
                        group.free(is_in, pool)
                    })?;
                    continue;
                }
                timer => timer,
            };
            next = next.into_iter().chain([timer]).min();
        }
        next.into_iter().for_each(|(alarm, time)| self.state.arm(entry, alarm, time));
        Ok(())
    }
}

impl Operator for Sessions {
    fn take_rows(&mut self, rows: &Rows, wanted: &[usize], bench: &mut Bench) -> Result<()> {
        let (entries, mut cells) = (self.state.find(&rows.keys, bench.store)?, vec![NO_CELL; rows.times.len()]);
        for &row in wanted {
            let (entry, time) = (entries[row], rows.times[row]);
            let is_near = |piece: &Piece| (piece.first - self.gap..=piece.last + self.gap).contains(&time);
            cells[row] = self.state.change(entry, |group, pool| {
                let piece = group.piece(rows.partition, time, is_near, pool);
                piece.is_unwritten |= !rows.are_past;
                piece.cell
            });
            let (alarm, time) = self.timer(time, !rows.are_past);
            self.state.arm(entry, alarm, time);
        }
        self.folder.fold(rows, &[cells], &mut self.state, bench.out)
    }

    fn step(&mut self, due: Due, bench: &mut Bench) -> Result<bool> {
        // A group's row must be remembered before the group comes up again.
        for (alarm, until) in [(Alarm::Write, due.write), (Alarm::Free, due.free)] {
            let (mut answers, mut done) = (Answers::of_window(bench.stream)?, 0);
            while done < STEP_TIMERS
                && !answers.is_full()
                && let Some(entry) = self.state.next_due(alarm, until, bench.store)?
            {
                self.settle(entry, due, &mut answers)?;
                done += 1;
            }
            if done > 0 {
                return answers.upsert(&mut self.state, bench.out).map(|()| true);
            }
        }
        Ok(false)
    }

    fn state(&mut self) -> &mut dyn Saved {
        &mut self.state
    }
}
