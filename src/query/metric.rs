//! Checking a pipeline's metrics against its summaries, without any state.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;

use super::matching::Match;
use super::{column_names, planner_for, refusal, system};
use crate::pipeline::{Metric, Pipeline, Problem, Summary};
use crate::sql::{self, Aggregation, QueryMemory, syntax};

pub fn metric_problems(pipeline: &Pipeline) -> Vec<Problem> {
    let problem =
        |metric: &Metric| Some(metric.problem(format!("{}: {:#}", metric.name, check(metric, pipeline).err()?)));
    pipeline.metrics.iter().filter_map(problem).collect()
}

fn check(metric: &Metric, pipeline: &Pipeline) -> Result<()> {
    let mut planner = planner_for(&metric.query, pipeline, QueryMemory::unlimited())?;
    system::add_tables(&mut planner, &[], None)?;
    let plan = planner.plan((*metric.query).clone()).map_err(|error| anyhow!(sql::message(&error)))?;
    let fields = plan.schema().fields();
    let names = column_names(fields, syntax::written_names(&metric.query));
    Metric::check_columns(
        &names.into_iter().zip(fields.iter().map(|field| field.data_type().is_numeric())).collect::<Vec<_>>(),
    )?;

    let mut refused = None;
    plan.apply_with_subqueries(|plan| {
        let source = |name: &str| pipeline.source(name).expect("only the pipeline's sources are tables");
        if let LogicalPlan::Aggregate(aggregate) = plan
            && let Some(aggregation) = Aggregation::of(aggregate)
        {
            let source = source(&aggregation.source);
            let lack = |summary: &Arc<Summary>| {
                Some(format!("{} {}", summary.name, Match::new(&aggregation, aggregate, summary).err()?))
            };
            let lacks: Option<Vec<_>> = pipeline.summaries_of(source).map(lack).collect();
            refused = refused.take().or(lacks.map(|lacks| refusal::of_mismatch(&aggregation, source, &lacks)));
            return Ok(TreeNodeRecursion::Jump);
        }
        refused = refused.take().or(sql::source_name(plan).map(|name| refusal::of_events(source(name))));
        Ok(TreeNodeRecursion::Continue)
    })?;
    refused.map_or(Ok(()), Err)
}
