//! The tables that a query can name, and what it would give, without running it.

use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::TableReference;
use datafusion::sql::sqlparser::ast::Query;

use super::{PLAN_COLUMN, column_names, draw, explain, program, system, views};
use crate::pipeline::{Pipeline, Summary};
use crate::sql::{self, Allowance, Planner, SourceTable, syntax};
use crate::time::Zone;

pub struct Table {
    pub name: TableReference,
    /// `source`, `summary`, `sample` or `system`.
    pub kind: &'static str,
    pub schema: SchemaRef,
}

fn listing_schema(sample: &Summary) -> Result<SchemaRef> {
    let schema = draw::schema(sample);
    Ok(Arc::new(schema.project(&Vec::from_iter(0..schema.fields().len() - 1))?))
}

/// One that knows the pipeline's sources and samples, in the zone of the first that `query` names. The views in
/// `query` are written out.
pub(super) fn planner_for(query: &mut Query, pipeline: &Pipeline, allowance: Arc<Allowance>) -> Result<Planner> {
    views::expand(query, pipeline)?;
    let source = |name: &String| pipeline.source(name).or_else(|| Some(&pipeline.summary(name)?.source));
    let zone = syntax::table_names(query).iter().find_map(source).map_or(Zone::UTC, |source| source.spelling.zone);
    let mut planner = Planner::new(zone, allowance)?;
    pipeline.sources.iter().for_each(|source| source.add_to(&mut planner));
    for sample in pipeline.summaries.iter().filter(|summary| summary.sampler().is_some()) {
        let table = SourceTable {
            name: sample.name.clone(),
            schema: listing_schema(sample)?,
            event_time: sample.source.event_time.clone(),
        };
        planner.add_table(TableReference::bare(sample.name.as_str()), Arc::new(table));
    }
    planner.other_tables =
        pipeline.summaries.iter().filter(|own| own.query.is_some()).map(|view| view.name.clone()).collect();
    Ok(planner)
}

pub fn tables(pipeline: &Pipeline) -> Result<Vec<Table>> {
    let table = |name: &str, kind, schema| Table { name: TableReference::bare(name), kind, schema };
    let mut tables: Vec<_> =
        pipeline.sources.iter().map(|own| table(&own.name, "source", own.schema.clone())).collect();
    for summary in &pipeline.summaries {
        tables.push(match summary.sampler() {
            Some(_) => table(&summary.name, "sample", listing_schema(summary)?),
            None => {
                table(&summary.name, "summary", answer_schema(&views::select_of(summary, None)?.to_string(), pipeline)?)
            }
        });
    }
    tables.extend(system::empty_tables()?.map(|(name, rows)| Table { name, kind: "system", schema: rows.schema() }));
    Ok(tables)
}

fn prepare(query: &mut Query, pipeline: &Pipeline) -> Result<Planner> {
    let mut planner = planner_for(query, pipeline, Allowance::unlimited())?;
    system::add_tables(&mut planner, &[], None).map(|()| planner)
}

pub fn answer_schema(sql: &str, pipeline: &Pipeline) -> Result<SchemaRef> {
    let (mut query, is_explained) = syntax::parse_question(sql)?;
    if is_explained {
        return Ok(Arc::new(Schema::new(vec![Field::new(PLAN_COLUMN, DataType::Utf8, true)])));
    }
    let names = syntax::written_names(&query);
    let plan = prepare(&mut query, pipeline)?.analyse(query).map_err(explain)?;
    let fields = plan.schema().fields();
    Ok(program::schema(
        column_names(fields, names).into_iter().zip(fields.iter().map(|field| field.data_type().clone())),
    ))
}

pub fn parameter_types(sql: &str, count: usize, pipeline: &Pipeline) -> Result<Vec<Option<DataType>>> {
    let (mut query, _) = syntax::parse_question(sql)?;
    prepare(&mut query, pipeline)?.translate(query).and_then(|plan| sql::parameter_types(&plan, count)).map_err(explain)
}
