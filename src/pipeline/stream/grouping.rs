//! The aggregate of a window or of a match: the cells that it keeps, and what is read from them.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{Aggregate, Expr};

use super::Window;
use crate::pipeline::{Source, Summary};
use crate::sql::{self, Aggregation};
use crate::summary::Request;

#[derive(Debug)]
pub struct Grouping {
    /// Its tilt means nothing.
    pub summary: Arc<Summary>,
    /// Each column of the aggregate, with its name in messages.
    pub columns: Vec<(Answer, DataType, String)>,
}

#[derive(Debug)]
pub enum Answer {
    Start,
    End,
    Dimension(usize),
    Measure(usize, Request),
}

impl Grouping {
    pub(super) fn of_window(aggregate: &Aggregate, name: &str, source: &Arc<Source>) -> Result<Grouping> {
        let mut grouping = Grouping::of(aggregate, name, &Arc::new(Window::source(source)))?;
        let is_edge = |(answer, ..): &(Answer, _, _)| matches!(answer, Answer::Start | Answer::End);
        ensure!(grouping.columns.iter().any(is_edge), "a window needs GROUP BY window_start");
        ensure!(
            grouping
                .summary
                .expressions()
                .flat_map(Expr::column_refs)
                .all(|used| !Window::EDGES.contains(&&*used.name)),
            "window_start and window_end can be grouped by as they are, and used in SELECT and HAVING outside aggregates"
        );
        Arc::make_mut(&mut grouping.summary).source = source.clone();
        Ok(grouping)
    }

    pub(super) fn of(aggregate: &Aggregate, name: &str, source: &Arc<Source>) -> Result<Grouping> {
        let Aggregation { filters, groups, calls, .. } = Aggregation::of(aggregate)
            .context("a stream aggregates one source once, without a join or unnest; let one stream read another")?;
        let (mut summary, mut answers) = (Summary::of_stream(name, source, filters)?, Vec::new());
        for group in groups {
            let name = sql::display(&group);
            answers.push(
                match Window::EDGES.iter().position(|edge| group.try_as_col().is_some_and(|own| own.name == *edge)) {
                    Some(edge) => (if edge == 0 { Answer::Start } else { Answer::End }, name),
                    None => (Answer::Dimension(summary.add_dimension(group)?), name),
                },
            );
        }
        for call in &calls {
            let (measure, request) = summary.add_measure(call)?;
            answers.push((Answer::Measure(measure, request), sql::call_text(call)));
        }
        let columns = answers.into_iter().zip(aggregate.schema.fields());
        let columns = columns.map(|((answer, name), field)| (answer, field.data_type().clone(), name)).collect();
        Ok(Grouping { summary: Arc::new(summary), columns })
    }
}
