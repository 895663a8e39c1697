//! What would answer a query, going by the pipeline file alone.

use std::sync::Arc;

use anyhow::{Result, bail};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{Aggregate, LogicalPlan};

use super::matching::Match;
use super::program::Program;
use super::time_rules::Fit;
use super::{Planned, Statement, column_names, from_samples, refusal, system};
use crate::pipeline::{Metric, Pipeline, Problem, Source, Summary};
use crate::sql::{self, Aggregation, Allowance};
use crate::time::{self, DAY, EVENT_TIMES};

/// Of one use of a source, from the best to the worst.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Nothing,
    /// Once a level has expired.
    LogLater,
    LogForEdges,
    Log,
}

pub struct Verdict {
    pub need: Need,
    pub text: String,
    /// If neither a summary nor a sample would do.
    refusal: Option<anyhow::Error>,
}

pub fn metric_problems(pipeline: &Pipeline) -> Vec<Problem> {
    let problem =
        |metric: &Metric| Some(metric.problem(format!("{}: {:#}", metric.name, check(metric, pipeline).err()?)));
    pipeline.metrics.iter().filter_map(problem).collect()
}

fn check(metric: &Metric, pipeline: &Pipeline) -> Result<()> {
    let planned = plan(&metric.query.to_string(), pipeline)?;
    let fields = planned.plan.schema().fields();
    let names = column_names(fields, planned.names.clone()).into_iter();
    Metric::check_columns(names.zip(fields.iter().map(|field| field.data_type())))?;
    verdicts(&planned.plan, pipeline)?.into_iter().find_map(|verdict| verdict.refusal).map_or(Ok(()), Err)
}

/// A verdict for each use of a source.
pub fn survey(sql: &str, pipeline: &Pipeline) -> Result<Vec<Verdict>> {
    verdicts(&plan(sql, pipeline)?.plan, pipeline)
}

fn plan(sql: &str, pipeline: &Pipeline) -> Result<Planned> {
    let statement = Statement { sql: sql.to_owned(), options: Default::default(), now: time::now() };
    statement.plan(pipeline, Allowance::unlimited(), |planner, _| system::add_tables(planner, &[], None))
}

fn verdicts(plan: &LogicalPlan, pipeline: &Pipeline) -> Result<Vec<Verdict>> {
    let mut verdicts = Vec::new();
    plan.apply_with_subqueries(|plan| {
        if let LogicalPlan::Aggregate(aggregate) = plan
            && let Some(aggregation) = Aggregation::of(aggregate)
            && let Some(source) = pipeline.source(&aggregation.source)
        {
            verdicts.push(of_aggregate(source, aggregate, &aggregation, pipeline));
            return Ok(TreeNodeRecursion::Jump);
        }
        verdicts.extend(sql::source_name(plan).and_then(|name| pipeline.source(name)).map(|source| {
            let refusal = Some(refusal::of_events(source, "A metric does not read the log"));
            Ok(Verdict { need: Need::Log, text: format!("it reads single events of {}", source.name), refusal })
        }));
        Ok(TreeNodeRecursion::Continue)
    })?;
    verdicts.into_iter().collect()
}

fn of_aggregate(
    source: &Source,
    aggregate: &Aggregate,
    aggregation: &Aggregation,
    pipeline: &Pipeline,
) -> Result<Verdict> {
    let requests = aggregation.calls.iter().map(|call| source.request(call)).collect::<Result<Vec<_>>>()?;
    let (samples, summaries): (Vec<_>, Vec<_>) = pipeline.summaries_of(source).partition(|own| own.sampler().is_some());
    let (mut verdicts, mut lacks) = (Vec::new(), Vec::new());
    for summary in summaries {
        match Match::new(aggregation, aggregate, summary) {
            Ok(matched) => verdicts.push(of_match(&matched, summary)?),
            Err(lack) => lacks.push(format!("{} {lack}", summary.name)),
        }
    }
    if let Some(best) = verdicts.into_iter().min_by(|a, b| a.need.cmp(&b.need)) {
        return Ok(best);
    }
    let sample = samples.into_iter().find(|sample| from_samples::check(aggregation, sample).is_ok());
    let why = if lacks.is_empty() { format!("{} has no summary", source.name) } else { lacks.join("; ") };
    let is_approximate = requests.iter().all(|request| request.as_ref().is_some_and(|request| request.side.is_some()));
    let text = match sample {
        Some(sample) if is_approximate => format!("{why}. Without the log, {} estimates it", sample.name),
        Some(sample) => format!("{why}. {} could estimate its approx_ twin", sample.name),
        None => why,
    };
    let refusal = (sample.is_none() || !is_approximate).then(|| refusal::of_mismatch(aggregation, source, &lacks));
    Ok(Verdict { need: Need::Log, text, refusal })
}

/// Goes by the buckets at the range's edges, and by a few within it.
fn of_match(matched: &Match, summary: &Arc<Summary>) -> Result<Verdict> {
    let (rules, zone, name) = (Program::new(matched)?.time, summary.source.spelling.zone, &summary.name);
    let range = time::overlap(&rules.range, &EVENT_TIMES);
    let within = (0..40)
        .map(|step| time::now().clamp(range.start, range.end.max(range.start)) - step * (DAY + 61 * time::MINUTE));
    let (mut coarsest, mut are_only_edges) = (None, false);
    for level in summary.tilt.levels().iter().rev() {
        let bucket = |time| level.width.bucket(time, zone);
        let edges: Vec<_> = [rules.range.start, rules.range.end.saturating_sub(1)]
            .into_iter()
            .filter(|time| EVENT_TIMES.contains(time))
            .map(bucket)
            .collect();
        let inner: Vec<_> = within.clone().map(bucket).filter(|bucket| !edges.contains(bucket)).collect();
        let [cuts_edges, cuts_inner] =
            [rules.fits(&edges)?, rules.fits(&inner)?].map(|fits| fits.contains(&Fit::Split));
        are_only_edges = !cuts_inner;
        coarsest = coarsest.or((!cuts_edges && !cuts_inner).then_some(level));
    }
    let Some(finest) = summary.tilt.levels().first() else { bail!("a tilt has levels") };
    let (need, text) = match coarsest.map(|level| (level.width, level.keep)) {
        Some((width, None)) => (Need::Nothing, format!("{name} answers it, from buckets of {width}")),
        Some((width, Some(keep))) => {
            (Need::LogLater, format!("{name} answers it from buckets of {width}, which it keeps for {keep}"))
        }
        None if are_only_edges => {
            (Need::LogForEdges, format!("the range cuts {name}'s buckets of {}; --snap would widen it", finest.width))
        }
        None => (Need::Log, format!("it is finer than {name}'s buckets of {}", finest.width)),
    };
    Ok(Verdict { need, text, refusal: None })
}
