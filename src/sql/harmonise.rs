//! Settles the types of operands where DataFusion's own coercion would change the answer.
//!
//! - Beside a float, a decimal becomes a float, and not the other way round.
//! - Dividing decimals gives a float, rather than cutting digits off.
//! - Beside a time, a text, a date or a time without a zone is read in that time's zone.
//! - A text that is compared with a decimal keeps its own places.
//! - Seconds since 1970 name the same instant in every zone.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator, cast, lit};
use datafusion::optimizer::AnalyzerRule;

use crate::time::{SECOND, TimeParser};

#[derive(Debug)]
pub struct Harmonise;

impl AnalyzerRule for Harmonise {
    fn name(&self) -> &str {
        "harmonise"
    }

    fn analyze(&self, plan: LogicalPlan, options: &ConfigOptions) -> Result<LogicalPlan> {
        let zone = options.execution.time_zone.as_deref().unwrap_or("UTC");
        rewrite_expressions(plan, &|expr, schema| harmonise(expr, schema, zone))
    }
}

/// Applies `rewrite` to every expression from the leaves up, keeping the names of columns.
pub(super) fn rewrite_expressions(plan: LogicalPlan, rewrite: &dyn Fn(Expr, &DFSchema) -> Expr) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|plan| {
        let (schema, names) = (merge_schema(&plan.inputs()), NamePreserver::new(&plan));
        let rewrite_one = |expr: Expr| {
            let name = names.save(&expr);
            Ok(expr
                .transform_up(|expr| Ok(Transformed::yes(rewrite(expr, &schema))))?
                .update_data(|expr| name.restore(expr)))
        };
        // Each member of a grouping set is a column.
        let plan = plan.map_expressions(|expr| match expr {
            Expr::GroupingSet(_) => expr.map_children(rewrite_one),
            _ => rewrite_one(expr),
        })?;
        Ok(Transformed::yes(plan.data.recompute_schema()?))
    });
    Ok(rewritten?.data)
}

fn harmonise(mut expr: Expr, schema: &DFSchema, zone: &str) -> Expr {
    match &mut expr {
        Expr::BinaryExpr(binary) if binary.op.swap().is_some() => {
            keep_places(vec![&mut binary.left, &mut binary.right], schema)
        }
        Expr::Between(between) => keep_places(vec![&mut between.expr, &mut between.low, &mut between.high], schema),
        Expr::InList(list) => keep_places(list.list.iter_mut().chain([&mut *list.expr]).collect(), schema),
        _ => {}
    }
    match &mut expr {
        Expr::Cast(cast) if is_zoned(cast.field.data_type()) => {
            return to_time(std::mem::take(&mut cast.expr), cast.field.data_type(), schema);
        }
        Expr::BinaryExpr(binary) if binary.op != Operator::StringConcat => {
            let (is_division, texts_are_times) = (binary.op == Operator::Divide, binary.op != Operator::Plus);
            unify(vec![&mut binary.left, &mut binary.right], is_division, texts_are_times, schema);
        }
        Expr::Between(between) => {
            unify(vec![&mut between.expr, &mut between.low, &mut between.high], false, true, schema)
        }
        Expr::InList(list) => unify(list.list.iter_mut().chain([&mut *list.expr]).collect(), false, true, schema),
        Expr::Case(case) => {
            let (whens, thens): (Vec<_>, Vec<_>) =
                case.when_then_expr.iter_mut().map(|(when, then)| (&mut **when, &mut **then)).unzip();
            unify(whens.into_iter().chain(case.expr.as_deref_mut()).collect(), false, true, schema);
            unify(thens.into_iter().chain(case.else_expr.as_deref_mut()).collect(), false, true, schema);
        }
        Expr::ScalarFunction(call) if ["coalesce", "greatest", "least", "nullif", "nvl"].contains(&call.name()) => {
            unify(call.args.iter_mut().collect(), false, true, schema);
        }
        Expr::ScalarFunction(call) if call.name() == "from_unixtime" && call.args.len() == 1 => {
            call.args.push(lit(zone))
        }
        Expr::ScalarFunction(call) if call.name().starts_with("to_timestamp") && !call.args.is_empty() => {
            // Given an integer, it would take that for a local time.
            if call.name() == "to_timestamp" && call.args[0].get_type(schema).is_ok_and(|kind| kind.is_integer()) {
                call.args[0] = cast(std::mem::take(&mut call.args[0]), DataType::Decimal128(20, 0));
            }
            // Given a column of texts, it leaves the zone off its result, and a later cast would shift that.
            if let Ok(declared) = expr.get_type(schema) {
                return cast(cast(expr, DataType::Int64), declared);
            }
        }
        _ => {}
    }
    expr
}

fn keep_places(operands: Vec<&mut Expr>, schema: &DFSchema) {
    let is = |operand: &Expr, test: fn(&DataType) -> bool| operand.get_type(schema).is_ok_and(|kind| test(&kind));
    if !operands.iter().any(|operand| is(operand, DataType::is_decimal)) {
        return;
    }
    for operand in operands.into_iter().filter(|operand| is(operand, DataType::is_string)) {
        let text = operand.as_literal().and_then(|value| value.try_as_str()?);
        let places = text.map_or(18, |text| text.trim().split_once('.').map_or(0, |(_, places)| places.len().min(36)));
        let digits = text.map_or(38, |text| text.len().clamp(1, 38));
        *operand = cast(std::mem::take(operand), DataType::Decimal128(digits as u8, places as i8));
    }
}

fn is_zoned(kind: &DataType) -> bool {
    matches!(kind, DataType::Timestamp(_, Some(_)))
}

fn unify(operands: Vec<&mut Expr>, is_division: bool, texts_are_times: bool, schema: &DFSchema) {
    // An operand that has no type is left for type coercion to explain.
    let kinds: Vec<_> = operands.iter().map(|operand| operand.get_type(schema).unwrap_or(DataType::Null)).collect();
    let wants_floats =
        kinds.iter().any(DataType::is_floating) || (is_division && kinds.iter().all(DataType::is_numeric));
    let zoned = operands.iter().zip(&kinds).filter(|(_, kind)| is_zoned(kind));
    let time_type = zoned.min_by_key(|(operand, _)| !operand.any_column_refs()).map(|(_, kind)| kind.clone());
    for (operand, kind) in operands.into_iter().zip(&kinds) {
        let is_time = matches!(kind, DataType::Timestamp(..) | DataType::Date32 | DataType::Date64)
            || (texts_are_times && kind.is_string());
        match &time_type {
            Some(time_type) if is_time => *operand = to_time(std::mem::take(operand), time_type, schema),
            _ if wants_floats && kind.is_decimal() => *operand = cast(std::mem::take(operand), DataType::Float64),
            _ => {}
        }
    }
}

fn to_time(expr: Expr, time_type: &DataType, schema: &DFSchema) -> Expr {
    if let (Expr::Literal(value, _), DataType::Timestamp(TimeUnit::Microsecond, Some(zone))) = (&expr, time_type)
        && let (Some(Some(text)), Ok(parsed_zone)) = (value.try_as_str(), zone.parse())
        && let Some(time) = TimeParser::standard(parsed_zone).parse(text.trim().as_bytes())
    {
        return lit(ScalarValue::TimestampMicrosecond(Some(time), Some(zone.clone())));
    }
    match expr.get_type(schema) {
        Ok(kind) if kind == *time_type => expr,
        Ok(kind) if kind.is_numeric() => cast(cast(expr * lit(SECOND), DataType::Int64), time_type.clone()),
        // Cast directly, a date would be midnight in UTC.
        Ok(DataType::Date32 | DataType::Date64) => {
            cast(cast(expr, DataType::Timestamp(TimeUnit::Microsecond, None)), time_type.clone())
        }
        _ => cast(expr, time_type.clone()),
    }
}
