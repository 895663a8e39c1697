//! What a sample shows of one call's argument, and what it may have missed.

use std::sync::Arc;

use anyhow::{Result, bail};
use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::logical_expr::{Case, Expr, ExprSchemable, lit};

use super::draw::ODDS_COLUMN;
use crate::pipeline::Summary;
use crate::sql::RowExpr;
use crate::summary::estimate::{Observation, Surroundings};
use crate::summary::{Question, Side, values};

const MAX_CONDITIONS: usize = 32;

/// A call's argument in each sampled row.
pub(super) struct Observed {
    rows: Vec<Option<Observation>>,
    /// Rows of different classes are never in one of the finest groups.
    classes: Arc<Vec<u32>>,
    by_class: Vec<Surroundings>,
    /// As a sampled number has, since the rows with its extremes are kept.
    has_known_range: bool,
}

impl Observed {
    pub fn of(argument: &Expr, question: Question, rows: &RecordBatch, classes: Arc<Vec<u32>>) -> Result<Observed> {
        let numbers = |expr: &Expr| -> Result<Vec<_>> {
            let all = BooleanBuffer::new_set(rows.num_rows());
            let values = RowExpr::new(expr, rows.schema_ref())?.evaluate_each(rows, &all, &mut Vec::new())?;
            let numbers =
                if question == Question::Count { vec![1.0; rows.num_rows()] } else { values::floats(&values)? };
            let nulls = values.logical_nulls();
            Ok((0..rows.num_rows())
                .map(|row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then(|| numbers[row]))
                .collect())
        };
        let [weights, odds] =
            [Summary::WEIGHT_COLUMN, ODDS_COLUMN].map(|name| rows[name].as_primitive::<Float64Type>().values());
        let mut by_class = vec![Surroundings::default(); classes.iter().max().map_or(0, |last| *last as usize + 1)];
        let mut observed = Vec::new();
        for (row, value) in numbers(argument)?.into_iter().enumerate() {
            by_class[classes[row] as usize].add(value, odds[row]);
            observed.push(value.map(|value| Observation { value, weight: weights[row] }));
        }
        for branch in branches(argument, &DFSchema::try_from(rows.schema())?)? {
            for (row, value) in numbers(&branch)?.into_iter().enumerate() {
                value.into_iter().for_each(|value| by_class[classes[row] as usize].allow(value, odds[row]));
            }
        }
        let mut plain = argument;
        while let Expr::Cast(cast) = plain {
            plain = &cast.expr;
        }
        let is_number = |column: &Column| rows[column.name.as_str()].data_type().is_numeric();
        let has_known_range = !argument.any_column_refs() || plain.try_as_col().is_some_and(is_number);
        Ok(Observed { rows: observed, classes, by_class, has_known_range })
    }

    /// Of the classes of these rows, or of all if there are none.
    pub fn surroundings(&self, numbers: &[u32]) -> Surroundings {
        let mut classes: Vec<_> = numbers.iter().map(|row| self.classes[*row as usize] as usize).collect();
        classes.dedup();
        classes.extend((0..self.by_class.len()).filter(|_| numbers.is_empty()));
        classes.sort_unstable();
        classes.dedup();
        classes.into_iter().fold(Surroundings::default(), |all, class| all.merge(&self.by_class[class]))
    }

    pub fn answer(&self, numbers: &[u32], question: Question, side: Side) -> Result<ScalarValue> {
        let mut rows: Vec<_> = numbers.iter().filter_map(|row| self.rows[*row as usize]).collect();
        let surroundings = self.surroundings(numbers);
        match (question, surroundings.answer(&mut rows, question, side)) {
            (Question::Count, count) => Ok(ScalarValue::Int64(count.map(|count| count as i64))),
            (_, number) if surroundings.is_blind() && !self.has_known_range => {
                Ok(ScalarValue::Float64(side.pick(Some(f64::NEG_INFINITY), number, Some(f64::INFINITY))))
            }
            (Question::Total | Question::Mean | Question::Quantile(..), number) => Ok(ScalarValue::Float64(number)),
            _ => bail!("this is a bug: a sample was asked for {question:?}"),
        }
    }
}

/// `argument` with its conditions decided by hand: none, each alone, and all. A branch that no sampled row
/// takes may still be taken by a missed one.
fn branches(argument: &Expr, schema: &DFSchema) -> Result<Vec<Expr>> {
    let decide = |holds: &mut dyn FnMut() -> bool| {
        let decided = argument.clone().transform_down(|expr| match expr {
            Expr::Case(case) => {
                let when_then_expr =
                    case.when_then_expr.into_iter().map(|(_, then)| (Box::new(lit(true)), then)).collect();
                Ok(Transformed::yes(Expr::Case(Case { expr: None, when_then_expr, ..case })))
            }
            _ if expr.get_type(schema)? == DataType::Boolean => {
                Ok(Transformed::new(lit(holds()), true, TreeNodeRecursion::Jump))
            }
            _ => Ok(Transformed::no(expr)),
        });
        anyhow::Ok(decided?.data)
    };
    let mut conditions = 0;
    let all = decide(&mut || {
        conditions += 1;
        true
    })?;
    anyhow::ensure!(
        conditions <= MAX_CONDITIONS,
        "an estimate's argument may have at most {MAX_CONDITIONS} conditions"
    );
    let alone = |chosen| {
        let mut numbers = 0..;
        decide(&mut || numbers.next() == Some(chosen))
    };
    (0..=conditions).map(alone).chain([Ok(all)]).filter(|_| conditions > 0).collect()
}
