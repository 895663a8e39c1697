//! `tumble`, `hop` and `session` in a stream's `FROM`.

use anyhow::{Context, Result, bail, ensure};
use datafusion::arrow::datatypes::Field;
use datafusion::sql::sqlparser::ast::{Expr, FunctionArg, FunctionArgExpr, Ident, ObjectName, TableFactor};

use crate::pipeline::{Source, options};
use crate::sql::{self, syntax};
use crate::time::{DAY, Micros, SECOND, Width};

/// Of a window's size over its slide.
const MAX_PANES: i64 = 10_000;
const USAGE: &str = "write tumble(source, time, size), hop(source, time, slide, size) or session(source, time, gap)";

/// A tumbling window is one pane.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Window {
    Timed { pane: Width, panes: u32 },
    Counted { pane: u32, panes: u32 },
    Session { gap: Micros },
}

/// A window function's name and arguments.
fn call(table: &TableFactor) -> Option<(String, Vec<&Expr>)> {
    let TableFactor::Table { name, args: Some(given), .. } = table else { return None };
    let plain = given.args.iter().map_while(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    });
    Some((syntax::last_name(name), plain.collect())).filter(|(name, _)| ["tumble", "hop", "session"].contains(&&**name))
}

impl Window {
    pub(super) const EDGES: [&str; 2] = ["window_start", "window_end"];

    pub(super) fn source_name(table: &TableFactor) -> Option<String> {
        if let Expr::Identifier(name) = call(table)?.1.first()? { Some(syntax::name(name)) } else { None }
    }

    /// If `table` is a window, it becomes the window's source.
    pub(super) fn lift(table: &mut TableFactor, source: &Source) -> Result<Option<Window>> {
        let Some((function, arguments)) = call(table) else { return Ok(None) };
        let [_, time, lengths @ ..] = &arguments[..] else { bail!(USAGE) };
        check_event_time(time, source)?;
        let window = match (function.as_str(), lengths) {
            ("tumble", [size]) => Window::sliding(size, size)?,
            ("hop", [slide, size]) => Window::sliding(slide, size)?,
            ("session", [gap]) => Window::Session { gap: options::duration(&interval(gap)?)? },
            _ => bail!(USAGE),
        };
        let is_free = |edge: &&str| source.schema.index_of(edge).is_err();
        ensure!(
            Window::EDGES.iter().all(is_free),
            "{} has a column window_start or window_end of its own",
            source.name
        );
        if let TableFactor::Table { name, args, .. } = table {
            (*name, *args) = (ObjectName::from(vec![Ident::with_quote('"', &source.name)]), None);
        }
        Ok(Some(window))
    }

    fn sliding(slide: &Expr, size: &Expr) -> Result<Window> {
        let panes = |slide: i64, size: i64| {
            ensure!(slide > 0 && size >= slide && size % slide == 0, "a window's size must be a multiple of its slide");
            ensure!(size / slide <= MAX_PANES, "a window's size can be at most {MAX_PANES} times its slide");
            Ok((size / slide) as u32)
        };
        if let (Ok(pane), Ok(size)) = (slide.to_string().parse::<u32>(), size.to_string().parse::<u32>()) {
            return Ok(Window::Counted { pane, panes: panes(pane.into(), size.into())? });
        }
        let (pane, size) = (width(slide)?, width(size)?);
        match (pane, size) {
            (Width::Fixed(slide), Width::Fixed(size)) | (Width::Months(slide), Width::Months(size)) => {
                Ok(Window::Timed { pane, panes: panes(slide, size)? })
            }
            _ => bail!("a window of months slides by months"),
        }
    }

    /// `source`, with the columns that a window adds.
    pub(super) fn source(source: &Source) -> Source {
        source.with_columns(Window::EDGES.map(|edge| Field::new(edge, sql::timestamp_type(source.spelling.zone), true)))
    }
}

pub(super) fn check_event_time(time: &Expr, source: &Source) -> Result<()> {
    let is_it = matches!(time, Expr::Identifier(name) if syntax::name(name) == source.event_time);
    ensure!(is_it, "a stream goes by the event time of {}, which is {}, not {time}", source.name, source.event_time);
    Ok(())
}

/// The text of `INTERVAL '10 minutes'` or `INTERVAL '10' MINUTE`.
pub(super) fn interval(expr: &Expr) -> Result<String> {
    let Expr::Interval(interval) = expr else { bail!("{expr} is not like INTERVAL '10 minutes'") };
    let unit = interval.leading_field.as_ref().map_or(String::new(), |unit| format!(" {unit}"));
    Ok(format!("{}{unit}", interval.value.to_string().trim_matches('\'')).to_lowercase())
}

fn width(expr: &Expr) -> Result<Width> {
    let text = interval(expr)?;
    let named = text.split_once(' ').context("no unit").and_then(|(count, unit)| Width::of(count, unit));
    let width = named.or_else(|_| options::duration(&text).map(Width::Fixed))?;
    ensure!((SECOND / 1000..=3660 * DAY).contains(&width.longest()), "a window lasts from a millisecond to ten years");
    Ok(width)
}
