//! Replaces each use of a source with what can answer it: summaries, or else the log, or else an estimate.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use datafusion::arrow::array::{Array, RecordBatch, UInt32Array};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::error::DataFusionError;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, LogicalPlanBuilder, Projection, TableScan, ident};

use super::scan::Findings;
use super::{CellSource, Served, Statement, View, from_samples, recipe, refusal};
use crate::pipeline::Source;
use crate::sql::{self, Aggregation, Allowance, DEFAULT_CONFIDENCE, Judge, Planner};
use crate::summary::{Request, Side, values};

const ROW_COLUMN: &str = "_number of the row";

/// What was sought, or why it cannot be had this way.
pub(super) type Way<T> = Result<T, String>;

pub(super) struct Rewriter<'a> {
    pub statement: &'a Statement,
    pub view: &'a View<'a>,
    pub cells: &'a dyn CellSource,
    pub planner: &'a Planner,
    pub allowance: Arc<Allowance>,
    pub findings: Arc<Findings>,
    /// Then it reads nothing from the log.
    pub is_explaining: bool,
    pub aggregates: Vec<Aggregate>,
    pub notices: Vec<String>,
    /// What `EXPLAIN` says.
    pub steps: Vec<String>,
    pub served: Served,
}

/// Rows, and how to estimate an aggregate's calls from those of each group.
pub(super) struct Estimator {
    pub rows: RecordBatch,
    pub filters: Vec<Expr>,
    pub groups: Vec<Expr>,
    pub calls: Vec<(Request, Option<Expr>, JudgeOf)>,
}

type JudgeOf = Box<dyn Fn(Side) -> Judge>;

/// One way to estimate an aggregate.
pub(super) struct Draft {
    pub estimator: Estimator,
    pub original: Aggregate,
    pub notices: Vec<String>,
    pub steps: Vec<String>,
}

impl Rewriter<'_> {
    pub fn rewrite(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        self.aggregates = recipe::aggregates(&plan)?.into_iter().map(|(aggregate, _)| aggregate).collect();
        let mut failure = None;
        let rewritten = plan.transform_down_with_subqueries(|plan| {
            let replacement = self.replace(&plan).map_err(|error| {
                failure = Some(error);
                DataFusionError::Execution(String::new())
            })?;
            Ok(replacement.map_or(Transformed::no(plan), Transformed::yes))
        });
        rewritten.map(|plan| plan.data).map_err(|error| failure.unwrap_or_else(|| anyhow!(sql::message(&error))))
    }

    pub fn note(&mut self, notices: impl IntoIterator<Item = String>) {
        for notice in notices {
            if !self.notices.contains(&notice) {
                self.notices.push(notice);
            }
        }
    }

    fn replace(&mut self, plan: &LogicalPlan) -> Result<Option<LogicalPlan>> {
        let pipeline = self.view.pipeline;
        if let LogicalPlan::Aggregate(aggregate) = plan
            && let Some(aggregation) = Aggregation::of(aggregate)
            && let Some(source) = pipeline.source(&aggregation.source)
        {
            return self.aggregate(source, aggregate, &aggregation).map(Some);
        }
        let (rows, is_limited) = match plan {
            LogicalPlan::Limit(limit) if limit.fetch.is_some() => (&*limit.input, true),
            rows => (rows, false),
        };
        let Some((name, filters)) = Aggregation::filters_of(rows) else { return Ok(None) };
        let table = match (pipeline.source(&name), pipeline.summary(&name)) {
            (Some(source), _) => {
                self.log_table(source, &filters, is_limited)?.map_err(|why| refusal::of_events(source, &why))?
            }
            (_, Some(sample)) => self.sample_table(sample, &filters)?,
            _ => return Ok(None),
        };
        Ok(Some(over_table(plan.clone(), table)?))
    }

    fn aggregate(
        &mut self,
        source: &Arc<Source>,
        aggregate: &Aggregate,
        aggregation: &Aggregation,
    ) -> Result<LogicalPlan> {
        let mut is_approximate = !aggregation.calls.is_empty();
        for call in &aggregation.calls {
            let request = source.request(call)?;
            is_approximate &= request.is_some_and(|request| request.side.is_some()) && !call.params.distinct;
        }
        let (candidates, mut lacks) = self.candidates(source, aggregate, aggregation)?;
        let mut reasons = match self.exactly(&candidates, aggregate)? {
            Ok(plan) => return Ok(plan),
            Err(reasons) => reasons,
        };
        // The log is asked for all of it only if it was not asked for the edges.
        if reasons.len() < 2 {
            match self.log_table(source, &aggregation.filters, false)? {
                Ok(table) => return over_table(LogicalPlan::Aggregate(aggregate.clone()), table),
                Err(obstacle) => reasons.push(obstacle),
            }
        }

        // With an exact call, this only finds out whether its twin would be answered.
        let can_be_rough = aggregation.calls.iter().all(|call| refusal::twin(call).is_some());
        let mergers =
            candidates.iter().take_while(|candidate| can_be_rough && candidate.matched.can_be_rough()).count();
        let mut drafts = Vec::from_iter(self.roughly(&candidates[..mergers], aggregate)?);
        for sample in self.view.pipeline.summaries_of(source).filter(|summary| summary.sampler().is_some()) {
            match from_samples::check(aggregation, sample) {
                Err(lack) => lacks.extend(is_approximate.then(|| format!("{} {lack}", sample.name))),
                Ok(()) => match self.by_sample(sample, aggregate, aggregation)? {
                    Ok(draft) => drafts.push(draft),
                    Err(obstacle) => reasons.extend(is_approximate.then_some(obstacle)),
                },
            }
        }
        if is_approximate && !drafts.is_empty() {
            return self.narrowest(drafts);
        }
        if candidates.is_empty() {
            reasons.insert(0, refusal::of_mismatch(aggregation, source, &lacks).to_string());
        }
        reasons
            .extend((!drafts.is_empty() && !aggregation.calls.is_empty()).then(|| refusal::of_exactness(aggregation)));
        Err(anyhow!(reasons.join("\n")))
    }

    fn narrowest(&mut self, drafts: Vec<Draft>) -> Result<LogicalPlan> {
        let width =
            |draft: &Draft| if drafts.len() > 1 { draft.width(self.planner).unwrap_or(f64::INFINITY) } else { 0.0 };
        let widths: Vec<_> = drafts.iter().map(width).collect();
        self.allowance.check()?;
        let (_, draft) = widths.into_iter().zip(drafts).min_by(|a, b| a.0.total_cmp(&b.0)).expect("there is a draft");
        let (calls, fields) = (&draft.estimator.calls, draft.original.schema.fields());
        let outputs = fields[fields.len() - calls.len()..].iter().map(|field| field.data_type().clone());
        let sides = calls
            .iter()
            .zip(outputs)
            .enumerate()
            .map(|(call, (own, kind))| (call, own.0.side.unwrap_or(Side::Estimate), kind));
        let plan = renamed(draft.estimator.plan(sides)?, &draft.original)?;
        self.note(draft.notices);
        self.steps.extend(draft.steps);
        self.served = self.served.max(Served::Estimate);
        Ok(plan)
    }
}

impl Estimator {
    /// The groups, and then for each of `sides` that side of a call, with its type.
    fn plan(&self, sides: impl Iterator<Item = (usize, Side, DataType)>) -> Result<LogicalPlan> {
        let numbers = Arc::new(UInt32Array::from_iter_values(0..self.rows.num_rows() as u32));
        let fields = self.rows.schema_ref().fields().iter().cloned().chain([Arc::new(Field::new(
            ROW_COLUMN,
            DataType::UInt32,
            false,
        ))]);
        let rows = RecordBatch::try_new(
            Arc::new(Schema::new(Vec::from_iter(fields))),
            [self.rows.columns(), &[numbers]].concat(),
        )?;
        let call = |(position, (call, side, kind)): (usize, (usize, Side, DataType))| {
            let (_, filter, judge_of) = &self.calls[call];
            let function = Arc::new(sql::by_rows(format!("estimate {position}"), kind, judge_of(side)));
            AggregateFunction::new_udf(
                function,
                vec![ident(ROW_COLUMN)],
                false,
                filter.clone().map(Box::new),
                Vec::new(),
                None,
            )
        };
        Ok(aggregated(vec![rows], &self.filters, &self.groups, &sides.enumerate().map(call).collect::<Vec<_>>())?)
    }
}

impl Draft {
    /// Of its calls' bounds, against their size. It is the same for an estimate and for its bounds.
    fn width(&self, planner: &Planner) -> Result<f64> {
        let mut sides = Vec::new();
        for (call, (request, ..)) in self.estimator.calls.iter().enumerate() {
            let kind = request.output_type()?;
            sides.extend([Side::Lower, Side::Upper].map(|side| (call, side(DEFAULT_CONFIDENCE), kind.clone())));
        }
        let (rows, mut widest) = (planner.run(&self.estimator.plan(sides.into_iter())?)?, 0f64);
        for pair in rows.columns()[rows.num_columns() - 2 * self.estimator.calls.len()..].chunks(2) {
            let (lower, upper) = (values::floats(&pair[0])?, values::floats(&pair[1])?);
            let known = (0..rows.num_rows()).filter(|row| pair[0].is_valid(*row) && pair[1].is_valid(*row));
            let (width, size) = known.fold((0.0, f64::MIN_POSITIVE), |(width, size), row| {
                (width + upper[row] - lower[row], size + upper[row].abs() + lower[row].abs())
            });
            widest = widest.max(if (width / size).is_nan() || rows.num_rows() == 0 { 2.0 } else { width / size });
        }
        Ok(widest)
    }
}

/// `plan`, with `table` in place of the one that it reads.
fn over_table(plan: LogicalPlan, table: Arc<dyn TableProvider>) -> Result<LogicalPlan> {
    let replaced = plan.transform_down(|plan| match plan {
        LogicalPlan::TableScan(scan) => Ok(Transformed::yes(LogicalPlan::TableScan(TableScan {
            source: provider_as_source(table.clone()),
            ..scan
        }))),
        other => Ok(Transformed::no(other)),
    });
    Ok(replaced?.data)
}

fn aggregated(
    rows: Vec<RecordBatch>,
    filters: &[Expr],
    groups: &[Expr],
    calls: &[AggregateFunction],
) -> datafusion::error::Result<LogicalPlan> {
    let table = MemTable::try_new(rows[0].schema(), vec![rows])?;
    let input = LogicalPlanBuilder::scan("partials", provider_as_source(Arc::new(table)), None)?;
    let input = filters.iter().try_fold(input, |input, filter| input.filter(filter.clone()))?;
    let call = |(number, call): (usize, &AggregateFunction)| {
        Expr::AggregateFunction(call.clone()).alias(format!("call {number}"))
    };
    Aggregate::try_new(Arc::new(input.build()?), groups.to_vec(), calls.iter().enumerate().map(call).collect())
        .map(LogicalPlan::Aggregate)
}

fn renamed(plan: LogicalPlan, original: &Aggregate) -> datafusion::error::Result<LogicalPlan> {
    let columns = plan.schema().columns().into_iter().zip(original.schema.iter());
    let columns =
        columns.map(|(column, (table, field))| Expr::Column(column).alias_qualified(table.cloned(), field.name()));
    Projection::try_new(columns.collect(), Arc::new(plan)).map(LogicalPlan::Projection)
}

/// A plan with the columns of `original`, over partial results.
pub(super) fn plan_over(
    partials: Vec<RecordBatch>,
    filters: &[Expr],
    groups: &[Expr],
    calls: &[AggregateFunction],
    original: &Aggregate,
) -> datafusion::error::Result<LogicalPlan> {
    renamed(aggregated(partials, filters, groups, calls)?, original)
}
