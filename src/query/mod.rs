//! Answering SQL: from summaries, from the log, and from samples.

mod bounds;
mod builds;
mod cache;
mod constancy;
mod cover;
mod draw;
mod from_log;
mod from_samples;
mod from_summaries;
mod matching;
mod merger;
mod notices;
mod observed;
mod options;
mod partial;
mod program;
mod recipe;
mod refusal;
mod rewrite;
mod rough;
mod scan;
mod seam;
mod span;
mod status;
mod survey;
mod system;
mod tables;
mod time_rules;
mod views;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
pub use builds::{Builds, View};
pub use cache::Cache;
pub use cover::Uncovered;
use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringArray};
use datafusion::arrow::datatypes::{FieldRef, Fields, Schema};
use datafusion::logical_expr::LogicalPlan;
pub use draw::Draw;
pub use options::{Options, setting};
pub use partial::{Partial, Shelves, Standing};
pub use program::{Purpose, Reading};
pub use recipe::Recipe;
use serde::{Deserialize, Serialize};
pub use span::Span;
pub use status::{PartitionStatus, Status, StreamStatus, SummaryStatus};
pub use survey::{Need, metric_problems, survey};
pub use system::rejects;
pub use tables::{Table, answer_schema, parameter_types, tables};

use self::rewrite::Rewriter;
use self::scan::Findings;
use crate::format::output::Bounds;
use crate::log::{Log, Topic};
use crate::operator::Reject;
use crate::operator::stream::StreamReject;
use crate::pipeline::Pipeline;
use crate::sql::{Allowance, Planner, explain, syntax};
use crate::store::BuildId;
use crate::time::Micros;

const PLAN_COLUMN: &str = "plan";

/// Where cells come from. Each list has exactly one item for each partition, in order.
pub trait CellSource: Sync {
    fn builds(&self) -> &Builds;

    fn partials(&self, reading: &Reading, recipe: Recipe, allowance: &Allowance) -> Result<Vec<Partial>>;

    /// The draw's `most_rows` are those of all partitions together.
    fn draws(&self, draw: Draw, allowance: &Allowance) -> Result<Vec<Partial>>;

    fn spans(&self, index: BuildId, times: Range<Micros>) -> Result<Vec<Span>>;

    fn rejects(&self, index: BuildId) -> Result<Vec<Vec<Reject>>>;

    /// Of all streams, in any order.
    fn stream_rejects(&self) -> Result<Vec<StreamReject>>;

    fn status(&self) -> Result<Status>;

    fn log(&self) -> Arc<dyn Log>;

    /// Why the log cannot be reached, if it cannot.
    fn log_error(&self) -> Option<String>;

    /// It does not wait for a log that is known to be away.
    fn describe(&self, topic: &str) -> Result<Topic>;
}

/// The least lasting or certain of what went into an answer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Served {
    #[default]
    Summary,
    Log,
    Estimate,
}

pub struct Answer {
    pub rows: RecordBatch,
    pub bounds: Vec<Bounds>,
    /// What the reader should know: lag, gaps, bad values, and what was read.
    pub notices: Vec<String>,
    pub served: Served,
}

impl Answer {
    pub fn new(rows: RecordBatch, notices: Vec<String>) -> Answer {
        Answer { rows, bounds: Vec::new(), notices, served: Served::Summary }
    }
}

/// A query, with all else that its plan depends on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Statement {
    pub sql: String,
    pub options: Options,
    pub now: Micros,
}

struct Planned {
    planner: Planner,
    plan: LogicalPlan,
    /// Of its columns, where they were written.
    names: Vec<Option<String>>,
    /// The columns whose bounds follow all others.
    bounded: Vec<usize>,
    is_explained: bool,
}

impl Statement {
    /// `add_system_tables` is told the names of the tables that the query uses.
    fn plan(
        &self,
        pipeline: &Pipeline,
        allowance: Arc<Allowance>,
        add_system_tables: impl FnOnce(&mut Planner, &[String]) -> Result<()>,
    ) -> Result<Planned> {
        let (mut query, is_explained) = syntax::parse_question(&self.sql)?;
        let (names, mut planner) =
            (syntax::written_names(&query), tables::planner_for(&mut query, pipeline, allowance)?);
        planner.set_now(self.now);
        add_system_tables(&mut planner, &syntax::table_names(&query))?;
        let plan = planner.plan(query).map_err(explain)?;
        let wanted = (0..plan.schema().fields().len()).filter(|_| self.options.with_bounds).collect::<Vec<_>>();
        let (plan, bounded) = match bounds::add(&plan, wanted) {
            Ok((with_bounds, bounded)) if !bounded.is_empty() => (with_bounds, bounded),
            _ => (plan, Vec::new()),
        };
        Ok(Planned { planner, plan, names, bounded, is_explained })
    }
}

pub fn answer(statement: &Statement, cells: &dyn CellSource, allowance: Arc<Allowance>) -> Result<Answer> {
    let view = &cells.builds().view(statement.options.branch.as_deref())?;
    let add_tables = |planner: &mut Planner, names: &[String]| system::add_tables(planner, names, Some((view, cells)));
    let Planned { planner, plan, names, bounded, is_explained } =
        statement.plan(view.pipeline, allowance.clone(), add_tables)?;
    let mut known_loss = None;
    let (mut rows, mut rewriter) = loop {
        let (loss, records_left) = (known_loss.clone().into(), statement.options.scan_limit.into());
        let mut rewriter = Rewriter {
            statement,
            view,
            cells,
            planner: &planner,
            allowance: allowance.clone(),
            findings: Arc::new(Findings { loss, records_left, ..Findings::default() }),
            is_explaining: is_explained,
            aggregates: Vec::new(),
            notices: Vec::new(),
            steps: Vec::new(),
            served: Served::Summary,
        };
        let rewritten = rewriter.rewrite(plan.clone())?;
        if is_explained {
            let steps = Arc::new(StringArray::from(rewriter.steps)) as ArrayRef;
            return Ok(Answer::new(RecordBatch::try_from_iter([(PLAN_COLUMN, steps)])?, rewriter.notices));
        }
        let (rows, loss) = (planner.run(&rewritten), rewriter.findings.loss.lock().clone());
        match rows {
            // Only reading it has shown that the log is not whole.
            Err(_) if known_loss.is_none() && loss.is_some() => known_loss = loss,
            rows => break (rows.map_err(explain)?, rewriter),
        }
    };
    let bad_values = std::mem::take(&mut *rewriter.findings.bad_values.lock());
    rewriter.note(notices::of_bad_values(bad_values));
    rewriter.note(notices::of_streams(&plan, view, cells)?);
    rewriter.note(cells.log_error().map(|error| format!("the answer may lag: {error}")));
    let bounds = Bounds::split_off(&mut rows, bounded);
    Ok(Answer { rows: rename(&rows, names)?, bounds, notices: rewriter.notices, served: rewriter.served })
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
