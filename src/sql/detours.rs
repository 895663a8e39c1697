//! Steers a plan around two of DataFusion's optimisations that change answers.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, Expr, LogicalPlan, Projection, Volatility, create_udf};

pub fn add(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut projections = 0;
    let steered = plan.transform_up_with_subqueries(|plan| match plan {
        LogicalPlan::Aggregate(ref aggregate) if matches!(aggregate.group_expr[..], [Expr::GroupingSet(_)]) => {
            let keys = aggregate.schema.fields().len() - aggregate.aggr_expr.len() - 1;
            hide_keys(plan, keys).map(Transformed::yes)
        }
        LogicalPlan::Projection(projection) => {
            projections += 1;
            set_apart(projection, projections).map(Transformed::yes)
        }
        _ => Ok(Transformed::no(plan)),
    });
    Ok(steered?.data)
}

/// The first of the `arguments`, by a function that the optimiser knows nothing of.
fn opaque(name: &str, arguments: Vec<(Expr, DataType)>) -> Expr {
    let (arguments, kinds): (Vec<_>, Vec<_>) = arguments.into_iter().unzip();
    let first = Arc::new(|values: &[ColumnarValue]| Ok(values[0].clone()));
    create_udf(name, kinds.clone(), kinds[0].clone(), Volatility::Immutable, first).call(arguments)
}

/// After `WHERE a = 1 GROUP BY ROLLUP (a)`, it takes `a` for a constant, although totals have NULL there, and so
/// leaves out sorts. The column after the keys is the grouping's id, which is no constant.
fn hide_keys(aggregate: LogicalPlan, keys: usize) -> Result<LogicalPlan> {
    let (schema, columns) = (aggregate.schema().clone(), aggregate.schema().columns());
    let typed = |at: usize| (Expr::Column(columns[at].clone()), schema.field(at).data_type().clone());
    let column = |at: usize| match at < keys {
        true => opaque("key", vec![typed(at), typed(keys)])
            .alias_qualified(columns[at].relation.clone(), columns[at].name()),
        false => typed(at).0,
    };
    Projection::try_new((0..columns.len()).map(column).collect(), Arc::new(aggregate)).map(LogicalPlan::Projection)
}

/// Of two projections that read alike it drops one, even `n + 1 AS n`.
fn set_apart(Projection { expr, input, schema, .. }: Projection, number: usize) -> Result<LogicalPlan> {
    let apart =
        expr.into_iter().zip(schema.iter()).map(|(expr, (table, field))| match expr.clone().unalias_nested().data {
            computed if computed.any_column_refs() && computed.try_as_col().is_none() => {
                opaque(&format!("step {number}"), vec![(computed, field.data_type().clone())])
                    .alias_qualified(table.cloned(), field.name())
            }
            _ => expr,
        });
    Projection::try_new_with_schema(apart.collect(), input, schema.clone()).map(LogicalPlan::Projection)
}
