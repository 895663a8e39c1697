//! Answering SQL from summaries.

mod builds;
mod constancy;
mod cover;
mod matching;
mod notices;
mod partial;
mod refusal;
mod rewrite;
mod seam;
mod system;

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, anyhow};
pub use builds::{Builds, View};
pub use cover::Uncovered;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::Schema;
use datafusion::sql::sqlparser::ast::Query;
pub use partial::{Partial, Reading, partial};

use crate::operator::Reject;
use crate::sql::{self, Planner, QueryMemory, syntax};
use crate::store::BuildId;
use crate::time::Zone;

/// Where cells come from. A query needs exactly one partial result from each partition.
pub trait CellSource: Sync {
    fn builds(&self) -> &Builds;

    fn partitions(&self, topic: &str) -> Vec<i32>;

    fn partial(&self, partition: i32, reading: &Reading, memory: &QueryMemory) -> Result<Result<Partial, Uncovered>>;

    fn rejects(&self, index: BuildId, partition: i32) -> Result<Vec<Reject>>;
}

pub struct Answer {
    pub rows: RecordBatch,
    /// What the reader should know: lag, gaps and bad values.
    pub notices: Vec<String>,
}

/// Answers from the live pipeline, or from a branch.
pub fn answer(query: Query, branch: Option<&str>, cells: &dyn CellSource, memory: Arc<QueryMemory>) -> Result<Answer> {
    let explain = |error| anyhow!(sql::message(&error));
    let view = cells.builds().view(branch)?;
    let tables = syntax::table_names(&query);
    let zone =
        tables.iter().find_map(|name| view.pipeline.source(name)).map_or(Zone::UTC, |source| source.spelling.zone);
    let mut planner = Planner::new(zone, memory.clone())?;
    view.pipeline.sources.iter().for_each(|source| source.add_to(&mut planner));
    system::add_tables(&mut planner, &tables, &view, cells)?;
    refusal::check_tables(&tables, &query, view.pipeline)?;

    let names = syntax::written_names(&query);
    let plan = planner.plan(query).map_err(explain)?;
    let (plan, notices) = rewrite::onto_summaries(plan, &view, cells, &memory)?;
    let rows = planner.run(&plan).map_err(explain)?;
    Ok(Answer { rows: rename(&rows, names)?, notices })
}

/// Names columns as they were written, and each differently.
fn rename(rows: &RecordBatch, written: Vec<Option<String>>) -> Result<RecordBatch> {
    let (mut written, mut taken, mut fields) = (written.into_iter(), HashSet::new(), Vec::new());
    for field in rows.schema_ref().fields() {
        let name = written.next().flatten().unwrap_or_else(|| field.name().clone());
        let mut spellings = (1..).map(|copy| if copy == 1 { name.clone() } else { format!("{name}_{copy}") });
        let name = spellings.find(|name| taken.insert(name.clone())).unwrap_or_default();
        fields.push(field.as_ref().clone().with_name(name).with_nullable(true));
    }
    let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
    Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), rows.columns().to_vec(), &options)?)
}
