//! What is wrong with a pipeline file, and where.

use std::fmt;

use datafusion::error::DataFusionError;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::Span;

use crate::sql;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    pub line: u64,
    pub column: u64,
    pub message: String,
}

impl Problem {
    pub(super) fn at(span: Span, message: impl Into<String>) -> Problem {
        Problem { line: span.start.line.max(1), column: span.start.column.max(1), message: message.into() }
    }

    pub(super) fn at_start(message: &str) -> Problem {
        Problem::at(Span::empty(), message)
    }

    /// The parser puts the place in its message, when it knows one.
    pub(super) fn of_syntax(error: &ParserError, otherwise: Span) -> Problem {
        let text = error.to_string().replace("sql parser error: ", "");
        let placed = || {
            let (message, place) = text.rsplit_once(" at Line: ")?;
            let (line, column) = place.split_once(", Column: ")?;
            Some(Problem { line: line.parse().ok()?, column: column.parse().ok()?, message: message.to_owned() })
        };
        placed().unwrap_or_else(|| Problem::at(otherwise, &text))
    }

    pub(super) fn of_planning(error: &DataFusionError, otherwise: Span) -> impl Iterator<Item = Problem> {
        error.iter().map(move |error| {
            let problem = Problem::at(otherwise, sql::message(error));
            match error.diagnostic().and_then(|diagnostic| diagnostic.span) {
                Some(span) => Problem { line: span.start.line, column: span.start.column, ..problem },
                None => problem,
            }
        })
    }
}

/// Every problem of a file, in the order of their places.
#[derive(Debug)]
pub struct Problems(pub Vec<Problem>);

impl Problems {
    pub(super) fn new(mut problems: Vec<Problem>) -> Problems {
        problems.sort();
        problems.dedup();
        Problems(problems)
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let lines: Vec<_> = self
            .0
            .iter()
            .map(|problem| format!("line {}, column {}: {}", problem.line, problem.column, problem.message))
            .collect();
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Problems {}
