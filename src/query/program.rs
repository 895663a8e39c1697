//! A match, compiled, and the cells that it is to read.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use serde::{Deserialize, Serialize};

use super::matching::{Match, cell_column, dimension_column, key_column};
use super::time_rules::{TIME_COLUMN, TimeRules, is_on_time_alone};
use crate::pipeline::Summary;
use crate::sql::{self, RowExpr};
use crate::store::BuildId;
use crate::time::Micros;

/// What is done with each cell.
pub struct Program {
    pub time: TimeRules,
    /// Of partial results.
    pub schema: SchemaRef,
    /// A cell's dimensions, its time, and its place in the chunk.
    pub cell_schema: SchemaRef,
    /// Those that are not on time alone.
    pub filters: Vec<RowExpr>,
    pub keys: Vec<RowExpr>,
    /// Programs with one outline make the same of the same buckets.
    pub outline: String,
}

impl Program {
    pub fn new(matched: &Match) -> Result<Program> {
        let (zone, dimensions) = (matched.summary.source.spelling.zone, matched.summary.dimensions.iter());
        let dimensions = dimensions.enumerate().map(|(number, (_, kind))| (dimension_column(number), kind.clone()));
        let others = [(TIME_COLUMN.to_owned(), sql::timestamp_type(zone)), ("place".to_owned(), DataType::UInt32)];
        let cell_schema = schema(dimensions.chain(others));
        let filters: Vec<_> = matched.filters.iter().filter(|filter| !is_on_time_alone(filter)).collect();
        let keys = matched.keys.iter().map(|key| RowExpr::new(key, &cell_schema)).collect::<Result<Vec<_>>>()?;
        let key_fields = keys.iter().enumerate().map(|(number, key)| (key_column(number), key.kind().clone()));
        let cell_fields = (0..matched.measures.len()).map(|number| (cell_column(number), DataType::LargeBinary));
        Ok(Program {
            time: TimeRules::new(&matched.filters, &matched.keys, &cell_schema)?,
            schema: schema(key_fields.chain(cell_fields)),
            outline: format!("{filters:?} {:?}", matched.keys),
            filters: filters.iter().map(|filter| RowExpr::new(filter, &cell_schema)).collect::<Result<_>>()?,
            cell_schema,
            keys,
        })
    }
}

pub fn schema(fields: impl Iterator<Item = (String, DataType)>) -> SchemaRef {
    Arc::new(Schema::new(fields.map(|(name, kind)| Field::new(name, kind, true)).collect::<Vec<_>>()))
}

/// What a partition does about the times that no bucket fits.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    /// It merges nothing if there are any.
    Exact,
    /// It says where the log has them.
    WithEdges,
    /// It merges the buckets that they lie in, each apart.
    Rough,
    /// It only says about how many cells it would read.
    Count,
}

#[derive(Clone)]
pub struct Reading<'a> {
    pub program: &'a Program,
    pub purpose: Purpose,
    pub build: BuildId,
    pub summary: Arc<Summary>,
    /// The index whose ledger speaks for the source.
    pub index: BuildId,
    /// The times that this build answers for.
    pub window: Range<Micros>,
    /// Where the build has the program's dimensions (if it has them), and its measures.
    pub dimensions: Vec<Option<usize>>,
    pub measures: Vec<usize>,
}
