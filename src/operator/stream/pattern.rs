//! `MATCH_RECOGNIZE`: each key keeps its recent events, with the variables that each fits.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{ArrayRef, BooleanArray, Int64Array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::nullif;

use super::gatherer::{Bench, Operator, STEP_TIMERS};
use super::inputs::Due;
use super::matches::{Matches, Run};
use super::out::Out;
use super::parcel::{Batch, Event, Reader};
use super::state::{Saved, State};
use super::timers::Alarm;
use crate::operator::FoldPlan;
use crate::operator::events::NamedExpr;
use crate::packed::Packed;
use crate::pipeline::Stream;
use crate::pipeline::stream::{Grouping, Pattern};
use crate::sql::{RowExpr, batch_of};
use crate::store::Store;
use crate::store::keys::Shelf;
use crate::time::Micros;

pub struct Matcher {
    conditions: Vec<NamedExpr>,
    measures: FoldPlan,
    reader: Reader,
    state: State<Run>,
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
        let (mut matches, mut taken, mut rewound) = (Matches::new(bench)?, Vec::new(), HashSet::new());
        let mut batches = Vec::from_iter((0..=matches.pattern.depth).map(|_| Batch::default()));
        for (entry, event) in self.state.find(keys, bench.store)?.into_iter().zip(events) {
            // It has to take its turn among those that were put back.
            if rewound.contains(&entry) {
                bench.waiting.add([(self.state.key(entry), event)].into_iter(), bench.store)?;
                continue;
            }
            match self.state.change(entry, |run, _| run.rewind(event.time, matches.pattern.within)) {
                Ok(later) if later.is_empty() => {}
                Ok(later) => {
                    bench.waiting.add(later.into_iter().map(|event| (self.state.key(entry), event)), bench.store)?;
                    rewound.insert(entry);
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
