//! Answering SQL from summaries.

mod builds;
mod constancy;
mod cover;
mod matching;
mod metric;
mod notices;
mod partial;
mod recipe;
mod refusal;
mod rewrite;
mod seam;
mod status;
mod system;

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, anyhow};
pub use builds::{Builds, View};
pub use cover::Uncovered;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{FieldRef, Fields, Schema};
use datafusion::sql::sqlparser::ast::Query;
pub use metric::metric_problems;
pub use partial::{Partial, Reading, partial};
pub use recipe::Recipe;
pub use rewrite::in_parallel;
use serde::{Deserialize, Serialize};
pub use status::{PartitionStatus, Status, SummaryStatus};
pub use system::rejects;

use crate::operator::Reject;
use crate::pipeline::Pipeline;
use crate::sql::{self, Planner, QueryMemory, syntax};
use crate::store::BuildId;
use crate::time::{Micros, Zone};

/// Where cells come from. A query needs exactly one partial result from each partition.
pub trait CellSource: Sync {
    fn builds(&self) -> &Builds;

    /// By partition.
    fn partials(
        &self,
        reading: &Reading,
        recipe: Recipe,
        memory: &QueryMemory,
    ) -> Result<Vec<Result<Partial, Uncovered>>>;

    /// By partition.
    fn rejects(&self, index: BuildId) -> Result<Vec<Vec<Reject>>>;

    fn status(&self) -> Result<Status>;

    /// Why the log cannot be reached, if it cannot.
    fn log_error(&self) -> Option<String>;
}

pub struct Answer {
    pub rows: RecordBatch,
    /// What the reader should know: lag, gaps and bad values.
    pub notices: Vec<String>,
}

/// A query, with all else that its plan depends on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Statement {
    pub sql: String,
    /// Or else it asks the live pipeline.
    pub branch: Option<String>,
    pub now: Micros,
}

pub fn answer(statement: &Statement, cells: &dyn CellSource, memory: Arc<QueryMemory>) -> Result<Answer> {
    let explain = |error| anyhow!(sql::message(&error));
    let (query, view) = (syntax::parse_query(&statement.sql)?, cells.builds().view(statement.branch.as_deref())?);
    let mut planner = planner_for(&query, view.pipeline, memory.clone())?;
    planner.set_now(statement.now);
    system::add_tables(&mut planner, &syntax::table_names(&query), Some((&view, cells)))?;
    let names = syntax::written_names(&query);
    let plan = planner.plan(query).map_err(explain)?;
    let (plan, mut notices) = rewrite::onto_summaries(plan, statement, &view, cells, &memory)?;
    notices.extend(cells.log_error().map(|error| format!("the answer may lag: {error}")));
    let rows = planner.run(&plan).map_err(explain)?;
    Ok(Answer { rows: rename(&rows, names)?, notices })
}

/// One that knows the pipeline's sources, in the zone of the first that `query` names.
fn planner_for(query: &Query, pipeline: &Pipeline, memory: Arc<QueryMemory>) -> Result<Planner> {
    let tables = syntax::table_names(query);
    refusal::check_tables(&tables, query, pipeline)?;
    let zone = tables.iter().find_map(|name| pipeline.source(name)).map_or(Zone::UTC, |source| source.spelling.zone);
    let mut planner = Planner::new(zone, memory)?;
    pipeline.sources.iter().for_each(|source| source.add_to(&mut planner));
    Ok(planner)
}

/// Names columns as they were written, and each differently.
fn column_names(fields: &Fields, written: Vec<Option<String>>) -> Vec<String> {
    let (mut written, mut taken) = (written.into_iter(), HashSet::new());
    let name = |field: &FieldRef| {
        let name = written.next().flatten().unwrap_or_else(|| field.name().clone());
        let mut spellings = (1..).map(|copy| if copy == 1 { name.clone() } else { format!("{name}_{copy}") });
        spellings.find(|name| taken.insert(name.clone())).unwrap_or_default()
    };
    fields.iter().map(name).collect()
}

fn rename(rows: &RecordBatch, written: Vec<Option<String>>) -> Result<RecordBatch> {
    let named = rows.schema_ref().fields().iter().zip(column_names(rows.schema_ref().fields(), written));
    let fields: Vec<_> =
        named.map(|(field, name)| field.as_ref().clone().with_name(name).with_nullable(true)).collect();
    let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
    Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), rows.columns().to_vec(), &options)?)
}
