//! Calls of the summaries' functions, brought into the form that is planned: with each argument in its place, and
//! NULL for those that were left out.

use anyhow::{Context, Result, bail, ensure};
use datafusion::sql::sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause, FunctionArguments, Ident, ObjectName,
    Spanned, Value,
};

use super::syntax::{last_name, name};
use super::wrapper::Wrapper;
use crate::summary;

const TIME_PARAMETER: &str = "time";

fn unnamed(expr: Expr) -> FunctionArg {
    FunctionArg::Unnamed(FunctionArgExpr::Expr(expr))
}

/// The calls within its arguments have been arranged already. `event_time` is that of the query's sources, if they agree.
pub(super) fn arrange(call: &mut Function, event_time: Option<&str>) -> Result<()> {
    let called = last_name(&call.name);
    if let Some(wrapper) = Wrapper::ALL.into_iter().find(|wrapper| wrapper.name() == called) {
        *call = unwrapped(call, wrapper).with_context(|| usage(wrapper))?;
        return Ok(());
    }
    let (Some(function), FunctionArguments::List(list)) = (summary::function(&called), &mut call.args) else {
        return Ok(());
    };
    let (parameters, mut places) = (function.parameters, Vec::new());
    let usage = || format!("it is {called}({})", parameters.join(", "));
    for (at, argument) in std::mem::take(&mut list.args).into_iter().enumerate() {
        let (at, argument) = match argument {
            FunctionArg::Unnamed(FunctionArgExpr::Wildcard) if called == "approx_count" => {
                (at, FunctionArgExpr::Expr(Expr::value(Value::Number("1".to_owned(), false))))
            }
            FunctionArg::Unnamed(argument) => (at, argument),
            FunctionArg::Named { name: given, arg, .. }
            | FunctionArg::ExprNamed { name: Expr::Identifier(given), arg, .. } => {
                let at = parameters.iter().position(|known| *known == name(&given));
                (at.with_context(|| format!("{called} has no parameter {given}; {}", usage()))?, arg)
            }
            FunctionArg::ExprNamed { name, .. } => bail!("{called} has no parameter {name}; {}", usage()),
        };
        ensure!(at < parameters.len(), "{called} has too many arguments; {}", usage());
        places.resize(places.len().max(at + 1), None);
        ensure!(
            places[at].replace(FunctionArg::Unnamed(argument)).is_none(),
            "{called} is given its {} twice",
            parameters[at]
        );
    }
    if let Some(at) = parameters.iter().position(|known| *known == TIME_PARAMETER) {
        let is_ordered = list.clauses.iter().any(|clause| matches!(clause, FunctionArgumentClause::OrderBy(_)));
        ensure!(!is_ordered, "{called} takes no ORDER BY; give the time as an argument: {}", usage());
        places.resize(places.len().max(at + 1), None);
        if places[at].is_none() {
            let time = event_time.with_context(|| format!("{called} needs its time here; {}", usage()))?;
            places[at] = Some(unnamed(Expr::Identifier(Ident::with_quote('"', time))));
        }
    }
    list.args = places.into_iter().map(|place| place.unwrap_or(unnamed(Expr::value(Value::Null)))).collect();
    Ok(())
}

fn unwrapped(call: &Function, wrapper: Wrapper) -> Option<Function> {
    let FunctionArguments::List(arguments) = &call.args else { return None };
    let (FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Function(inner))), confidence) =
        arguments.args.split_first()?
    else {
        return None;
    };
    let (called, is_bound) = (last_name(&inner.name), wrapper != Wrapper::Size);
    let of_sketches =
        summary::sketch_functions().find(|own| own.names.contains(&called.as_str()) && own.has_bounds && is_bound);
    let (names, count) = match summary::function(&called).filter(|function| wrapper.can_wrap(function)) {
        Some(function) => (function.names, function.parameters.len()),
        None => of_sketches.map(|function| (function.names, *function.sketches.end()))?,
    };
    let name = Ident::with_span(inner.name.span(), Wrapper::names(Some(wrapper), names).0);
    let mut wrapped = Function { name: ObjectName::from(vec![name]), ..inner.clone() };
    let FunctionArguments::List(own) = &mut wrapped.args else { return None };
    let is_plain = call.filter.is_none() && call.over.is_none() && own.args.len() <= count;
    if let [confidence] = confidence {
        own.args.resize(count, unnamed(Expr::value(Value::Null)));
        own.args.push(confidence.clone());
    }
    (is_plain && confidence.len() <= usize::from(is_bound)).then_some(wrapped)
}

fn usage(wrapper: Wrapper) -> String {
    let name = wrapper.name();
    match wrapper {
        Wrapper::Size => format!("{name} wraps a call of a summary's function, as in {name}(approx_distinct(x))"),
        _ => format!(
            "{name} wraps a call of an approx_ function, as in {name}(approx_distinct(x), 0.99); those that give a list, such as approx_top_k, have their bounds in it"
        ),
    }
}
