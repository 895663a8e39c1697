//! Whether an expression of the event time is constant within a bucket.
//!
//! An expression gets *witnesses*: expressions that only rise or only fall with time, and that it is
//! a function of. If each witness is the same at a bucket's first and last instant, it is the same in
//! between, and so is the expression. Buckets are thus matched by their boundaries, whatever the
//! units are called and whatever the time zone does.

use std::ops::Range;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::functions::datetime::date_trunc;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, lit};

use crate::sql::as_operator;
use crate::time::Micros;

/// If one of them is `time` itself, no bucket will do.
pub fn witnesses(expr: &Expr, time: &Expr) -> Vec<Expr> {
    let mut found = Vec::new();
    let _ = expr.apply(|expr| {
        let direct = if is_monotone(expr, time) {
            Some(vec![expr.clone()])
        } else {
            of_equality(expr, time).or_else(|| of_calendar(expr, time))
        };
        let next = if direct.is_some() { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue };
        found.extend(direct.into_iter().flatten());
        Ok(next)
    });
    found
}

fn is_constant(expr: &Expr) -> bool {
    !expr.any_column_refs()
}

fn is_monotone(expr: &Expr, time: &Expr) -> bool {
    if let Some(BinaryExpr { left, op, right }) = as_operator(expr) {
        use Operator::*;
        // Adding months folds the ends of long months onto each other, out of order.
        let shifts_evenly = |constant: &Expr| match constant.as_literal() {
            Some(ScalarValue::IntervalMonthDayNano(interval)) => interval.is_some_and(|interval| interval.months == 0),
            other => other.is_some_and(|value| !matches!(value, ScalarValue::IntervalYearMonth(_))),
        };
        return matches!(op, Plus | Minus | Multiply | Divide | Lt | LtEq | Gt | GtEq)
            && ((shifts_evenly(&right) && is_monotone(&left, time))
                || (op != Divide && shifts_evenly(&left) && is_monotone(&right, time)));
    }
    match expr {
        Expr::Cast(cast) => {
            let keeps_order = |kind: &DataType| {
                kind.is_numeric() || matches!(kind, DataType::Timestamp(..) | DataType::Date32 | DataType::Date64)
            };
            keeps_order(cast.field.data_type()) && is_monotone(&cast.expr, time)
        }
        Expr::ScalarFunction(call) => {
            let varying = match call.name() {
                "date_trunc" | "date_bin" | "time_bucket" => 1,
                "date_part" if text(&call.args[0]).as_deref() == Some("epoch") => 1,
                "floor" | "ceil" | "round" | "trunc" | "to_unixtime" | "from_unixtime" | "to_date" => 0,
                name if name.starts_with("to_timestamp") => 0,
                _ => return false,
            };
            call.args
                .iter()
                .enumerate()
                .all(|(at, argument)| if at == varying { is_monotone(argument, time) } else { is_constant(argument) })
        }
        _ => expr == time,
    }
}

/// `x = a` is a function of `x >= a` and `x > a`.
fn of_equality(expr: &Expr, time: &Expr) -> Option<Vec<Expr>> {
    let (subject, values) = match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq | Operator::NotEq, right }) => {
            if is_constant(left) {
                (right, std::slice::from_ref(&**left))
            } else {
                (left, std::slice::from_ref(&**right))
            }
        }
        Expr::InList(list) => (&list.expr, &list.list[..]),
        Expr::IsNull(subject) | Expr::IsNotNull(subject) if **subject == *time => return Some(Vec::new()),
        _ => return None,
    };
    let around =
        |value: &Expr| [subject.as_ref().clone().gt_eq(value.clone()), subject.as_ref().clone().gt(value.clone())];
    (is_monotone(subject, time) && values.iter().all(is_constant)).then(|| values.iter().flat_map(around).collect())
}

/// The hour of the day, say, is a function of the hour that the time lies in.
fn of_calendar(expr: &Expr, time: &Expr) -> Option<Vec<Expr>> {
    let Expr::ScalarFunction(call) = expr else { return None };
    let (subject, unit) = match (call.name(), &call.args[..]) {
        ("date_part", [part, subject]) => (subject, unit_of_part(&text(part)?)?),
        ("to_char", [subject, format]) => (subject, unit_of_format(format.as_literal()?.try_as_str()??)?),
        _ => return None,
    };
    let is_a_time = |expr: &Expr| match expr {
        Expr::Cast(cast) => matches!(cast.field.data_type(), DataType::Timestamp(..)),
        Expr::BinaryExpr(shift) => {
            *shift.left == *time && matches!(shift.right.as_literal(), Some(ScalarValue::IntervalMonthDayNano(_)))
        }
        other => other == time,
    };
    (is_a_time(subject) && is_monotone(subject, time))
        .then(|| vec![date_trunc().call(vec![lit(unit), subject.clone()])])
}

fn text(expr: &Expr) -> Option<String> {
    Some(expr.as_literal()?.try_as_str()??.trim_matches(['\'', '"']).to_lowercase())
}

fn unit_of_part(part: &str) -> Option<&'static str> {
    match part.strip_suffix('s').unwrap_or(part) {
        "dow" | "isodow" | "doy" => Some("day"),
        "isoyear" => Some("week"),
        part => ["year", "quarter", "month", "week", "day", "hour", "minute", "second"]
            .into_iter()
            .find(|unit| *unit == part),
    }
}

fn unit_of_format(format: &str) -> Option<&'static str> {
    const UNITS: [(&str, &str); 6] = [
        ("second", "STXcrs"),
        ("minute", "MR"),
        ("hour", "HkIlpP"),
        ("day", "deaAwujDFxvUWVGg"),
        ("month", "mbBhq"),
        ("year", "YCy"),
    ];
    let specifiers = format.split('%').skip(1).map(|rest| rest.trim_start_matches(['-', '_', '0']).chars().next());
    let units = specifiers.map(|specifier| {
        UNITS.iter().position(|(_, letters)| specifier.is_some_and(|letter| letters.contains(letter)))
    });
    Some(UNITS[units.min()??].0)
}

/// The times that conditions comparing `time` itself with a literal leave.
pub fn range<'a>(conditions: impl IntoIterator<Item = &'a Expr>, time: &Expr) -> Range<Micros> {
    let mut range = Micros::MIN..Micros::MAX;
    for condition in conditions {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { continue };
        let (op, bound) =
            if **left == *time { (Some(*op), right) } else { (op.swap().filter(|_| **right == *time), left) };
        let Some(&ScalarValue::TimestampMicrosecond(Some(bound), _)) = bound.as_literal() else { continue };
        let allowed = match op {
            Some(Operator::GtEq) => bound..Micros::MAX,
            Some(Operator::Gt) => bound.saturating_add(1)..Micros::MAX,
            Some(Operator::Lt) => Micros::MIN..bound,
            Some(Operator::LtEq) => Micros::MIN..bound.saturating_add(1),
            Some(Operator::Eq) => bound..bound.saturating_add(1),
            _ => continue,
        };
        range = crate::time::overlap(&range, &allowed);
    }
    range
}
