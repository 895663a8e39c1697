//! Windows of a count of events, for each group within each source partition. One is written once it is full.

use anyhow::Result;

use super::answers::{Answers, Row};
use super::gatherer::{Bench, Operator};
use super::inputs::Due;
use super::parcel::Rows;
use super::pieces::{Folder, Group};
use super::state::{Saved, State};
use crate::log::Trace;
use crate::packed::Packed;
use crate::pipeline::stream::Grouping;
use crate::store::Store;
use crate::store::keys::Shelf;
use crate::summary::NO_CELL;
use crate::time::{Micros, NEVER};

pub struct Counts {
    pane: u32,
    panes: usize,
    folder: Folder,
    state: State<Group>,
}

impl Counts {
    pub fn open(pane: u32, panes: u32, grouping: &Grouping, shelf: Shelf, store: &Store) -> Result<Counts> {
        let state = State::open(shelf, 0, &grouping.summary.measures, store)?;
        Ok(Counts { pane, panes: panes as usize, folder: Folder::new(grouping)?, state })
    }
}

impl Operator for Counts {
    fn take_rows(&mut self, rows: &Rows, wanted: &[usize], bench: &mut Bench) -> Result<()> {
        let (mut keys, mut cells, mut full) = (Packed::default(), vec![NO_CELL; rows.times.len()], Vec::new());
        rows.keys
            .iter()
            .for_each(|group| keys.push_with(|key| key.extend(rows.partition.to_be_bytes().iter().chain(group))));
        let entries = self.state.find(&keys, bench.store)?;
        for &row in wanted {
            self.state.change(entries[row], |group, pool| {
                let has_room = group.left > 0;
                cells[row] = group.piece(rows.partition, rows.times[row], |_| has_room, pool).cell;
                group.left = if has_room { group.left } else { self.pane } - 1;
                full.extend((group.left == 0 && group.pieces.len() >= self.panes).then_some(row));
            });
        }
        self.folder.fold(rows, &[cells], &mut self.state, bench.out)?;
        let mut answers = Answers::of_window(bench.stream)?;
        for row in full {
            self.state.change(entries[row], |group, pool| {
                let pieces = &group.pieces[..self.panes];
                if !rows.are_past {
                    let times = pieces.iter().fold(NEVER, |all, own| all.start.min(own.first)..all.end.max(own.last));
                    let trace = Some(Trace {
                        origin: (rows.partition, rows.offsets[row]),
                        watermark: Micros::MIN,
                        before: None,
                    });
                    let cell = answers.add(rows.keys.get(row), Row { times, trace, ..Row::default() });
                    pieces.iter().try_for_each(|piece| answers.pool.merge(cell, pool, piece.cell))?;
                }
                pool.give_back(group.pieces.remove(0).cell)
            })?;
            if answers.is_full() {
                std::mem::replace(&mut answers, Answers::of_window(bench.stream)?)
                    .upsert(&mut self.state, bench.out)?;
            }
        }
        answers.upsert(&mut self.state, bench.out)
    }

    fn step(&mut self, _: Due, _: &mut Bench) -> Result<bool> {
        Ok(false)
    }

    fn state(&mut self) -> &mut dyn Saved {
        &mut self.state
    }
}
