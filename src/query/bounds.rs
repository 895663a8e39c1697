//! Adding to a plan the bounds of the columns that are plain approximations.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, Projection};

use crate::sql;

/// Those of the `wanted` columns that have bounds. For each, the plan gets a lower and an upper at its end.
pub fn add(plan: &LogicalPlan, wanted: Vec<usize>) -> Result<(LogicalPlan, Vec<usize>)> {
    match plan {
        LogicalPlan::Aggregate(aggregate) => {
            let (mut calls, mut found) = (aggregate.aggr_expr.clone(), Vec::new());
            let first_call = aggregate.schema.fields().len() - calls.len();
            for column in wanted.into_iter().filter(|column| *column >= first_call) {
                for bound in
                    sql::bounds_of(&calls[column - first_call]).inspect(|_| found.push(column)).into_iter().flatten()
                {
                    calls.push(bound.alias(format!("bound {}", calls.len())));
                }
            }
            Ok((
                LogicalPlan::Aggregate(Aggregate::try_new(
                    aggregate.input.clone(),
                    aggregate.group_expr.clone(),
                    calls,
                )?),
                found,
            ))
        }
        LogicalPlan::Projection(projection) => {
            let source = |column: &usize| {
                let expr = projection.expr[*column].clone().unalias_nested().data;
                projection.input.schema().maybe_index_of_column(expr.try_as_col()?)
            };
            let mut inner: Vec<_> = wanted.iter().filter_map(source).collect();
            inner.sort_unstable();
            inner.dedup();
            let (input, inner) = add(&projection.input, inner)?;
            let added = input.schema().columns().split_off(projection.input.schema().fields().len());
            let (mut exprs, mut found) = (projection.expr.clone(), Vec::new());
            for column in wanted {
                let of_input = inner.iter().position(|own| Some(*own) == source(&column));
                let of_input = of_input.map(|pair| [0, 1].map(|side| Expr::Column(added[2 * pair + side].clone())));
                let Some(bounds) = of_input.or_else(|| sql::bounds_of(&projection.expr[column])) else { continue };
                for bound in bounds {
                    let name = format!("bound {} of {}", exprs.len(), bound.schema_name());
                    exprs.push(bound.alias(name));
                }
                found.push(column);
            }
            Ok((LogicalPlan::Projection(Projection::try_new(exprs, Arc::new(input))?), found))
        }
        LogicalPlan::Filter(_) | LogicalPlan::Limit(_) | LogicalPlan::Sort(_) | LogicalPlan::SubqueryAlias(_) => {
            let (input, found) = add(plan.inputs()[0], wanted)?;
            Ok((plan.with_new_exprs(plan.expressions(), vec![input])?, found))
        }
        _ => Ok((plan.clone(), Vec::new())),
    }
}
