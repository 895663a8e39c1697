//! A stream's columns, and the source that they are to what follows.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::logical_expr::{Expr, LogicalPlan, Projection};
use datafusion::sql::sqlparser::ast::{Query, SelectItem};

use super::{Operation, Stream};
use crate::format::{JsonDecoder, Spelling};
use crate::pipeline::{Metadata, Source, options};
use crate::sql;
use crate::time::Zone;

#[derive(Debug)]
pub struct Output {
    pub names: Vec<String>,
    kinds: Vec<DataType>,
    /// The columns of its records' keys.
    pub key: Vec<usize>,
}

pub(super) fn has_wildcard(query: &Query) -> bool {
    let is_wildcard = |item: &SelectItem| matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..));
    query.body.as_select().is_some_and(|select| select.projection.iter().any(is_wildcard))
}

fn is_metadata(name: &str) -> bool {
    Metadata::ALL.iter().any(|metadata| metadata.name() == name)
}

/// `*` stands for the declared columns.
pub(super) fn without_metadata(plan: LogicalPlan) -> Result<LogicalPlan> {
    let LogicalPlan::Projection(Projection { mut expr, input, .. }) = plan else { return Ok(plan) };
    expr.retain(|expr| !matches!(expr, Expr::Column(column) if is_metadata(&column.name)));
    Ok(LogicalPlan::Projection(Projection::try_new(expr, input)?))
}

impl Output {
    pub(super) fn of(plan: &LogicalPlan, written_names: Vec<Option<String>>) -> Result<Output> {
        let (fields, mut written, mut names) = (plan.schema().fields(), written_names.into_iter(), Vec::new());
        for field in fields {
            let name = written.next().flatten().unwrap_or_else(|| field.name().clone());
            ensure!(!names.contains(&name), "two columns are named {name}; give one another name with AS");
            names.push(name);
        }
        Ok(Output { names, kinds: fields.iter().map(|field| field.data_type().clone()).collect(), key: Vec::new() })
    }

    pub(super) fn key_columns(&self, list: &str) -> Result<Vec<usize>> {
        list.split(',').map(|name| options::column(name, self.names.iter())).collect()
    }
}

impl Stream {
    pub(in crate::pipeline) fn as_source(&self) -> Result<Source> {
        let (Stream { name, output, source, .. }, zone) = (self, self.source.spelling.zone);
        let own_time = source.schema.index_of(&source.event_time)?;
        let is_time = |column: &usize| match self.operation {
            Operation::Pattern(..) => matches!(output.kinds[*column], DataType::Timestamp(..)),
            _ => self.rows.input_of(*column) == Some(own_time),
        };
        ensure!(
            !matches!(self.operation, Operation::Window(..)),
            "{name} revises its rows, so nothing can be built on it; build on {} instead",
            source.name
        );
        let time = (0..output.names.len()).filter(|column| !is_metadata(&output.names[*column])).find(is_time);
        let time = time.with_context(|| {
            format!(
                "{name} is read by others, so it must pass on an event time: select {} AS ts, or under any name but an added column's",
                source.event_time
            )
        })?;
        let columns = output.names.iter().zip(&output.kinds).filter(|(name, _)| !is_metadata(name));
        let fields = columns.map(|(name, kind)| field(name, kind, zone)).collect();
        let spelling = Spelling { zone, ..Spelling::default() };
        Ok(Source {
            is_stream: true,
            ..Source::new(name.clone(), self.topic.clone(), spelling, output.names[time].clone(), fields)
        })
    }
}

/// A source's field that reads what a column of this type writes.
fn field(name: &str, kind: &DataType, zone: Zone) -> FieldRef {
    let kind = match kind {
        DataType::Boolean | DataType::Int32 | DataType::Decimal128(..) => kind.clone(),
        DataType::Timestamp(..) => sql::timestamp_type(zone),
        DataType::List(item) => DataType::new_list(field("", item.data_type(), zone).data_type().clone(), true),
        DataType::Struct(parts) => {
            DataType::Struct(parts.iter().map(|part| field(part.name(), part.data_type(), zone)).collect())
        }
        _ if kind.is_integer() => DataType::Int64,
        _ if kind.is_numeric() => DataType::Float64,
        _ => DataType::Utf8,
    };
    Arc::new(Field::new(name, kind, true).with_metadata(HashMap::from([(JsonDecoder::QUOTED.into(), String::new())])))
}
