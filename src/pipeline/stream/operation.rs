//! What a stream does besides selecting rows.

use std::sync::Arc;

use anyhow::{Result, bail};
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::{Grouping, Inputs, Join, Pattern, Window};
use crate::pipeline::Source;
use crate::time::Micros;

#[derive(Debug)]
pub enum Operation {
    Rows,
    Unique { key: Vec<Expr>, period: Micros },
    Join(Join),
    Window(Window, Grouping),
    Pattern(Pattern, Grouping),
}

impl Operation {
    /// `leaf` is what is left of a plan below the part that works row by row.
    pub(super) fn of(
        leaf: &LogicalPlan,
        (window, pattern): (Option<Window>, Option<Pattern>),
        (name, source): (&str, &Arc<Source>),
        inputs: Inputs,
    ) -> Result<Operation> {
        Ok(match (leaf, window, pattern) {
            (LogicalPlan::Aggregate(aggregate), Some(window), _) => {
                Operation::Window(window, Grouping::of_window(aggregate, name, source)?)
            }
            (LogicalPlan::Aggregate(aggregate), _, Some(pattern)) => {
                Operation::Pattern(pattern, Grouping::of(aggregate, name, &Arc::new(Pattern::matched_source(source)))?)
            }
            (LogicalPlan::Aggregate(_), ..) => bail!(
                "a stream aggregates FROM tumble(…), hop(…) or session(…); for totals over any period, create a summary"
            ),
            (LogicalPlan::TableScan(_), Some(_), _) => bail!("a window needs GROUP BY window_start"),
            (LogicalPlan::TableScan(_), ..) => Operation::Rows,
            (LogicalPlan::Join(join), None, None) => Operation::Join(Join::of(join, source, inputs.tables)?),
            (LogicalPlan::Sort(_) | LogicalPlan::Limit(_), ..) => bail!("a stream has no end, so no ORDER BY or LIMIT"),
            (LogicalPlan::Distinct(_), ..) => {
                bail!("DISTINCT has no bound on its state; use unique_key and unique_for")
            }
            (LogicalPlan::Window(_), ..) => {
                bail!("a stream cannot use OVER; use a window, or MATCH_RECOGNIZE with PREV")
            }
            (LogicalPlan::Union(_), ..) => bail!("a stream cannot use UNION"),
            _ => bail!("a stream filters, selects, unnests, and has one join, window or pattern; let one read another"),
        })
    }

    pub(super) fn needless_options(&self) -> Vec<(&'static str, &'static str)> {
        let without_time = |reason| vec![("wait", reason), ("lateness", reason)];
        let key = ("key", "a window's rows have their window and group as their key");
        match self {
            Operation::Rows => without_time("this stream writes each event at once, however late it is"),
            Operation::Window(Window::Counted { .. }, _) => {
                [without_time("a count takes every event"), vec![key]].concat()
            }
            Operation::Window(..) => vec![key],
            Operation::Pattern(..) => vec![("lateness", "a match is never revised; give a longer wait")],
            Operation::Unique { .. } | Operation::Join(_) => Vec::new(),
        }
    }

    pub(super) fn state_meaning(&self, source: &Source) -> String {
        let of_values = |exprs: &[Expr]| format!("{exprs:?} {}", source.describe(exprs));
        let own = match self {
            Operation::Rows => return format!("rows of {}", source.topic),
            Operation::Unique { key, period } => format!("unique {period} {}", of_values(key)),
            Operation::Join(Join { key, table, table_key, .. }) => {
                let of_table = table.source.describe(&[table_key.clone(), table.source.time_column()]);
                format!("join {} {table_key:?} {of_table}", of_values(std::slice::from_ref(key)))
            }
            Operation::Window(window, Grouping { summary, .. }) => {
                let exprs: Vec<_> = summary.expressions().cloned().collect();
                format!("{window:?} {:?} {} {}", summary.measures, summary.filters.len(), of_values(&exprs))
            }
            Operation::Pattern(pattern, Grouping { summary, .. }) => {
                let exprs: Vec<_> = summary.dimensions.iter().map(|(expr, _)| expr.clone()).collect();
                format!("{} {}", pattern.meaning(), of_values(&exprs))
            }
        };
        format!("{own} {}", of_values(&[source.time_column()]))
    }
}
