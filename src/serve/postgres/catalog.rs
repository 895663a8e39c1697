//! Enough of Postgres's catalog for clients to list tables and columns. Its queries get a session of their own,
//! which has the tables' shapes and none of their rows, since they are rewritten too freely to be trusted with data.

use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::{MemorySchemaProvider, Session, TableProvider};
use datafusion::common::plan_err;
use datafusion::execution::{SessionState, SessionStateBuilder, SessionStateDefaults};
use datafusion::logical_expr::{ColumnarValue, Expr, LogicalPlan, TableType, Volatility, create_udf};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::tokenizer::Token;
use datafusion_pg_catalog::pg_catalog::context::EmptyContextProvider;
use datafusion_pg_catalog::setup_pg_catalog;
use datafusion_pg_catalog::sql::PostgresCompatibilityParser;
use futures::executor::block_on;
use quick_cache::sync::Cache;

use crate::pipeline::Pipeline;
use crate::query;
use crate::sql::{self, Allowance, explain, syntax};

const DATABASE: &str = "rekap";
const VERSION: &str = concat!("PostgreSQL 16.6 (Rekap ", env!("CARGO_PKG_VERSION"), ")");
const SCHEMAS: [&str; 2] = ["pg_catalog", "information_schema"];
const FUNCTIONS: [&str; 9] = [
    "current_catalog",
    "current_database",
    "current_schema",
    "current_schemas",
    "current_setting",
    "current_user",
    "quote_ident",
    "session_user",
    "version",
];

/// By pipeline. A session numbers the tables as it meets them, and clients carry those numbers from query to query.
static SESSIONS: LazyLock<Cache<String, SessionContext>> = LazyLock::new(|| Cache::new(32));

pub fn setting(name: &str) -> Option<&'static str> {
    Some(match name.to_lowercase().as_str() {
        "server_version" => "16.6",
        "server_version_num" => "160006",
        "server_encoding" | "client_encoding" => "UTF8",
        "search_path" => "public",
        "timezone" => "UTC",
        "datestyle" => "ISO, YMD",
        "transaction_isolation" | "default_transaction_isolation" => "read committed",
        "standard_conforming_strings" | "integer_datetimes" | "transaction_read_only" => "on",
        "max_identifier_length" => "63",
        "max_index_keys" => "32",
        _ => return None,
    })
}

/// Whether `sql` asks about the server, and not about the pipeline's data.
pub fn is_asked(sql: &str, pipeline: &Pipeline) -> Result<bool> {
    let word = |(token, _)| if let Token::Word(word) = token { Some(word.value.to_lowercase()) } else { None };
    let words: Vec<_> = syntax::tokens(sql)?.into_iter().filter_map(word).collect();
    let is_ours =
        |word: &String| word == "system" || pipeline.source(word).is_some() || pipeline.summary(word).is_some();
    let is_theirs = |word: &String| word.starts_with("pg_") || FUNCTIONS.contains(&word.as_str());
    Ok(words.iter().any(|word| SCHEMAS.contains(&word.as_str()))
        || (words.iter().any(is_theirs) && !words.iter().any(is_ours)))
}

pub struct Query {
    state: SessionState,
    plan: LogicalPlan,
    allowance: Arc<Allowance>,
}

/// Drivers write `OPERATOR(pg_catalog.=)` for `=`.
fn with_plain_operators(sql: &str) -> String {
    let mut parts = sql.split("OPERATOR(pg_catalog.");
    parts.next().map(str::to_owned).into_iter().chain(parts.map(|part| part.replacen(')', " ", 1))).collect()
}

impl Query {
    pub fn plan(sql: &str, pipeline: &Pipeline, allowance: Arc<Allowance>) -> Result<Query> {
        syntax::parser(sql)?;
        let statement = PostgresCompatibilityParser::new().parse(&with_plain_operators(sql))?.pop();
        let statement = statement
            .filter(|statement| matches!(statement, ast::Statement::Query(_)))
            .context("only SELECT can be asked")?;
        let shared = SESSIONS.get_or_insert_with(&pipeline.sql, || session(pipeline))?.state();
        let state =
            SessionStateBuilder::new_from_existing(shared).with_runtime_env(sql::runtime(allowance.clone())?).build();
        let plan = block_on(state.statement_to_plan(Statement::Statement(Box::new(statement)))).map_err(explain)?;
        sql::check_read_only(&plan).map_err(explain)?;
        Ok(Query { plan: state.optimize(&plan).unwrap_or(plan), state, allowance })
    }

    pub fn schema(&self) -> SchemaRef {
        self.plan.schema().inner().clone()
    }

    pub fn parameter_types(&self, count: usize) -> Result<Vec<Option<DataType>>> {
        sql::parameter_types(&self.plan, count).map_err(explain)
    }

    pub fn run(&self) -> Result<RecordBatch> {
        let rows = sql::collect(self.state.create_physical_plan(&self.plan), self.state.task_ctx(), &self.allowance)
            .map_err(explain)?;
        Ok(RecordBatch::try_new(self.schema(), rows.columns().to_vec()).unwrap_or(rows))
    }
}

fn session(pipeline: &Pipeline) -> Result<SessionContext> {
    let config = SessionConfig::new().with_target_partitions(1).with_information_schema(true);
    let config = config
        .with_default_catalog_and_schema(DATABASE, "public")
        .set_bool("datafusion.sql_parser.map_string_types_to_utf8view", false);
    let session = SessionContext::new_with_config(config);
    session
        .catalog(DATABASE)
        .context("it has a catalog")?
        .register_schema("system", Arc::new(MemorySchemaProvider::new()))?;
    for table in query::tables(pipeline)? {
        session.register_table(table.name, Arc::new(Shape(table.schema)))?;
    }
    for function in SessionStateDefaults::default_scalar_functions() {
        session.register_udf(sql::limited(function).as_ref().clone());
    }
    setup_pg_catalog(&session, DATABASE, EmptyContextProvider)?;
    let current_setting = |arguments: &[ColumnarValue]| {
        let names = arguments[0].to_array(1)?;
        let values: StringArray = names.as_string::<i32>().iter().map(|name| setting(name?)).collect();
        Ok(ColumnarValue::Array(Arc::new(values) as ArrayRef))
    };
    session.register_udf(create_udf(
        "current_setting",
        vec![DataType::Utf8],
        DataType::Utf8,
        Volatility::Stable,
        Arc::new(current_setting),
    ));
    let version = |_: &[ColumnarValue]| Ok(ColumnarValue::Scalar(VERSION.into()));
    session.register_udf(create_udf("version", Vec::new(), DataType::Utf8, Volatility::Stable, Arc::new(version)));
    Ok(session)
}

#[derive(Debug)]
struct Shape(SchemaRef);

#[async_trait]
impl TableProvider for Shape {
    fn schema(&self) -> SchemaRef {
        self.0.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        plan_err!("a query can read the catalog or the pipeline's tables, but not both")
    }
}
