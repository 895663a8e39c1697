//! Adding to a plan the bounds of the columns that are plain approximations.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, Projection};

use crate::sql;
use crate::summary::Side;

/// Those of the `wanted` columns that have bounds. For each, the plan gets a lower and an upper at its end.
pub fn add(plan: &LogicalPlan, wanted: Vec<usize>) -> Result<(LogicalPlan, Vec<usize>)> {
    match plan {
        LogicalPlan::Aggregate(aggregate) => {
            let (mut calls, mut found) = (aggregate.aggr_expr.clone(), Vec::new());
            let first_call = aggregate.schema.fields().len() - calls.len();
            for column in wanted.into_iter().filter(|column| *column >= first_call) {
                let Expr::AggregateFunction(call) = calls[column - first_call].clone().unalias() else { continue };
                let is_estimate =
                    matches!(sql::request_of(&call), Ok(Some(request)) if request.side == Some(Side::Estimate));
                for wrapper in ["lower_bound", "upper_bound"].into_iter().filter(|_| is_estimate) {
                    let Some(bound) = sql::bound_of(&call, wrapper) else { continue };
                    calls.push(Expr::AggregateFunction(bound).alias(format!("{wrapper} {}", calls.len())));
                    found.extend((wrapper == "upper_bound").then_some(column));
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
                let Some(pair) = inner.iter().position(|own| Some(*own) == source(&column)) else { continue };
                for bound in &added[2 * pair..][..2] {
                    exprs.push(Expr::Column(bound.clone()).alias(format!("bound {} of {}", exprs.len(), bound.name)));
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
