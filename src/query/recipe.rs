//! A reading, as another worker can follow it. Plans cannot be sent, so that worker plans the same SQL.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{Aggregate, LogicalPlan};
use serde::{Deserialize, Serialize};

use super::matching::Match;
use super::program::Program;
use super::{Builds, Purpose, Reading, Statement, View, system};
use crate::pipeline::{Source, Summary};
use crate::sql::{Aggregation, Allowance};
use crate::store::BuildId;
use crate::time::Micros;

#[derive(Clone, Serialize, Deserialize)]
pub struct Recipe {
    statement: Statement,
    /// Which of the plan's [`aggregates`], and the build that it was matched to.
    aggregate: usize,
    matched: BuildId,
    /// What the match came out as, so that a release that plans otherwise is noticed.
    outline: String,
    snapped: Option<Range<Micros>>,
    purpose: Purpose,
    build: BuildId,
    window: Range<Micros>,
    dimensions: Vec<Option<usize>>,
    measures: Vec<usize>,
}

/// Those over a source, in a steady order.
pub fn aggregates(plan: &LogicalPlan) -> Result<Vec<(Aggregate, Aggregation)>> {
    let mut found = Vec::new();
    plan.apply_with_subqueries(|plan| {
        if let LogicalPlan::Aggregate(aggregate) = plan {
            found.extend(Aggregation::of(aggregate).map(|aggregation| (aggregate.clone(), aggregation)));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(found)
}

impl View<'_> {
    /// A build's definition in the words of `source`, if it can be put in them.
    pub fn summary_on(&self, build: BuildId, source: &Arc<Source>) -> Option<Arc<Summary>> {
        let current = self.pipeline.summaries.iter().find(|summary| self.edition.builds[&summary.name] == build);
        let current = current.filter(|summary| summary.source.name == source.name).cloned();
        current.or_else(|| self.builds.summary(build).on(source).map(Arc::new))
    }
}

impl Recipe {
    pub(super) fn new(
        statement: &Statement,
        aggregate: usize,
        matched: (BuildId, &Match),
        snapped: Option<Range<Micros>>,
        reading: &Reading,
    ) -> Recipe {
        Recipe {
            statement: statement.clone(),
            aggregate,
            matched: matched.0,
            outline: outline(matched.1),
            snapped,
            purpose: reading.purpose,
            build: reading.build,
            window: reading.window.clone(),
            dimensions: reading.dimensions.clone(),
            measures: reading.measures.clone(),
        }
    }

    pub fn follow<T>(&self, builds: &Builds, read: impl FnOnce(&Reading) -> Result<T>) -> Result<T> {
        let differs = "another worker plans this query differently; run one release on all";
        let view = builds.view(self.statement.options.branch.as_deref())?;
        let without_rows = |planner: &mut _, _: &[String]| system::add_tables(planner, &[], None);
        let plan = self.statement.plan(view.pipeline, Allowance::unlimited(), without_rows)?.plan;
        let (aggregate, aggregation) = aggregates(&plan)?.into_iter().nth(self.aggregate).context(differs)?;
        let source = view.pipeline.source(&aggregation.source).context(differs)?;
        let matched = Match::new(&aggregation, &aggregate, &view.summary_on(self.matched, source).context(differs)?)?;
        let matched = self.snapped.as_ref().map_or(matched.clone(), |range| matched.within(range));
        ensure!(outline(&matched) == self.outline, differs);
        let summary = if self.build == self.matched { &matched.summary } else { builds.summary(self.build) };
        read(&Reading {
            program: &Program::new(&matched)?,
            purpose: self.purpose,
            build: self.build,
            summary: summary.clone(),
            index: view.index(source),
            window: self.window.clone(),
            dimensions: self.dimensions.clone(),
            measures: self.measures.clone(),
        })
    }
}

fn outline(matched: &Match) -> String {
    let parts = matched.filters.iter().chain(&matched.keys).map(ToString::to_string);
    format!("{:?} {}", matched.measures, parts.collect::<Vec<_>>().join("; "))
}
