//! A stream's join with a table.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use datafusion::logical_expr::{self, BinaryExpr, Expr, JoinType, LogicalPlan, Operator};

use crate::pipeline::{Source, Table};
use crate::sql;

#[derive(Debug)]
pub struct Join {
    pub table: Arc<Table>,
    /// Of the event, and of the table's row.
    pub key: Expr,
    pub table_key: Expr,
    pub keeps_unmatched: bool,
}

fn scanned(plan: &LogicalPlan) -> Option<&str> {
    if let LogicalPlan::SubqueryAlias(alias) = plan { scanned(&alias.input) } else { sql::source_name(plan) }
}

impl Join {
    pub(super) fn of(join: &logical_expr::Join, source: &Source, tables: &[Arc<Table>]) -> Result<Join> {
        let table = tables.iter().find(|table| scanned(&join.right) == Some(&table.source.name));
        let table = table.filter(|_| scanned(&join.left) == Some(&source.name)).context(
            "a stream has one join, as FROM source JOIN table ON …; for an array, SELECT unnest(array) instead",
        )?;
        ensure!(matches!(join.join_type, JoinType::Inner | JoinType::Left), "a stream takes JOIN or LEFT JOIN");
        let key_name = table.source.fields[table.key].name();
        let usage = format!(
            "join ON an expression of {} = {}.{key_name}; put other conditions in WHERE",
            source.name, table.source.name
        );
        let sides = match (&join.on[..], &join.filter) {
            ([(left, right)], None) => [left, right],
            ([], Some(Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }))) => [&**left, &**right],
            _ => bail!(usage),
        };
        let is_of =
            |expr: &Expr, side: &LogicalPlan| expr.column_refs().iter().all(|own| side.schema().has_column(own));
        let [key, table_key] = if is_of(sides[0], &join.left) { sides } else { [sides[1], sides[0]] };
        // Types may have been made alike, but anything more could give two rows one key.
        let bare = if let Expr::Cast(cast) = table_key { &*cast.expr } else { table_key };
        let is_key = is_of(bare, &join.right) && bare.try_as_col().is_some_and(|column| column.name == *key_name);
        ensure!(is_key && is_of(key, &join.left), usage);
        Ok(Join {
            table: table.clone(),
            key: sql::unqualified(key)?,
            table_key: sql::unqualified(table_key)?,
            keeps_unmatched: join.join_type == JoinType::Left,
        })
    }
}
