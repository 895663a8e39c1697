//! A reading, as another worker can follow it. Plans cannot be sent, so that worker plans the same SQL.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{Aggregate, LogicalPlan};
use serde::{Deserialize, Serialize};

use super::matching::Match;
use super::partial::Program;
use super::{Builds, Reading, Statement, View, planner_for, system};
use crate::pipeline::{Source, Summary};
use crate::sql::{self, Aggregation, QueryMemory, syntax};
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
        reading: &Reading,
    ) -> Recipe {
        Recipe {
            statement: statement.clone(),
            aggregate,
            matched: matched.0,
            outline: outline(matched.1),
            build: reading.build,
            window: reading.window.clone(),
            dimensions: reading.dimensions.clone(),
            measures: reading.measures.clone(),
        }
    }

    pub fn follow<T>(&self, builds: &Builds, read: impl FnOnce(&Reading) -> Result<T>) -> Result<T> {
        let differs = "another worker plans this query differently; run one release on all";
        let (view, query) = (builds.view(self.statement.branch.as_deref())?, syntax::parse_query(&self.statement.sql)?);
        let mut planner = planner_for(&query, view.pipeline, QueryMemory::unlimited())?;
        planner.set_now(self.statement.now);
        system::add_tables(&mut planner, &[], None)?;
        let plan = planner.plan(query).map_err(|error| anyhow!(sql::message(&error)))?;
        let (aggregate, aggregation) = aggregates(&plan)?.into_iter().nth(self.aggregate).context(differs)?;
        let source = view.pipeline.source(&aggregation.source).context(differs)?;
        let matched = Match::new(&aggregation, &aggregate, &view.summary_on(self.matched, source).context(differs)?)?;
        ensure!(outline(&matched) == self.outline, differs);
        let summary = if self.build == self.matched { &matched.summary } else { builds.summary(self.build) };
        read(&Reading {
            program: &Program::new(&matched)?,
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
