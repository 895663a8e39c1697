//! Whether a summary can answer an aggregate, and how.
//!
//! The aggregate is cut in two. Each partition filters its cells, groups them by *keys* and merges
//! the needed measures. What remains is the same aggregate over those partial results, with merging
//! functions, so that `ROLLUP`, `CUBE` and `DISTINCT` work as they always do.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Aggregate, Expr, col};

use super::constancy::{self, witnesses};
use super::time_rules::{TIME_COLUMN, conditions_of};
use crate::pipeline::{Measure, Summary};
use crate::sql::{self, Aggregation, display};
use crate::summary::{Kind, Question, Request};
use crate::time::Micros;

/// Functions to which a value's repetitions make no difference, so that cells can stand in for events.
const IGNORE_REPEATS: [&str; 5] = ["min", "max", "bool_and", "bool_or", "approx_distinct"];

pub fn dimension_column(number: usize) -> String {
    format!("dimension{number}")
}

pub fn key_column(number: usize) -> String {
    format!("key{number}")
}

pub fn cell_column(number: usize) -> String {
    format!("cell{number}")
}

#[derive(Clone)]
pub struct Match {
    pub summary: Arc<Summary>,
    /// Over a cell's dimensions and time.
    pub filters: Vec<Expr>,
    pub keys: Vec<Expr>,
    /// The summary's measures that are needed.
    pub measures: Vec<usize>,
    /// Over the partial results' keys and cells. Filters with subqueries wait until then.
    pub late_filters: Vec<Expr>,
    pub groups: Vec<Expr>,
    pub calls: Vec<AggregateFunction>,
    /// Whether a measure has less precision than its function has by default.
    pub is_coarse: bool,
}

impl Match {
    /// `aggregation` is that of `aggregate`. The error says what the summary lacks.
    pub fn new(aggregation: &Aggregation, aggregate: &Aggregate, summary: &Arc<Summary>) -> Result<Match> {
        if let Some(filter) = summary.filters.iter().find(|filter| !aggregation.filters.contains(filter)) {
            bail!("holds only events WHERE {}", display(filter));
        }
        let mut matched = Match {
            summary: summary.clone(),
            filters: Vec::new(),
            keys: Vec::new(),
            measures: Vec::new(),
            late_filters: Vec::new(),
            groups: Vec::new(),
            calls: Vec::new(),
            is_coarse: false,
        };
        for filter in aggregation.filters.iter().filter(|filter| !summary.filters.contains(filter)) {
            if reaches_outside(filter) {
                let lifted = matched.lift(filter)?;
                matched.late_filters.push(lifted);
            } else {
                matched.filters.push(matched.over_cells(filter)?);
            }
        }
        for group in &aggregation.groups {
            let lifted = match group {
                Expr::GroupingSet(_) => matched.map_children(group, Match::key)?,
                _ => matched.key(group)?,
            };
            matched.groups.push(lifted);
        }
        let fields = aggregate.schema.fields();
        for (call, output) in aggregation.calls.iter().zip(&fields[fields.len() - aggregation.calls.len()..]) {
            let merging = matched.call(call, output)?;
            matched.calls.push(merging);
        }
        Ok(matched)
    }

    /// The same, for another range of time.
    pub fn within(&self, range: &Range<Micros>) -> Match {
        let is_no_bound = |filter: &&Expr| constancy::range([*filter], &col(TIME_COLUMN)) == (Micros::MIN..Micros::MAX);
        let filters = self.filters.iter().filter(is_no_bound).cloned();
        Match {
            filters: filters.chain(conditions_of(range, self.summary.source.spelling.zone)).collect(),
            ..self.clone()
        }
    }

    /// Whether every call merges cells, and can allow for buckets that the range cuts.
    pub fn can_be_rough(&self) -> bool {
        self.calls.iter().all(|call| sql::merged_request(call).is_some_and(|own| own.question != Question::Other))
    }

    /// `expr` in terms of a cell's dimensions and time.
    fn over_cells(&self, expr: &Expr) -> Result<Expr> {
        ensure!(!expr.is_volatile(), "cannot apply {} to each event", display(expr));
        ensure!(!reaches_outside(expr), "cannot group by a subquery");
        let (time, mut missing) = (self.summary.source.time_column(), None);
        let replaced = expr.clone().transform_down(|expr| {
            let name = match self.summary.dimensions.iter().position(|(dimension, _)| *dimension == expr) {
                Some(number) => dimension_column(number),
                None if expr == time => TIME_COLUMN.to_owned(),
                None => {
                    missing = missing.take().or(expr.try_as_col().map(|column| column.name.clone()));
                    return Ok(Transformed::no(expr));
                }
            };
            Ok(Transformed::new(col(name), true, TreeNodeRecursion::Jump))
        })?;
        if let Some(name) = missing {
            bail!("is not grouped by {name}");
        }
        let bucket_time = col(TIME_COLUMN);
        ensure!(
            !witnesses(&replaced.data, &bucket_time).contains(&bucket_time),
            "keeps buckets of time, within which {} is not constant; use date_trunc, date_bin or extract",
            display(expr)
        );
        Ok(replaced.data)
    }

    /// The column of the partial results that holds `expr`.
    fn key(&mut self, expr: &Expr) -> Result<Expr> {
        let key = self.over_cells(expr)?;
        Ok(col(key_column(position_or_push(&mut self.keys, key))))
    }

    /// `expr` in terms of keys, with its constants and subqueries left in place.
    fn lift(&mut self, expr: &Expr) -> Result<Expr> {
        match (expr.any_column_refs(), reaches_outside(expr)) {
            (true, false) => self.key(expr),
            (true, true) => self.map_children(expr, Match::lift),
            (false, _) => Ok(expr.clone()),
        }
    }

    fn map_children(&mut self, expr: &Expr, map: fn(&mut Match, &Expr) -> Result<Expr>) -> Result<Expr> {
        let mut failure = None;
        let mapped = expr.clone().map_children(|child| {
            Ok(Transformed::yes(map(self, &child).map_err(|error| failure = Some(error)).unwrap_or(child)))
        })?;
        failure.map_or(Ok(mapped.data), Err)
    }

    fn call(&mut self, call: &AggregateFunction, output: &FieldRef) -> Result<AggregateFunction> {
        let request = self.summary.source.request(call)?;
        if let Some(request) = &request.filter(|_| !call.params.distinct)
            && let Ok(wanted) = Measure::of(call, request, &self.summary.source)
        {
            // `count(x)` is also `count(*) FILTER (WHERE x IS NOT NULL)`.
            let mut of_rows = wanted.clone();
            of_rows.filters.extend(of_rows.inputs.pop_if(|_| wanted.kind == Kind::count()).map(Expr::is_not_null));
            if let Some(merging) =
                self.merge(&wanted, request, output).or_else(|| self.merge(&of_rows, request, output))
            {
                return Ok(merging);
            }
        }
        let lacks = || anyhow!("has no {}", sql::call_text(call));
        let name = call.func.name().rsplit(' ').next().unwrap_or_default();
        if !(call.params.distinct || IGNORE_REPEATS.contains(&name)) {
            return Err(lacks());
        }
        match self.map_children(&Expr::AggregateFunction(call.clone()), Match::lift) {
            Ok(Expr::AggregateFunction(lifted)) => Ok(lifted),
            _ => Err(lacks()),
        }
    }

    /// Merges a measure that gives `wanted`, whose further filters must be on dimensions and time.
    fn merge(&mut self, wanted: &Measure, request: &Request, output: &FieldRef) -> Option<AggregateFunction> {
        let summary = self.summary.clone();
        let mut measures: Vec<_> = summary.measures.iter().enumerate().collect();
        measures.sort_by_key(|(_, measure)| (measure.kind != wanted.kind, request.is_finer_than(&measure.kind)));
        let (number, measure, filters) = measures.into_iter().find_map(|(number, measure)| {
            let is_useful = request.is_served_by(&measure.kind)
                && (measure.inputs == wanted.inputs
                    || (request.question == Question::Distinct && widens(measure, wanted)))
                && measure.filters.iter().all(|filter| wanted.filters.contains(filter));
            let further = wanted
                .filters
                .iter()
                .filter(|filter| !measure.filters.contains(filter) && !summary.filters.contains(filter));
            let further: Vec<_> = further.collect();
            (is_useful && further.iter().all(|filter| self.over_cells(filter).is_ok()))
                .then_some((number, measure, further))
        })?;
        let filter = conjunction(filters.into_iter().map(|filter| self.key(filter).ok()).collect::<Option<Vec<_>>>()?);
        self.is_coarse |= request.is_finer_than(&measure.kind);
        let function = sql::merging(request.of(&measure.kind), output.clone());
        let cell = col(cell_column(position_or_push(&mut self.measures, number)));
        Some(AggregateFunction::new_udf(Arc::new(function), vec![cell], false, filter.map(Box::new), Vec::new(), None))
    }
}

/// Whether `measure` folds the same integers as `narrow`, cast to `BIGINT`.
fn widens(measure: &Measure, narrow: &Measure) -> bool {
    matches!(&measure.inputs[..], [Expr::Cast(cast)] if *cast.expr == narrow.inputs[0])
        && measure.input_types == [DataType::Int64]
        && narrow.input_types[0].is_signed_integer()
}

/// Whether it has a subquery, or refers to an outer one's row.
pub fn reaches_outside(expr: &Expr) -> bool {
    use Expr::*;
    expr.exists(|expr| {
        Ok(matches!(expr, Exists(_) | InSubquery(_) | SetComparison(_) | ScalarSubquery(_) | OuterReferenceColumn(..)))
    })
    .unwrap_or(true)
}

fn position_or_push<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}
