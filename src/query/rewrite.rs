//! Replaces each aggregate over a source with one over partial results.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow, bail};
use datafusion::arrow::array::RecordBatch;
use datafusion::common::tree_node::Transformed;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::error::DataFusionError;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, LogicalPlanBuilder, Projection};

use super::matching::Match;
use super::partial::Program;
use super::seam::{Splice, Splicer};
use super::{CellSource, Partial, Reading, Recipe, Statement, Uncovered, View, notices, recipe, refusal};
use crate::pipeline::Summary;
use crate::sql::{self, Aggregation, QueryMemory};
use crate::store::BuildId;

pub fn onto_summaries(
    plan: LogicalPlan,
    statement: &Statement,
    view: &View,
    cells: &dyn CellSource,
    memory: &QueryMemory,
) -> Result<(LogicalPlan, Vec<String>)> {
    let aggregates = recipe::aggregates(&plan)?.into_iter().map(|(aggregate, _)| aggregate).collect();
    let (mut rewriter, mut failure) =
        (Rewriter { statement, aggregates, view, cells, memory, notices: Vec::new() }, None);
    let rewritten = plan.transform_down_with_subqueries(|plan| {
        let replacement = match (&plan, sql::source_name(&plan)) {
            (LogicalPlan::Aggregate(aggregate), _) => {
                Aggregation::of(aggregate).map(|aggregation| rewriter.replace(aggregate, &aggregation))
            }
            (_, Some(name)) => view.pipeline.source(name).map(|source| Err(refusal::of_events(source))),
            _ => None,
        };
        let replacement = replacement.transpose().map_err(|error| {
            failure = Some(error);
            DataFusionError::Execution(String::new())
        })?;
        Ok(replacement.map_or(Transformed::no(plan), Transformed::yes))
    });
    match rewritten {
        Ok(rewritten) => Ok((rewritten.data, rewriter.notices)),
        Err(error) => Err(failure.unwrap_or_else(|| anyhow!(sql::message(&error)))),
    }
}

struct Rewriter<'a> {
    statement: &'a Statement,
    aggregates: Vec<Aggregate>,
    view: &'a View<'a>,
    cells: &'a dyn CellSource,
    memory: &'a QueryMemory,
    notices: Vec<String>,
}

impl Rewriter<'_> {
    fn replace(&mut self, aggregate: &Aggregate, aggregation: &Aggregation) -> Result<LogicalPlan> {
        let source = self.view.pipeline.source(&aggregation.source).expect("only the pipeline's sources are tables");
        for call in &aggregation.calls {
            sql::request_of(call).map_err(|error| anyhow!(sql::message(&error)))?;
        }
        // Fewer dimensions mean fewer cells.
        let mut summaries: Vec<_> = self.view.pipeline.summaries_of(source).collect();
        summaries.sort_by_key(|summary| summary.dimensions.len());
        let (mut lacks, mut obstacles) = (Vec::new(), Vec::new());
        for summary in summaries {
            if let Err(lack) = Match::new(aggregation, aggregate, summary) {
                lacks.push(format!("{} {lack}", summary.name));
                continue;
            }
            let build = self.view.edition.builds[&summary.name];
            // An earlier build keeps folding, so it may answer alone where no splice fits, or the later has holes.
            let earlier = self.view.builds.catalog.builds[&build].earlier.iter();
            let earlier = earlier.filter_map(|&earlier| Some((earlier, self.view.summary_on(earlier, source)?)));
            let mut candidates: Vec<_> = [(build, summary.clone())].into_iter().chain(earlier).collect();
            candidates.sort_by_key(|(build, _)| !self.view.builds.catalog.builds[build].holes.is_empty());
            for (build, summary) in candidates {
                let Ok(matched) = Match::new(aggregation, aggregate, &summary) else { continue };
                let position = self
                    .aggregates
                    .iter()
                    .position(|known| known == aggregate)
                    .context("this is a bug: an aggregate is not in its plan")?;
                match self.read(position, build, &summary, &matched)? {
                    Ok(partials) => return Ok(plan_over(partials, matched, aggregate)?),
                    Err(obstacle) => obstacles.push(obstacle),
                }
            }
        }
        Err(obstacles
            .into_iter()
            .next()
            .map_or_else(|| refusal::of_mismatch(aggregation, source, &lacks), |obstacle| anyhow!(obstacle)))
    }

    /// The partial results, or why this build cannot give them.
    fn read(
        &mut self,
        aggregate: usize,
        build: BuildId,
        summary: &Summary,
        matched: &Match,
    ) -> Result<Result<Vec<RecordBatch>, String>> {
        let (program, mut obstacle) = (Program::new(matched)?, None);
        for splice in (Splicer { view: self.view, matched, program: &program }).splices(build)? {
            match self.gather(&splice, |reading| Recipe::new(self.statement, aggregate, (build, matched), reading))? {
                Ok(partials) => {
                    for notice in notices::of(&splice, &partials, &self.view.builds.catalog)? {
                        if !self.notices.contains(&notice) {
                            self.notices.push(notice);
                        }
                    }
                    return Ok(Ok(partials.into_iter().flatten().map(|partial| partial.rows).collect()));
                }
                Err(found) => obstacle = obstacle.or(Some(found)),
            }
        }
        Ok(Err(obstacle.unwrap_or_else(|| refusal::of_seam(summary, build, self.view))))
    }

    /// For each reading, the partial result of each partition, in order.
    fn gather(
        &self,
        splice: &Splice,
        recipe: impl Fn(&Reading) -> Recipe,
    ) -> Result<Result<Vec<Vec<Partial>>, String>> {
        let mut gathered = Vec::new();
        for reading in splice {
            let topic = &reading.summary.source.topic;
            let results = self.cells.partials(reading, recipe(reading), self.memory)?;
            if results.is_empty() {
                bail!("topic {topic} has not been read yet; start a worker with `rekap run`");
            }
            let (mut partials, mut uncovered) = (Vec::new(), Vec::<Uncovered>::new());
            for result in results {
                match result {
                    Ok(partial) => partials.push(partial),
                    Err(times) => uncovered.push(times),
                }
            }
            if !uncovered.is_empty() {
                return Ok(Err(refusal::of_times(reading, &uncovered)));
            }
            gathered.push(partials);
        }
        Ok(Ok(gathered))
    }
}

/// The results are in the order of `items`.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let take_turns = || {
        std::iter::from_fn(|| Some(next.fetch_add(1, Relaxed)))
            .map_while(|at| Some((at, work(items.get(at)?))))
            .collect::<Vec<_>>()
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(items.len());
    let mut results = std::thread::scope(|scope| {
        let spawn = |_| std::thread::Builder::new().stack_size(sql::STACK_BYTES).spawn_scoped(scope, take_turns).ok();
        let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
        let mut results = take_turns();
        results.extend(
            helpers
                .into_iter()
                .flat_map(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
        );
        results
    });
    results.sort_by_key(|(at, _)| *at);
    results.into_iter().map(|(_, result)| result).collect()
}

/// A plan with the columns of `original`.
fn plan_over(
    partials: Vec<RecordBatch>,
    matched: Match,
    original: &Aggregate,
) -> datafusion::error::Result<LogicalPlan> {
    let table = MemTable::try_new(partials[0].schema(), vec![partials])?;
    let mut input = LogicalPlanBuilder::scan("partials", provider_as_source(Arc::new(table)), None)?;
    if let Some(filter) = conjunction(matched.late_filters) {
        input = input.filter(filter)?;
    }
    let calls = matched.calls.into_iter().enumerate().map(|(number, call)| call.alias(format!("call{number}")));
    let merged = LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(input.build()?), matched.groups, calls.collect())?);
    let renamed = merged.schema().columns().into_iter().zip(original.schema.iter());
    let renamed =
        renamed.map(|(column, (table, field))| Expr::Column(column).alias_qualified(table.cloned(), field.name()));
    Ok(LogicalPlan::Projection(Projection::try_new(renamed.collect(), Arc::new(merged))?))
}
