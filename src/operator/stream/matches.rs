//! Finding a pattern's matches among one key's recent events.

use std::collections::VecDeque;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::answers::{Answers, Row};
use super::gatherer::Bench;
use super::parcel::{Batch, Event};
use super::state::Kept;
use super::timers::Alarm;
use crate::pipeline::stream::{Operation, Outcome, Pattern};
use crate::time::Micros;

#[derive(Default, Serialize, Deserialize)]
pub struct Run {
    /// In order, each with a bit for each variable that it fits.
    pub events: VecDeque<(Event, u64)>,
    /// The first at which a match may still begin, and the first at which one could if an event came between the later
    /// ones. Those before that are for `PREV`.
    start: usize,
    floor: usize,
    /// The first and last times of written matches that lie ahead, and whose events are gone.
    ahead: Vec<(Micros, Micros)>,
    /// How many of the last have no bits yet. Between steps there are none.
    #[serde(skip)]
    pub unjudged: usize,
}

impl Kept for Run {
    fn is_empty(&self) -> bool {
        self.events.is_empty() && self.ahead.is_empty()
    }

    fn heap_bytes(&self) -> usize {
        self.events.capacity() * self.events.front().map_or(0, |(event, _)| event.bytes())
    }
}

impl Run {
    /// Makes room for an event at `time`, and gives the later ones, which went ahead while all partitions rested.
    /// It is an error, with that time, if one of them is in a match that the event could have changed.
    pub fn rewind(&mut self, time: Micros, within: Micros) -> Result<Vec<Event>, Micros> {
        let at = self.events.partition_point(|(event, _)| event.time <= time);
        let written = (at < self.floor).then(|| (self.events[at].0.time, self.events[self.floor - 1].0.time));
        if let Some((_, last)) =
            self.ahead.iter().chain(&written).find(|(first, last)| (first - within..=*last).contains(&time))
        {
            return Err(*last);
        } else if at == self.events.len() {
            return Ok(Vec::new());
        }
        self.ahead.extend(written);
        let later = self.events.drain(at..).skip(self.floor.saturating_sub(at)).map(|(event, _)| event).collect();
        self.floor = self.floor.min(at);
        self.start = self.floor;
        Ok(later)
    }

    fn trim(&mut self, pattern: &Pattern, settled: Micros) {
        self.ahead.retain(|(_, last)| *last >= settled);
        let too_old = self.events.partition_point(|(event, _)| event.time + pattern.within < settled);
        self.floor = self.floor.max(too_old.min(self.start));
        let unneeded = self.floor.saturating_sub(pattern.depth.max(1));
        self.events.drain(..unneeded);
        (self.start, self.floor) = (self.start - unneeded, self.floor - unneeded);
    }
}

/// Matches on their way out.
pub struct Matches<'a> {
    pub pattern: &'a Pattern,
    settled: Micros,
    pub answers: Answers<'a>,
    pub events: Batch,
    /// For each event: its match's cell, its variable, and the four marks that `Pattern` names.
    pub cells: Vec<u32>,
    pub variables: Vec<i64>,
    pub marks: [Vec<bool>; 4],
}

impl<'a> Matches<'a> {
    pub fn new(&Bench { stream, settled, .. }: &Bench<'a>) -> Result<Matches<'a>> {
        let Operation::Pattern(pattern, grouping) = &stream.operation else {
            bail!("this is a bug: there is no pattern")
        };
        let (events, cells, variables, marks) = Default::default();
        Ok(Matches { pattern, settled, answers: Answers::new(stream, grouping), events, cells, variables, marks })
    }

    fn add(&mut self, key: &[u8], run: &Run, variables: &[u8]) {
        let last = &run.events[run.start + variables.len() - 1].0;
        if last.is_past {
            return;
        }
        // A match that is still to come may have begun so much earlier.
        let trace = Some(last.trace(self.settled.saturating_sub(self.pattern.within)));
        let cell = self.answers.add(key, Row { trace, ..Row::default() });
        for (at, variable) in variables.iter().enumerate() {
            self.events.push(Some(&run.events[run.start + at].0));
            self.cells.push(cell);
            self.variables.push(i64::from(*variable));
            let (before, after) = (&variables[..at], &variables[at + 1..]);
            let marks = [
                !before.iter().rev().any(|own| own == variable),
                !after.contains(variable),
                before.is_empty(),
                after.is_empty(),
            ];
            self.marks.iter_mut().zip(marks).for_each(|(all, own)| all.push(own));
        }
    }

    /// Takes the matches that are settled, given that no more events are to come before `reached`. While all
    /// partitions rest, a match is taken as it stands. Gives the timer that the run needs next.
    pub fn take_from(&mut self, key: &[u8], run: &mut Run, reached: Micros) -> Option<(Alarm, Micros)> {
        let pattern = self.pattern;
        run.trim(pattern, self.settled);
        while run.start < run.events.len() {
            let deadline = run.events[run.start].0.time + pattern.within;
            let in_time = run.events.range(run.start..).take_while(|(event, _)| event.time <= deadline);
            let Outcome { best, is_open } = pattern.program.run(in_time.map(|(_, fits)| *fits));
            let is_over = run.events.back().is_some_and(|(last, _)| last.time > deadline)
                || (deadline < reached && reached < Micros::MAX);
            match best {
                Some(best) if !is_open || is_over || reached == Micros::MAX => {
                    self.add(key, run, &best);
                    run.start += if pattern.overlaps { 1 } else { best.len() };
                    run.floor = run.start;
                }
                None if !is_open || is_over => run.start += 1,
                _ => return Some((if reached == Micros::MAX { Alarm::Free } else { Alarm::Write }, deadline + 1)),
            }
        }
        let times =
            run.events.back().map(|(last, _)| last.time).into_iter().chain(run.ahead.iter().map(|(_, last)| *last));
        times.max().map(|last| (Alarm::Free, last + pattern.within + 1))
    }
}
