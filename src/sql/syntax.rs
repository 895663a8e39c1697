//! Parsing SQL, and what is settled on its syntax before it is planned.

use std::ops::ControlFlow;

use anyhow::{Result, anyhow, bail, ensure};
use datafusion::sql::sqlparser::ast::{
    CastKind, DataType, DuplicateTreatment, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident,
    ObjectName, Query, SelectItem, SetExpr, Spanned, Statement, TableFactor, TimezoneInfo, Value, Visit, VisitMut,
    Visitor, VisitorMut,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Span, Token, Tokenizer};

use crate::time::{self, TimeParser, Zone};

pub const MAX_SQL_BYTES: usize = 1 << 20;
/// A chain of operators nests without brackets, so the parser's own depth limit misses it.
const MAX_OPERATORS: usize = 1000;
const CHAINING_KEYWORDS: [Keyword; 20] = {
    use Keyword::*;
    [
        AND, OR, XOR, IS, IN, LIKE, ILIKE, RLIKE, REGEXP, SIMILAR, BETWEEN, AT, COLLATE, DIV, NOTNULL, OPERATOR, UNION,
        INTERSECT, EXCEPT, JOIN,
    ]
};

pub fn parser(sql: &str) -> Result<Parser<'static>, ParserError> {
    let refuse = |what: String| Err(ParserError::ParserError(what));
    if sql.len() > MAX_SQL_BYTES {
        return refuse(format!("the SQL has {} bytes, and at most {MAX_SQL_BYTES} are allowed", sql.len()));
    }
    let tokens = Tokenizer::new(&GenericDialect, sql.trim_start_matches('\u{feff}')).tokenize_with_location()?;
    let is_operator = |token: &Token| match token {
        Token::Word(word) => word.quote_style.is_none() && CHAINING_KEYWORDS.contains(&word.keyword),
        Token::Whitespace(_) | Token::Comma | Token::Period | Token::LParen | Token::RParen => false,
        other => !matches!(other, Token::Number(..) | Token::SingleQuotedString(_)),
    };
    for statement in tokens.split(|token| token.token == Token::SemiColon) {
        if statement.iter().filter(|token| is_operator(&token.token)).count() > MAX_OPERATORS {
            return refuse(format!("a statement may have at most {MAX_OPERATORS} operators; use IN for long lists"));
        }
    }
    Ok(Parser::new(&GenericDialect).with_tokens_with_locations(tokens))
}

/// Parses one `SELECT`. Nothing else gets further, so no statement can write or reach a file.
pub fn parse_query(sql: &str) -> Result<Query> {
    let statements = parser(sql).and_then(|mut parser| parser.parse_statements());
    let mut statements =
        statements.map_err(|error| anyhow!("{}", error.to_string().replace("sql parser error: ", "")))?;
    ensure!(statements.len() == 1, "give one SELECT at a time, not {}", statements.len());
    match statements.remove(0) {
        Statement::Query(query) => Ok(*query),
        _ => bail!("only SELECT can be asked; summaries are defined in the pipeline file"),
    }
}

/// An unquoted name is the same in any letter case.
pub fn name(identifier: &Ident) -> String {
    if identifier.quote_style.is_some() { identifier.value.clone() } else { identifier.value.to_ascii_lowercase() }
}

fn last_name(path: &ObjectName) -> String {
    path.0.last().and_then(|part| part.as_ident()).map(name).unwrap_or_default()
}

fn function_name(function: &Function) -> String {
    last_name(&function.name)
}

/// Every walk goes through these two, because each further kind of visitor is compiled for all of SQL.
struct Reader<'a>(&'a mut dyn FnMut(Node));
struct Rewriter(Result<(), String>);

enum Node<'a> {
    Table(&'a ObjectName),
    Function(&'a Function),
}

impl Visitor for Reader<'_> {
    type Break = ();

    fn pre_visit_relation(&mut self, table: &ObjectName) -> ControlFlow<()> {
        (self.0)(Node::Table(table));
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        if let Expr::Function(function) = expr {
            (self.0)(Node::Function(function));
        }
        ControlFlow::Continue(())
    }
}

pub fn table_names(query: &Query) -> Vec<String> {
    let mut names = Vec::new();
    let _ = Visit::visit(
        query,
        &mut Reader(&mut |node| {
            if let Node::Table(table) = node {
                names.push(last_name(table));
            }
        }),
    );
    names
}

pub struct Call {
    pub name: String,
    pub is_distinct: bool,
    pub span: Span,
}

pub fn calls(within: &impl Visit) -> Vec<Call> {
    let mut calls = Vec::new();
    let _ = within.visit(&mut Reader(&mut |node| {
        let Node::Function(function) = node else { return };
        let is_distinct = matches!(&function.args, FunctionArguments::List(list) if list.duplicate_treatment == Some(DuplicateTreatment::Distinct));
        calls.push(Call { name: function_name(function), is_distinct, span: function.name.span() });
    }));
    calls
}

/// For each column of the answer, its expression as written, if it has no name of its own.
pub fn written_names(query: &Query) -> Vec<Option<String>> {
    let mut body = &*query.body;
    while let SetExpr::SetOperation { left, .. } = body {
        body = left;
    }
    let SetExpr::Select(select) = body else { return Vec::new() };
    let written = |item: &SelectItem| match item {
        SelectItem::UnnamedExpr(Expr::Identifier(_)) | SelectItem::ExprWithAlias { .. } => Some(None),
        SelectItem::UnnamedExpr(Expr::CompoundIdentifier(path)) => Some(path.last().map(name)),
        SelectItem::UnnamedExpr(expr) => Some(Some(expr.to_string())),
        _ => None,
    };
    select.projection.iter().map_while(written).collect()
}

pub fn cast(expr: Expr, data_type: DataType) -> Expr {
    Expr::Cast { kind: CastKind::Cast, expr: Box::new(expr), data_type, array: false, format: None }
}

pub(super) fn desugar(query: &mut Query) -> Result<(), String> {
    let mut rewriter = Rewriter(Ok(()));
    let _ = VisitMut::visit(query, &mut rewriter);
    rewriter.0
}

impl VisitorMut for Rewriter {
    type Break = ();

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<()> {
        // The planner would pass over these in silence.
        if let TableFactor::Table { sample: Some(_), .. }
        | TableFactor::Table { version: Some(_), .. }
        | TableFactor::Derived { sample: Some(_), .. } = table
        {
            self.0 = Err("TABLESAMPLE and versions of a table are not supported".to_owned());
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        match expr {
            Expr::AtTimeZone { timestamp, time_zone } => {
                if let Some(instant) = local_literal_in_zone(timestamp, time_zone) {
                    **timestamp = cast(
                        Expr::value(Value::SingleQuotedString(instant)),
                        DataType::Timestamp(None, TimezoneInfo::Tz),
                    );
                }
            }
            Expr::Function(function) if ["lower_bound", "upper_bound"].contains(&function_name(function).as_str()) => {
                match bound_call(function) {
                    Some(call) => *function = call,
                    None => self.0 = Err(bound_usage(function)),
                }
            }
            // Other numbers are planned as decimals, so that they are exact.
            Expr::Value(value) => {
                if let Value::Number(number, _) = &value.value
                    && number.contains(['e', 'E'])
                {
                    *expr = cast(Expr::value(Value::SingleQuotedString(number.clone())), DataType::DoublePrecision);
                }
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

/// The instant that `TIMESTAMP '…' AT TIME ZONE '…'` names. Left alone, the literal would be in the source's zone.
fn local_literal_in_zone(timestamp: &Expr, zone: &Expr) -> Option<String> {
    fn text(expr: &Expr) -> Option<&str> {
        let value = match expr {
            Expr::Value(value) => value,
            Expr::TypedString(typed) if matches!(typed.data_type, DataType::Timestamp(_, TimezoneInfo::None)) => {
                &typed.value
            }
            Expr::Nested(expr) | Expr::Cast { expr, data_type: DataType::Timestamp(_, TimezoneInfo::None), .. } => {
                return text(expr);
            }
            _ => return None,
        };
        if let Value::SingleQuotedString(text) = &value.value { Some(text) } else { None }
    }
    let (local, zone) = (text(timestamp)?, text(zone)?);
    let instant = match zone.parse() {
        Ok(zone) => TimeParser::standard(zone).parse(local.as_bytes()),
        Err(_) => TimeParser::standard(Zone::UTC).parse(format!("{local}{zone}").as_bytes()),
    };
    Some(time::display(instant?, Zone::UTC))
}

/// Turns `lower_bound(approx_x(a), c)` into the aggregate `lower_bound of approx_x(a, c)`.
fn bound_call(bound: &Function) -> Option<Function> {
    let FunctionArguments::List(arguments) = &bound.args else { return None };
    let (FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Function(inner))), confidence) =
        arguments.args.split_first()?
    else {
        return None;
    };
    let mut call = inner.clone();
    let name = super::aggregate::bound_name(&function_name(bound), &function_name(inner))?;
    call.name = ObjectName::from(vec![Ident::with_span(inner.name.0.first()?.as_ident()?.span, name)]);
    let FunctionArguments::List(inner_arguments) = &mut call.args else { return None };
    inner_arguments.args.extend_from_slice(confidence);
    (bound.filter.is_none() && bound.over.is_none()).then_some(call)
}

fn bound_usage(bound: &Function) -> String {
    let name = function_name(bound);
    format!(
        "{name} wraps a call of approx_distinct or approx_quantile, as in {name}(approx_distinct(x), 0.99); approx_top_k lists its own bounds"
    )
}
