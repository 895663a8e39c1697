//! Rule 3, from whole buckets: any part of a bucket that the range cuts may belong to the answer, and the
//! bounds allow for every such part.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use datafusion::arrow::array::{Array, AsArray, LargeBinaryArray, ListArray, StructArray};
use datafusion::arrow::compute::concat_batches;
use datafusion::common::ScalarValue;

use super::Partial;
use super::matching::Match;
use super::rewrite::Estimator;
use crate::sql::{self, Judge};
use crate::summary::{Column, Question, Request, Side, values};

pub fn estimator(matched: &Match, partials: Vec<Partial>) -> Result<Estimator> {
    let (mut batches, mut shares) = (Vec::new(), Vec::new());
    for partial in partials {
        for (rows, share) in
            [(partial.rows, None)].into_iter().chain(partial.cut.into_iter().map(|(rows, share)| (rows, Some(share))))
        {
            shares.resize(shares.len() + rows.0.num_rows(), share);
            batches.push(rows.0);
        }
    }
    let (rows, shares) = (concat_batches(batches[0].schema_ref(), &batches)?, Arc::new(shares));
    let mut calls = Vec::new();
    for call in &matched.calls {
        let request = sql::merged_request(call).context("this is a bug: a call merges nothing")?;
        let place = call.params.args[0].try_as_col().map(|column| rows.schema_ref().index_of(&column.name));
        let place = place.context("this is a bug: a call reads no cell")??;
        let shared = Arc::new((request.clone(), rows.column(place).as_binary::<i64>().clone(), shares.clone()));
        let judge = move |side: Side| -> Judge {
            let shared = shared.clone();
            Arc::new(move |numbers| Doubt::of(&shared.0, &shared.1, &shared.2, numbers)?.answer(side))
        };
        calls.push((request.clone(), call.params.filter.as_deref().cloned(), Box::new(judge) as _));
    }
    Ok(Estimator { rows, filters: matched.late_filters.clone(), groups: matched.groups.clone(), calls })
}

/// One group's cells.
struct Doubt<'a> {
    /// Those that are wanted for certain, then all together, and then each that is in doubt.
    cells: Box<dyn Column>,
    /// About how much is wanted of each that is in doubt.
    shares: Vec<f64>,
    request: &'a Request,
}

const INNER: usize = 0;
const ALL: usize = 1;

impl<'a> Doubt<'a> {
    fn of(request: &'a Request, saved: &LargeBinaryArray, shares: &[Option<f64>], rows: &[u32]) -> Result<Doubt<'a>> {
        let mut doubt = Doubt { cells: request.kind.column(), shares: Vec::new(), request };
        doubt.cells.grow(2);
        for (saved, share) in rows.iter().map(|&row| (saved.value(row as usize), shares[row as usize])) {
            doubt.shares.extend(share);
            doubt.cells.grow(2 + doubt.shares.len());
            doubt.cells.merge(if share.is_some() { 1 + doubt.shares.len() } else { INNER }, saved)?;
            doubt.cells.merge(ALL, saved)?;
        }
        Ok(doubt)
    }

    /// For each cell; 0 for NULL.
    fn numbers(&self, question: Question, side: Side) -> Result<Vec<f64>> {
        let answers = self.cells.answer(0..2 + self.shares.len(), question, side)?;
        Ok(values::floats(&answers)?
            .iter()
            .enumerate()
            .map(|(cell, number)| if answers.is_null(cell) { 0.0 } else { *number })
            .collect())
    }

    fn expected(&self, numbers: &[f64]) -> f64 {
        numbers[INNER] + numbers[2..].iter().zip(&self.shares).map(|(number, share)| number * share).sum::<f64>()
    }

    fn answer(&self, side: Side) -> Result<ScalarValue> {
        let (question, whole) =
            (self.request.question, |number: f64| Ok(ScalarValue::Int64(Some(number.round() as i64))));
        match question {
            Question::Top(k) => return self.top(k),
            Question::Distinct | Question::Rising => return self.rising(side),
            _ => {}
        }
        let counts = self.numbers(Question::Count, side)?;
        Ok(ScalarValue::Float64(Some(match question {
            Question::Count => return whole(side.pick(counts[INNER], self.expected(&counts), counts[ALL])),
            _ if counts[ALL] == 0.0 => return Ok(ScalarValue::Float64(None)),
            Question::Quantile(rank) => {
                // So many values lie on either side of it, even if none of those in doubt counts.
                let certain = counts[INNER] / counts[ALL];
                let lowest = (rank * certain).min(rank);
                let highest = (1.0 - (1.0 - rank) * certain + 1.0 / counts[ALL]).clamp(rank, 1.0);
                let rank = if self.shares.is_empty() { rank } else { side.pick(lowest, rank, highest) };
                self.numbers(Question::Quantile(rank), side)?[ALL]
            }
            Question::Total | Question::Mean => self.sum(&counts, question == Question::Mean, side)?,
            _ => bail!("this is a bug: {question:?} is no approximation"),
        })))
    }

    /// It is at least that of what is certain, and at most that of all.
    fn rising(&self, side: Side) -> Result<ScalarValue> {
        let answers = self.request.read(&*self.cells, INNER..ALL + 1, side)?;
        if side != Side::Estimate || !answers.data_type().is_numeric() {
            return Ok(ScalarValue::try_from_array(&answers, side.pick(INNER, ALL, ALL))?);
        }
        let (numbers, share) =
            (values::ordinals(&answers)?, self.shares.iter().sum::<f64>() / self.shares.len().max(1) as f64);
        let estimate = numbers[INNER] + ((numbers[ALL] - numbers[INNER]) as f64 * share).round() as i128;
        Ok(ScalarValue::try_from_array(&values::from_ordinals(answers.data_type(), [Some(estimate)].into_iter())?, 0)?)
    }

    fn sum(&self, counts: &[f64], is_mean: bool, side: Side) -> Result<f64> {
        let (totals, floors) = (self.numbers(Question::Total, side)?, self.numbers(Question::Floor, side)?);
        let (inner, certain, doubtful) = (totals[INNER], counts[INNER], counts[ALL] - counts[INNER]);
        // No part of the values in doubt adds less than all that could be negative, or more than the rest.
        let losses: f64 = floors[2..]
            .iter()
            .zip(&counts[2..])
            .map(|(floor, count)| if *count > 0.0 { floor * count } else { 0.0 })
            .sum();
        let gains = if doubtful > 0.0 { totals[2..].iter().sum::<f64>() - losses } else { 0.0 };
        let bound = side.pick(inner + losses, self.expected(&totals), inner + gains);
        if !is_mean {
            return Ok(bound);
        }
        let means = [certain.max(1.0), counts[ALL]].map(|count| bound / count);
        Ok(side.pick(means[0].min(means[1]), bound / self.expected(counts), means[0].max(means[1])))
    }

    /// The greatest of all, with only the certain occurrences in their lower bounds.
    fn top(&self, k: usize) -> Result<ScalarValue> {
        let top = |cells, k| self.cells.answer(cells, Question::Top(k), Side::Estimate);
        let (inner, lists) = (top(INNER..ALL, usize::MAX)?, top(ALL..ALL + 1, k)?);
        let (inner, lists) = (inner.as_list::<i32>().value(0), lists.as_list::<i32>());
        let (inner, (fields, mut columns, _)) = (inner.as_struct(), lists.values().as_struct().clone().into_parts());
        let certain: HashMap<_, _> =
            values::bytes(inner.column(0))?.into_iter().zip(values::ordinals(inner.column(2))?).collect();
        let lowers = values::bytes(&columns[0])?.into_iter().zip(values::ordinals(&columns[3])?);
        let lowers: Vec<_> =
            lowers.map(|(value, upper)| certain.get(value).map_or(0, |lower| upper.min(*lower))).collect();
        let counts =
            values::ordinals(&columns[1])?.into_iter().zip(&lowers).map(|(count, lower)| Some(count.max(*lower)));
        columns[1] = values::from_ordinals(fields[1].data_type(), counts)?;
        columns[2] = values::from_ordinals(fields[2].data_type(), lowers.into_iter().map(Some))?;
        let (entries, (item, ..)) = (StructArray::try_new(fields, columns, None)?, lists.clone().into_parts());
        let offsets = datafusion::arrow::buffer::OffsetBuffer::from_lengths([entries.len()]);
        Ok(ScalarValue::List(Arc::new(ListArray::try_new(item, offsets, Arc::new(entries), None)?)))
    }
}
