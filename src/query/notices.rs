//! What an answer's reader should know about the records behind it.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;

use super::{CellSource, PartitionStatus, View};
use super::{Partial, Reading, Standing};
use crate::pipeline::Source;
use crate::sql;
use crate::store::{Build, Catalog};
use crate::time::{self, EVENT_TIMES, Micros, overlap};

/// Of each reading, with its partial results.
pub fn of(gathered: &[(Reading, Vec<Partial>)], catalog: &Catalog) -> Result<Vec<String>> {
    let (mut notices, mut of_last, mut all_bad_values) = (Vec::new(), Vec::new(), BTreeMap::<_, u64>::new());
    for (reading, partials) in gathered {
        let (source, standings): (_, Vec<_>) =
            (&reading.summary.source, partials.iter().map(|own| &own.standing).collect());
        let touches = |times| reading.program.time.wants_any_of(overlap(&times, &reading.window));
        for (field, count) in bad_values(&standings, &reading.measures, touches)? {
            *all_bad_values.entry(field).or_default() += count;
        }
        notices.extend(of_history(source, &catalog.builds[&reading.build], &standings, touches)?);
        of_last = of_reading(&source.topic, &standings);
    }
    Ok(notices.into_iter().chain(of_last).chain(of_bad_values(all_bad_values)).collect())
}

/// By field, those that may have gone into the `measures` at times that the query `touches`.
pub fn bad_values(
    standings: &[&Standing],
    measures: &[usize],
    touches: impl Fn(Range<Micros>) -> Result<bool>,
) -> Result<BTreeMap<String, u64>> {
    let mut counts = BTreeMap::new();
    for (field, bad) in standings.iter().flat_map(|standing| &standing.progress.bad_values) {
        let is_used = bad.measures.as_ref().is_none_or(|touched| touched.iter().any(|own| measures.contains(own)));
        if is_used && touches(bad.times.clone())? {
            *counts.entry(field.clone()).or_default() += bad.count;
        }
    }
    Ok(counts)
}

pub fn of_bad_values(counts: BTreeMap<String, u64>) -> impl Iterator<Item = String> {
    counts.into_iter().map(|(field, count)| {
        format!("up to {count} of the values of {field} were bad and count as NULL; see system.rejects")
    })
}

/// What the build lacks of the times that the query `touches`.
pub fn of_history(
    source: &Source,
    build: &Build,
    standings: &[&Standing],
    touches: impl Fn(Range<Micros>) -> Result<bool>,
) -> Result<Vec<String>> {
    let (mut notices, show) = (Vec::new(), |time| time::display(time, source.spelling.zone));
    let begun_late = standings.iter().map(|standing| &standing.progress).filter(|progress| progress.first_offset > 0);
    let begins = begun_late.map(|progress| progress.first_time.unwrap_or(EVENT_TIMES.end)).max();
    if let Some(begins) = begins.filter(|_| build.seam == Micros::MIN)
        && touches(EVENT_TIMES.start..begins)?
    {
        let when = if begins < EVENT_TIMES.end {
            format!("about {}", show(begins))
        } else {
            "the time of that first run".to_owned()
        };
        notices.push(format!(
            "{} was not read from its first record, so its history before {when} is incomplete",
            source.topic
        ));
    }
    if touches(EVENT_TIMES.start..build.doubtful_until)? {
        notices.push(format!(
                "events before {} may be missing: the event time was changed after the log had lost records, so the seam is an estimate",
                show(build.doubtful_until)
            ));
    }
    for hole in &build.holes {
        if touches(hole.clone())? {
            notices.push(format!(
                "there is a gap from {} to {}: the log had lost those records by the replay",
                show(hole.start),
                show(hole.end)
            ));
        }
    }
    Ok(notices)
}

/// Lag, gaps and rejected records.
pub fn of_reading(topic: &str, standings: &[&Standing]) -> Vec<String> {
    let mut notices = Vec::new();
    let lag: i64 =
        standings.iter().map(|standing| (standing.ledger.known_end - standing.progress.next_offset).max(0)).sum();
    if lag > 0 {
        notices.push(format!("the answer lags: up to {lag} records of {topic} have not been read yet"));
    }
    for standing in standings {
        notices.extend(standing.stalled.iter().map(|gap| format!("reading has stopped at a gap: {gap}")));
        notices.extend(
            standing.ledger.gaps.iter().map(|gap| format!("there is a gap, whose records are not counted: {gap}")),
        );
    }
    let rejected: u64 = standings.iter().map(|standing| standing.ledger.tally.rejected).sum();
    if rejected > 0 {
        notices.push(format!(
            "{rejected} of the records in {topic} could not be read and are not counted; see system.rejects"
        ));
    }
    notices
}

/// A source that a stream writes lacks what that stream, or one before it, has not read yet.
pub fn of_streams(plan: &LogicalPlan, view: &View, cells: &dyn CellSource) -> Result<Vec<String>> {
    let (pipeline, mut streams) = (view.pipeline, BTreeMap::new());
    let note = |node: &LogicalPlan| {
        let source =
            sql::source_name(node).map(|name| pipeline.summary(name).map_or(name, |sample| &sample.source.name));
        let chain = std::iter::successors(source.and_then(|name| pipeline.stream(name)), |own| {
            pipeline.stream(&own.source.name)
        });
        streams.extend(chain.map(|stream| (&stream.name, &stream.topic)));
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(note)?;
    let partitions = if streams.is_empty() { Vec::new() } else { cells.status()?.partitions };
    let notice = |(name, topic): (&String, &String)| {
        let stages = view.builds.catalog.stages.values().filter(|stage| stage.is_live && stage.target == *topic);
        let inputs: Vec<_> = stages.map(|stage| &stage.input).collect();
        let is_behind =
            |at: &&PartitionStatus| inputs.contains(&&at.topic) && at.lag_seconds.is_none_or(|seconds| seconds > 1.0);
        match partitions.iter().filter(is_behind).map(|at| at.lag_records).sum::<i64>() {
            _ if inputs.is_empty() => Some(format!("the stream {name} has not run, since it is only in a branch")),
            0 => None,
            lag => Some(format!("the answer lags: the stream {name} has {lag} records to read")),
        }
    };
    Ok(streams.into_iter().filter_map(notice).collect())
}
