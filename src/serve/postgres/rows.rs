//! Answers in Postgres's types. What has no plain counterpart, such as a struct, goes as JSON.

use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow_pg::datatypes::{encode_recordbatch, field_into_pg_type, into_pg_type};
use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use pgwire::api::Type;
use pgwire::api::portal::Format;
use pgwire::api::results::{FieldFormat, FieldInfo, QueryResponse, Response};

use crate::format::output;

pub fn type_of(kind: &DataType) -> Option<Type> {
    match kind {
        DataType::List(item) if !item.data_type().is_nested() => into_pg_type(kind).ok(),
        DataType::Null => None,
        _ => into_pg_type(kind).ok().filter(|_| !kind.is_nested()),
    }
}

pub fn fields(schema: &Schema, format: &Format) -> Result<Vec<FieldInfo>> {
    ensure!(
        !matches!(format, Format::Individual(formats) if formats.len() != schema.fields().len()),
        "each column needs one format"
    );
    let describe = |(number, field): (usize, &FieldRef)| {
        let kind = match type_of(field.data_type()) {
            Some(_) => field_into_pg_type(field)?,
            None if field.data_type().is_nested() => Type::JSON,
            None => Type::TEXT,
        };
        Ok(FieldInfo::new(field.name().replace('\0', ""), None, None, kind, format.format_for(number)))
    };
    schema.fields().iter().enumerate().map(describe).collect()
}

/// In the types that were `promised`, if any were.
pub fn response(rows: RecordBatch, format: &Format, promised: Option<SchemaRef>) -> Result<Response> {
    let schema = promised.unwrap_or_else(|| rows.schema());
    ensure!(schema.fields().len() == rows.num_columns(), "the query's columns have changed; prepare it again");
    let (described, mut fields_sent, mut columns) = (Arc::new(fields(&schema, format)?), Vec::new(), Vec::new());
    for ((field, column), described) in schema.fields().iter().zip(rows.columns()).zip(described.iter()) {
        let mut column = column.clone();
        if type_of(column.data_type()) != type_of(field.data_type()) {
            let converted = cast(&column, field.data_type())?;
            ensure!(
                *cast(&converted, column.data_type())? == *column,
                "with these parameters {} has another type than it was prepared with; give it a CAST",
                field.name()
            );
            column = converted;
        }
        // The library's decimals have only 28 digits.
        let is_long = matches!(column.data_type(), DataType::Decimal128(..)) && described.format() == FieldFormat::Text;
        if is_long || type_of(column.data_type()).is_none() {
            column = Arc::new(output::column_texts(&column)?) as ArrayRef;
        }
        fields_sent.push(Field::new("", column.data_type().clone(), true).with_metadata(field.metadata().clone()));
        columns.push(column);
    }
    let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
    let rows = RecordBatch::try_new_with_options(Arc::new(Schema::new(fields_sent)), columns, &options)?;
    let encoded = encode_recordbatch(described.clone(), rows).collect::<Result<Vec<_>, _>>()?;
    Ok(Response::Query(QueryResponse::new(described, futures::stream::iter(encoded.into_iter().map(Ok)))))
}
