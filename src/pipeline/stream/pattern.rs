//! `MATCH_RECOGNIZE`. Its conditions become expressions on a row and those before it, and its measures an
//! aggregate over a match's rows.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::Column;
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast::{
    self, AfterMatchSkip, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, RowsPerMatch, TableFactor,
};
use datafusion::sql::sqlparser::tokenizer::Span;

use super::{Program, window};
use crate::pipeline::{Source, options};
use crate::sql::{self, Aggregation, syntax};
use crate::time::Micros;

const MAX_DEPTH: usize = 10;
const UNSUPPORTED: [&str; 5] = ["next", "classifier", "match_number", "running", "final"];

#[derive(Debug)]
pub struct Pattern {
    pub program: Program,
    pub within: Micros,
    /// Whether the next match may begin inside the last.
    pub overlaps: bool,
    /// How far `PREV` reaches.
    pub depth: usize,
    /// The source's columns, and then those of each earlier row, the nearest first.
    pub context: Arc<Source>,
    /// One for each variable.
    pub conditions: Vec<Expr>,
    pub(super) used: Vec<Expr>,
}

fn quoted(name: &str) -> Ident {
    Ident::with_quote('"', name)
}

fn earlier(name: &str, back: usize) -> String {
    if back == 0 { name.to_owned() } else { format!("PREV({name}, {back})") }
}

impl Pattern {
    /// The columns that a match's rows have besides the source's: their variable's number, and whether they are
    /// the first or last of that variable, or of the match.
    const MARKS: [&str; 5] =
        ["match variable", "first of variable", "last of variable", "first of match", "last of match"];

    pub(super) fn matched_source(source: &Source) -> Source {
        let kind = |at| if at == 0 { DataType::Int64 } else { DataType::Boolean };
        source.with_columns(Pattern::MARKS.iter().enumerate().map(|(at, name)| Field::new(*name, kind(at), true)))
    }

    /// `table` becomes the aggregate that gives a match's measures.
    pub(super) fn lift(table: &mut TableFactor, source: &Source) -> Result<Pattern> {
        let TableFactor::MatchRecognize {
            table: input,
            partition_by,
            order_by,
            measures,
            rows_per_match,
            after_match_skip,
            pattern,
            symbols,
            alias,
        } = table.clone()
        else {
            bail!("this is a bug: there is no pattern")
        };
        let is_plain = matches!(*input, TableFactor::Table { args: None, .. });
        ensure!(is_plain, "MATCH_RECOGNIZE reads a source or a stream by its name; filter in a stream before it");
        ensure!(!matches!(rows_per_match, Some(RowsPerMatch::AllRows(_))), "ALL ROWS PER MATCH is not supported");
        let overlaps = match after_match_skip {
            None | Some(AfterMatchSkip::PastLastRow) => false,
            Some(AfterMatchSkip::ToNextRow) => true,
            Some(_) => bail!("AFTER MATCH SKIP TO FIRST and TO LAST are not supported"),
        };
        let [order] = &order_by[..] else { bail!("MATCH_RECOGNIZE needs ORDER BY {}, alone", source.event_time) };
        window::check_event_time(&order.expr, source)?;
        ensure!(order.options.asc != Some(false), "ORDER BY … DESC is not supported");
        ensure!(!measures.is_empty(), "MATCH_RECOGNIZE needs MEASURES");
        let defined =
            |name: &str| symbols.iter().find(|own| syntax::name(&own.symbol) == name).map(|own| &own.definition);
        let within =
            defined(syntax::WITHIN).context("a PATTERN needs WITHIN INTERVAL '…' after it, to bound its state")?;
        let program = Program::of(&pattern)?;
        for (at, name) in symbols.iter().map(|own| syntax::name(&own.symbol)).enumerate() {
            ensure!(name == syntax::WITHIN || program.variables.contains(&name), "{name} is not in the PATTERN");
            ensure!(symbols[..at].iter().all(|own| syntax::name(&own.symbol) != name), "{name} is defined twice");
        }

        let mut words = Words { variables: &program.variables, depth: 0, columns: Vec::new() };
        let mut selected: Vec<_> = partition_by.iter().map(ToString::to_string).collect();
        let groups = if selected.is_empty() { String::new() } else { format!("GROUP BY {}", selected.join(", ")) };
        for measure in &measures {
            selected.push(format!("{} AS {}", words.measure(&measure.expr)?, measure.alias));
        }
        let select = format!("SELECT {} FROM {input} {groups}", selected.join(", "));
        let subquery = Box::new(syntax::parse_query(&select)?);
        *table = TableFactor::Derived { lateral: false, subquery, alias, sample: None };

        let mut conditions = Vec::new();
        for (number, variable) in program.variables.iter().enumerate() {
            let condition = defined(variable).map_or(Ok("true".to_owned()), |own| words.condition(own, number, 0))?;
            conditions.push(format!("({condition}) IS TRUE AS c{number}"));
        }
        let (depth, used) =
            (words.depth, words.columns.iter().map(|name| Expr::Column(Column::new_unqualified(name))).collect());
        let before = |back| {
            source
                .schema
                .fields()
                .iter()
                .map(move |own| Field::new(earlier(own.name(), back), own.data_type().clone(), true))
        };
        let context = Arc::new(source.with_columns((1..=depth).flat_map(before)));
        let query = syntax::parse_query(&format!("SELECT {} FROM {}", conditions.join(", "), quoted(&source.name)))?;
        let mut problems = Vec::new();
        let plan = context.plan_query(query, Span::empty(), &mut problems).filter(|_| problems.is_empty());
        let plan = plan.ok_or_else(|| anyhow!("in DEFINE: {}", problems.first().map_or("", |own| &own.message)))?;
        let conditions = Aggregation::selected(&plan).context("DEFINE may use only its own row, and PREV")?;
        Ok(Pattern {
            within: options::duration(&window::interval(within)?)?,
            program,
            overlaps,
            depth,
            context,
            conditions,
            used,
        })
    }

    pub(super) fn meaning(&self) -> String {
        let Pattern { program, within, overlaps, conditions, .. } = self;
        format!("{program:?} {within} {overlaps} {conditions:?} {}", self.context.describe(&self.used))
    }
}

/// Puts a pattern's expressions into plain SQL.
struct Words<'a> {
    variables: &'a [String],
    depth: usize,
    /// Those that the conditions read.
    columns: Vec<String>,
}

fn call(expr: &ast::Expr) -> Option<(String, &[FunctionArg])> {
    let ast::Expr::Function(function) = expr else { return None };
    let arguments = if let FunctionArguments::List(list) = &function.args { &list.args[..] } else { &[] };
    Some((syntax::last_name(&function.name), arguments))
}

fn plain(argument: &FunctionArg) -> Option<&ast::Expr> {
    if let FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) = argument { Some(expr) } else { None }
}

impl Words<'_> {
    fn variable(&self, name: &str) -> Option<usize> {
        self.variables.iter().position(|known| known == name)
    }

    /// If `expr` is a column: its variable if it names one, its name, and the path into it.
    fn column(&self, expr: &ast::Expr) -> Option<(Option<usize>, String, String)> {
        let path = match expr {
            ast::Expr::Identifier(name) => std::slice::from_ref(name),
            ast::Expr::CompoundIdentifier(path) => path,
            _ => return None,
        };
        let variable = self.variable(&syntax::name(&path[0])).filter(|_| path.len() > 1);
        let (name, within) = path[usize::from(variable.is_some())..].split_first()?;
        Some((variable, syntax::name(name), within.iter().map(|part| format!(".{part}")).collect()))
    }

    fn condition(&mut self, expr: &ast::Expr, own: usize, back: usize) -> Result<String> {
        syntax::reword(expr, &mut |expr| {
            if let Some((variable, name, path)) = self.column(expr) {
                ensure!(
                    variable.is_none_or(|variable| variable == own),
                    "in DEFINE, another variable's row is not supported, as in {expr}; use PREV"
                );
                self.columns.push(name.clone());
                return Ok(Some(format!("{}{path}", quoted(&earlier(&name, back)))));
            }
            let Some((name, arguments)) = call(expr) else { return Ok(None) };
            let is_refused =
                UNSUPPORTED.contains(&&*name) || ["first", "last"].contains(&&*name) || sql::is_aggregate(&name);
            ensure!(!is_refused, "{}() is not supported in DEFINE", name.to_uppercase());
            if name != "prev" {
                return Ok(None);
            }
            let usage =
                || format!("write PREV(expression) or PREV(expression, n), reaching back at most {MAX_DEPTH} rows");
            let further = arguments.get(1).map_or(Some(1), |count| count.to_string().parse::<u8>().ok());
            let back = further
                .map(|further| back + usize::from(further))
                .filter(|back| *back <= MAX_DEPTH && arguments.len() <= 2);
            let (value, back) = arguments.first().and_then(plain).zip(back).with_context(usage)?;
            self.depth = self.depth.max(back);
            Ok(Some(format!("({})", self.condition(value, own, back)?)))
        })
    }

    /// `expr` without variables, and the one that it named.
    fn of_one_variable(&self, expr: &ast::Expr) -> Result<(String, Option<usize>)> {
        let mut named = None;
        let text = syntax::reword(expr, &mut |part| {
            let Some((variable, name, path)) = self.column(part) else { return Ok(None) };
            ensure!(named.replace(variable).is_none_or(|before| before == variable), "{expr} mixes variables");
            Ok(Some(format!("{}{path}", quoted(&name))))
        })?;
        Ok((text, named.flatten()))
    }

    fn measure(&self, expr: &ast::Expr) -> Result<String> {
        let [of_variable, marks @ ..] = Pattern::MARKS.map(quoted);
        // Only one row passes the filter, so `min` gives its value, NULL included.
        let pick = |value: &ast::Expr, is_last: bool| {
            let (text, variable) = self.of_one_variable(value)?;
            let row = match variable {
                Some(number) => format!("{of_variable} = {number} AND {}", marks[usize::from(is_last)]),
                None => marks[2 + usize::from(is_last)].to_string(),
            };
            Ok(Some(format!("min({text}) FILTER (WHERE {row})")))
        };
        syntax::reword(expr, &mut |expr| {
            let Some((name, arguments)) = call(expr) else {
                return if self.column(expr).is_some() { pick(expr, true) } else { Ok(None) };
            };
            ensure!(
                !UNSUPPORTED.contains(&&*name) && name != "prev",
                "{}() is not supported in MEASURES",
                name.to_uppercase()
            );
            let (text, variable) = match (name.as_str(), arguments) {
                ("first" | "last", [value]) => {
                    return pick(plain(value).context("give FIRST and LAST a value")?, name == "last");
                }
                ("first" | "last", _) => bail!("FIRST and LAST with an offset are not supported"),
                ("count", [FunctionArg::Unnamed(FunctionArgExpr::QualifiedWildcard(variable))]) => {
                    let number = self.variable(&syntax::last_name(variable));
                    ("count(*)".to_owned(), Some(number.with_context(|| format!("{variable} is not in the PATTERN"))?))
                }
                _ if matches!(expr, ast::Expr::Function(own) if own.filter.is_some()) => {
                    bail!("FILTER is not supported in MEASURES")
                }
                _ if sql::is_aggregate(&name) => self.of_one_variable(expr)?,
                _ => return Ok(None),
            };
            Ok(Some(variable.map_or(text.clone(), |number| format!("{text} FILTER (WHERE {of_variable} = {number})"))))
        })
    }
}
