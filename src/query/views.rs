//! A summary's name as a view of its own `SELECT`.

use anyhow::{Context, Result, ensure};
use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, GroupByExpr, Ident, Query, SelectItem, SetExpr, TableAlias, TableFactor, Value,
};

use crate::pipeline::{Pipeline, Summary};
use crate::sql::syntax;
use crate::time::Tilt;

const WINDOW_COLUMN: &str = "window_start";

pub fn expand(query: &mut Query, pipeline: &Pipeline) -> Result<()> {
    let own_tables = syntax::defined_tables(query);
    syntax::rewrite_tables(query, &mut |table| {
        let TableFactor::Table { name, alias, args, .. } = table else { return Ok(()) };
        let schemas: Vec<_> =
            name.0.iter().rev().skip(1).filter_map(|part| part.as_ident()).map(syntax::name).collect();
        // As a Postgres client names them.
        let is_public = schemas.first().is_some_and(|schema| schema == "public");
        if is_public {
            name.0.drain(..schemas.len());
        }
        let last = syntax::last_name(name);
        let is_ours = is_public || (schemas.is_empty() && !own_tables.contains(&last));
        let Some(summary) = pipeline.summary(&last).filter(|summary| is_ours && summary.query.is_some()) else {
            return Ok(());
        };
        ensure!(
            !own_tables.contains(&summary.source.name),
            "{last} is a view of {}, so no WITH query can have that name beside it",
            summary.source.name
        );
        let width = match args.as_ref().map(|given| &given.args[..]) {
            None => None,
            Some([FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Value(width)))]) => {
                width.value.clone().into_string()
            }
            Some(_) => Some(String::new()),
        };
        let subquery = Box::new(select_of(summary, args.as_ref().map(|_| width.unwrap_or_default()))?);
        let own_name =
            || TableAlias { explicit: true, name: Ident::with_quote('"', &last), columns: Vec::new(), at: None };
        *table = TableFactor::Derived {
            lateral: false,
            subquery,
            alias: alias.take().or_else(|| Some(own_name())),
            sample: None,
        };
        Ok(())
    })
}

/// With a `width`, it is also grouped by buckets of that.
pub fn select_of(summary: &Summary, width: Option<String>) -> Result<Query> {
    let mut query = *summary.query.clone().context("only a summary is a view")?;
    let mut names = syntax::written_names(&query).into_iter();
    let SetExpr::Select(select) = &mut *query.body else { return Ok(query) };
    for item in &mut select.projection {
        if let (Some(Some(name)), SelectItem::UnnamedExpr(expr)) = (names.next(), &item) {
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::with_quote('"', name) };
        }
    }
    let Some(width) = width else { return Ok(query) };
    let usage = || format!("give {0} the width of a window, as in {0}('1 hour')", summary.name);
    let width = width.parse::<Tilt>().with_context(usage)?.levels()[0].width;
    let time = Ident::with_quote('"', &summary.source.event_time);
    let window = syntax::parser(&format!("time_bucket('{width}', {time})"))?.parse_expr()?;
    select.projection.insert(0, SelectItem::ExprWithAlias { expr: window.clone(), alias: Ident::new(WINDOW_COLUMN) });
    if let GroupByExpr::Expressions(groups, _) = &mut select.group_by {
        for group in groups.iter_mut() {
            if let Expr::Value(value) = group
                && let Value::Number(position, _) = &mut value.value
            {
                *position = (position.parse::<usize>()? + 1).to_string();
            }
        }
        groups.push(window);
    }
    Ok(query)
}
