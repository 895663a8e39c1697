//! `MATCH_RECOGNIZE`: each key keeps its recent events, with the variables that each fits.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, bail};
use datafusion::arrow::array::{ArrayRef, BooleanArray, Int64Array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::nullif;
use serde::{Deserialize, Serialize};

use super::answers::{Answers, Row};
use super::gatherer::{Bench, Operator, STEP_TIMERS};
use super::inputs::Due;
use super::out::Out;
use super::parcel::{Batch, Event, Reader};
use super::state::{Kept, Saved, State};
use super::timers::Alarm;
use crate::operator::FoldPlan;
use crate::operator::events::NamedExpr;
use crate::packed::Packed;
use crate::pipeline::Stream;
use crate::pipeline::stream::{Grouping, Operation, Outcome, Pattern};
use crate::sql::{RowExpr, batch_of};
use crate::store::Store;
use crate::store::keys::Shelf;
use crate::time::Micros;

#[derive(Default, Serialize, Deserialize)]
struct Run {
    /// In order, each with a bit for each variable that it fits.
    events: VecDeque<(Event, u64)>,
    /// The first at which a match may still begin, and the first at which one could if an event came between the later
    /// ones. Those before that are for `PREV`.
    start: usize,
    floor: usize,
    /// How many of the last have no bits yet. Between steps there are none.
    #[serde(skip)]
    unjudged: usize,
}

impl Kept for Run {
    fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    fn heap_bytes(&self) -> usize {
        self.events.capacity() * self.events.front().map_or(0, |(event, _)| event.bytes())
    }
}

impl Run {
    /// Makes room for an event at `time`, and gives the later ones, which went ahead while all partitions rested.
    /// It is an error, with that time, if one of them is in a match that the event could have changed.
    fn rewind(&mut self, time: Micros, within: Micros) -> Result<Vec<Event>, Micros> {
        let at = self.events.partition_point(|(event, _)| event.time <= time);
        match self.events.get(at) {
            None => return Ok(Vec::new()),
            Some((later, _)) if at < self.floor && later.time <= time + within => return Err(later.time),
            Some(_) => {}
        }
        let later = self.events.drain(at..).skip(self.floor.saturating_sub(at)).map(|(event, _)| event).collect();
        self.floor = self.floor.min(at);
        self.start = self.floor;
        Ok(later)
    }

    fn trim(&mut self, pattern: &Pattern, settled: Micros) {
        let too_old = self.events.partition_point(|(event, _)| event.time + pattern.within < settled);
        self.floor = self.floor.max(too_old.min(self.start));
        let unneeded = self.floor.saturating_sub(pattern.depth.max(1));
        self.events.drain(..unneeded);
        (self.start, self.floor) = (self.start - unneeded, self.floor - unneeded);
    }
}

pub struct Matcher {
    conditions: Vec<NamedExpr>,
    measures: FoldPlan,
    reader: Reader,
    state: State<Run>,
}

/// Matches on their way out.
struct Matches<'a> {
    pattern: &'a Pattern,
    settled: Micros,
    answers: Answers<'a>,
    events: Batch,
    /// For each event: its match's cell, its variable, and the four marks that `Pattern` names.
    cells: Vec<u32>,
    variables: Vec<i64>,
    marks: [Vec<bool>; 4],
}

impl<'a> Matches<'a> {
    fn new(&Bench { stream, settled, .. }: &Bench<'a>) -> Result<Matches<'a>> {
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
    fn take_from(&mut self, key: &[u8], run: &mut Run, reached: Micros) -> Option<(Alarm, Micros)> {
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
        run.events.back().map(|(last, _)| (Alarm::Free, last.time + pattern.within + 1))
    }
}

impl Matcher {
    pub fn open(
        pattern: &Pattern,
        grouping: &Grouping,
        stream: &Stream,
        shelf: Shelf,
        store: &Store,
    ) -> Result<Matcher> {
        let named = |(condition, variable): (_, &String)| {
            Ok(NamedExpr::new(condition, &pattern.context)?.named(format!("DEFINE {variable}")))
        };
        Ok(Matcher {
            conditions: pattern.conditions.iter().zip(&pattern.program.variables).map(named).collect::<Result<_>>()?,
            measures: FoldPlan::new(0, grouping.summary.clone(), false)?,
            reader: Reader::new(&stream.source, &stream.used)?,
            state: State::open(shelf, 0, &[], store)?,
        })
    }

    /// The variables that each event fits. The `batches` are of the events, and then of those before each.
    fn judge(&mut self, batches: &[Batch], out: &mut Out) -> Result<Vec<u64>> {
        let (count, mut columns, mut flaws) = (batches[0].origins.len(), Vec::new(), Vec::new());
        for batch in batches {
            let events = batch.read(&mut self.reader)?;
            let is_missing = BooleanArray::new(!&events.usable, None);
            events.rows.columns().iter().try_for_each(|own| nullif(own, &is_missing).map(|own| columns.push(own)))?;
        }
        let (rows, mut fits) = (batch_of(columns, count)?, vec![0; count]);
        for (variable, condition) in self.conditions.iter().enumerate() {
            let holds = RowExpr::holds(&condition.evaluate(&rows, &BooleanBuffer::new_set(count), &mut flaws)?);
            holds.set_indices().for_each(|row| fits[row] |= 1 << variable);
        }
        out.fail_each(flaws, |row| batches[0].origins[row]);
        Ok(fits)
    }

    fn settle(&mut self, entry: u32, reached: Micros, matches: &mut Matches) -> Option<(Alarm, Micros)> {
        let key = self.state.key(entry).to_vec();
        self.state.change(entry, |run, _| matches.take_from(&key, run, reached))
    }

    fn write(
        &mut self,
        Matches { mut answers, events, cells, variables, marks, .. }: Matches,
        out: &mut Out,
    ) -> Result<()> {
        if answers.is_empty() {
            return Ok(());
        }
        let (count, mut flaws, mut columns) =
            (cells.len(), Vec::new(), events.read(&mut self.reader)?.rows.columns().to_vec());
        columns.push(Arc::new(Int64Array::from(variables)));
        columns.extend(marks.map(|marks| Arc::new(BooleanArray::from(marks)) as ArrayRef));
        let mut update = |measure: usize, values: &[ArrayRef], cells: &[Vec<u32>]| {
            answers.pool.columns[measure].update(values, &[&cells[0]])
        };
        self.measures.measure(
            &batch_of(columns, count)?,
            &BooleanBuffer::new_set(count),
            &[cells],
            &mut flaws,
            &mut update,
        )?;
        out.fail_each(flaws, |row| events.origins[row]);
        answers.append(out)
    }
}

impl Operator for Matcher {
    fn take_events(&mut self, keys: &Packed, events: Vec<Event>, bench: &mut Bench) -> Result<()> {
        let (mut matches, mut taken) = (Matches::new(bench)?, Vec::new());
        let mut batches = Vec::from_iter((0..=matches.pattern.depth).map(|_| Batch::default()));
        for (entry, event) in self.state.find(keys, bench.store)?.into_iter().zip(events) {
            match self.state.change(entry, |run, _| run.rewind(event.time, matches.pattern.within)) {
                Ok(later) if later.is_empty() => {}
                Ok(later) => {
                    bench.waiting.add(later.into_iter().map(|event| (self.state.key(entry), event)), bench.store)?
                }
                Err(closed) => {
                    bench.out.late(
                        bench.stream,
                        event.origin,
                        (event.time, closed),
                        event.record().value.unwrap_or_default(),
                    );
                    continue;
                }
            }
            let run = self.state.get(entry);
            let before = run
                .events
                .iter()
                .rev()
                .map(|(own, _)| own)
                .take_while(|own| own.time + matches.pattern.within >= event.time);
            let context = [&event].into_iter().chain(before).map(Some).chain(std::iter::repeat(None));
            batches.iter_mut().zip(context).for_each(|(batch, own)| batch.push(own));
            self.state.change(entry, |run, _| {
                run.events.push_back((event, 0));
                run.unjudged += 1;
            });
            taken.push(entry);
        }
        for (entry, fits) in taken.into_iter().zip(self.judge(&batches, bench.out)?) {
            self.state.change(entry, |run, _| {
                let at = run.events.len() - run.unjudged;
                (run.events[at].1, run.unjudged) = (fits, run.unjudged - 1);
            });
            let timer =
                (self.state.get(entry).unjudged == 0).then(|| self.settle(entry, Micros::MIN, &mut matches)).flatten();
            timer.into_iter().for_each(|(alarm, time)| self.state.arm(entry, alarm, time));
        }
        self.write(matches, bench.out)
    }

    fn step(&mut self, due: Due, bench: &mut Bench) -> Result<bool> {
        let (mut matches, mut done) = (Matches::new(bench)?, 0);
        for (alarm, until) in [(Alarm::Write, due.write), (Alarm::Free, due.free)] {
            while done < STEP_TIMERS
                && let Some(entry) = self.state.next_due(alarm, until, bench.store)?
            {
                match self.settle(entry, until, &mut matches) {
                    Some((Alarm::Free, time)) if time <= due.free && alarm == Alarm::Free => {
                        self.state.change(entry, |run, _| *run = Run::default())
                    }
                    // Looking at it again would only repeat this step.
                    Some((_, time)) if alarm == Alarm::Free => self.state.arm(entry, Alarm::Free, time),
                    timer => timer.into_iter().for_each(|(alarm, time)| self.state.arm(entry, alarm, time)),
                }
                done += 1;
            }
        }
        self.write(matches, bench.out).map(|()| done > 0)
    }

    fn state(&mut self) -> &mut dyn Saved {
        &mut self.state
    }
}
