//! Rule 3, from whole buckets: any part of a bucket that the range cuts may belong to the answer, and the
//! bounds allow for every such part.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array, LargeBinaryArray, ListArray, StructArray};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::ScalarValue;

use super::Partial;
use super::matching::Match;
use super::rewrite::Estimator;
use crate::sql::{self, Judge, Request};
use crate::summary::{Column, Kind, Question, Side, values};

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
        let request = sql::request_of(call)?.context("this is a bug: a call is no approximation")?;
        let place = call.params.args[0].try_as_col().map(|column| rows.schema_ref().index_of(&column.name));
        let place = place.context("this is a bug: a call reads no cell")??;
        let measure = &matched.summary.measures[matched.measures[place - matched.keys.len()]];
        let (cells, shares, input) =
            (rows.column(place).as_binary::<i64>().clone(), shares.clone(), measure.input_type.clone());
        let judge = move |side: Side| -> Judge {
            let (cells, shares, input) = (cells.clone(), shares.clone(), input.clone());
            Arc::new(move |numbers| {
                Doubt::of(request, &input, &cells, &shares, numbers)?.answer(request.question, side)
            })
        };
        calls.push((request, call.params.filter.as_deref().cloned(), Box::new(judge) as _));
    }
    Ok(Estimator { rows, filters: matched.late_filters.clone(), groups: matched.groups.clone(), calls })
}

/// One group's cells.
struct Doubt {
    /// Those that are wanted for certain, then all together, and then each that is in doubt.
    cells: Box<dyn Column>,
    /// About how much is wanted of each that is in doubt.
    shares: Vec<f64>,
    kind: Kind,
}

const INNER: usize = 0;
const ALL: usize = 1;

impl Doubt {
    fn of(
        request: Request,
        input: &DataType,
        saved: &LargeBinaryArray,
        shares: &[Option<f64>],
        rows: &[u32],
    ) -> Result<Doubt> {
        let mut doubt = Doubt { cells: request.kind.column(input), shares: Vec::new(), kind: request.kind };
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
    fn numbers(&self, question: Question) -> Result<Vec<f64>> {
        let answers = self.cells.answer(2 + self.shares.len(), question)?;
        Ok(values::floats(&answers)?
            .iter()
            .enumerate()
            .map(|(cell, number)| if answers.is_null(cell) { 0.0 } else { *number })
            .collect())
    }

    fn expected(&self, numbers: &[f64]) -> f64 {
        numbers[INNER] + numbers[2..].iter().zip(&self.shares).map(|(number, share)| number * share).sum::<f64>()
    }

    fn answer(&self, question: Question, side: Side) -> Result<ScalarValue> {
        let whole = |number: f64| Ok(ScalarValue::Int64(Some(number.round() as i64)));
        match question {
            Question::Top(k) => return self.top(k),
            Question::Distinct(_) => {
                let (counts, share) = (self.numbers(Question::Distinct(side))?, self.shares.iter().sum::<f64>());
                let gain = (counts[ALL] - counts[INNER]) * share / self.shares.len().max(1) as f64;
                return whole(side.pick(counts[INNER], counts[INNER] + gain, counts[ALL]));
            }
            _ => {}
        }
        let counts = self.numbers(Question::Count)?;
        Ok(ScalarValue::Float64(Some(match question {
            Question::Count => return whole(side.pick(counts[INNER], self.expected(&counts), counts[ALL])),
            _ if counts[ALL] == 0.0 => return Ok(ScalarValue::Float64(None)),
            Question::Quantile(rank, _) => {
                // So many values lie on either side of it, even if none of those in doubt counts.
                let certain = counts[INNER] / counts[ALL];
                let lowest = (rank * certain).min(rank);
                let highest = (1.0 - (1.0 - rank) * certain + 1.0 / counts[ALL]).clamp(rank, 1.0);
                let rank = if self.shares.is_empty() { rank } else { side.pick(lowest, rank, highest) };
                self.numbers(Question::Quantile(rank, side))?[ALL]
            }
            Question::Total | Question::Mean => self.sum(&counts, question == Question::Mean, side)?,
            _ => bail!("this is a bug: {question:?} is no approximation"),
        })))
    }

    fn sum(&self, counts: &[f64], is_mean: bool, side: Side) -> Result<f64> {
        let (totals, floors) = (self.numbers(Question::Total)?, self.numbers(Question::Floor)?);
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
        let Kind::TopK { counters } = self.kind else { bail!("this is a bug: no counters are kept") };
        let (inner, lists) =
            (self.cells.answer(1, Question::Top(2 * counters))?, self.cells.answer(2, Question::Top(k))?);
        let (inner, lists) = (inner.as_list::<i32>().value(INNER), lists.as_list::<i32>());
        let (inner, all) = (inner.as_struct(), lists.value(ALL));
        let (known, (fields, mut columns, _)) = (values::bytes(inner.column(0))?, all.as_struct().clone().into_parts());
        let lower = |value| {
            known
                .iter()
                .position(|known| *known == value)
                .map_or(0, |at| inner.column(2).as_primitive::<Int64Type>().value(at))
        };
        let upper = columns[3].as_primitive::<Int64Type>().values().iter();
        let lowers =
            values::bytes(&columns[0])?.into_iter().map(lower).zip(upper).map(|(lower, upper)| lower.min(*upper));
        let lowers: Vec<_> = lowers.collect();
        let counts =
            columns[1].as_primitive::<Int64Type>().values().iter().zip(&lowers).map(|(count, lower)| *count.max(lower));
        (columns[1], columns[2]) = (
            Arc::new(Int64Array::from_iter_values(counts)) as ArrayRef,
            Arc::new(Int64Array::from(lowers)) as ArrayRef,
        );
        let (entries, (item, ..)) = (StructArray::try_new(fields, columns, None)?, lists.clone().into_parts());
        let offsets = datafusion::arrow::buffer::OffsetBuffer::from_lengths([entries.len()]);
        Ok(ScalarValue::List(Arc::new(ListArray::try_new(item, offsets, Arc::new(entries), None)?)))
    }
}
