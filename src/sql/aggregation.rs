//! An aggregate over a source, reduced to expressions on the source's own columns. Summaries and
//! queries take this same form, so that they can be compared.

use std::any::Any;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, TableSource};

/// A source as the planner sees it. It cannot be scanned: every use is replaced by what answers it.
pub struct SourceTable {
    pub name: String,
    pub schema: SchemaRef,
    pub event_time: String,
}

impl TableSource for SourceTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}

/// The source that this node scans, if it scans one.
pub fn source_name(plan: &LogicalPlan) -> Option<&str> {
    let LogicalPlan::TableScan(scan) = plan else { return None };
    (scan.source.as_ref() as &dyn Any).downcast_ref::<SourceTable>().map(|table| table.name.as_str())
}

#[derive(Debug, Clone)]
pub struct Aggregation {
    pub source: String,
    /// Conditions that must all hold.
    pub filters: Vec<Expr>,
    pub groups: Vec<Expr>,
    pub calls: Vec<AggregateFunction>,
}

impl Aggregation {
    /// `None` unless only filters and projections stand between the aggregate and a source.
    pub fn of(aggregate: &Aggregate) -> Option<Aggregation> {
        let rows = Rows::of(&aggregate.input)?;
        let inline = |expr: &Expr| rows.inline(expr, aggregate.input.schema());
        let call = |expr: &Expr| if let Expr::AggregateFunction(call) = inline(expr)? { Some(call) } else { None };
        let groups = aggregate.group_expr.iter().map(inline).collect::<Option<_>>()?;
        let calls = aggregate.aggr_expr.iter().map(call).collect::<Option<_>>()?;
        Some(Aggregation { source: rows.source, filters: rows.filters, groups, calls })
    }

    /// The table and the conditions of a plain `SELECT` on a source.
    pub fn filters_of(plan: &LogicalPlan) -> Option<(String, Vec<Expr>)> {
        Rows::of(plan).map(|rows| (rows.source, rows.filters))
    }

    /// The expressions of a plain `SELECT` on a source.
    pub fn selected(plan: &LogicalPlan) -> Option<Vec<Expr>> {
        Rows::of(plan).map(|rows| rows.columns)
    }
}

struct Rows {
    source: String,
    filters: Vec<Expr>,
    /// What each of a node's columns is.
    columns: Vec<Expr>,
}

impl Rows {
    fn of(plan: &LogicalPlan) -> Option<Rows> {
        match plan {
            LogicalPlan::SubqueryAlias(alias) => Rows::of(&alias.input),
            LogicalPlan::Filter(filter) => {
                let mut rows = Rows::of(&filter.input)?;
                rows.filters.extend(split_conjunction_owned(rows.inline(&filter.predicate, filter.input.schema())?));
                Some(rows)
            }
            LogicalPlan::Projection(projection) => {
                let rows = Rows::of(&projection.input)?;
                let columns = projection
                    .expr
                    .iter()
                    .map(|expr| rows.inline(expr, projection.input.schema()))
                    .collect::<Option<_>>()?;
                Some(Rows { columns, ..rows })
            }
            _ => {
                let columns =
                    plan.schema().fields().iter().map(|field| Expr::Column(Column::new_unqualified(field.name())));
                Some(Rows { source: source_name(plan)?.to_owned(), filters: Vec::new(), columns: columns.collect() })
            }
        }
    }

    fn inline(&self, expr: &Expr, schema: &DFSchema) -> Option<Expr> {
        let inlined = expr.clone().transform_up(|expr| {
            Ok(match expr {
                Expr::Column(column) => Transformed::yes(self.columns[schema.index_of_column(&column)?].clone()),
                Expr::Alias(alias) => Transformed::yes(*alias.expr),
                other => Transformed::no(other),
            })
        });
        inlined.ok().map(|inlined| inlined.data)
    }
}
