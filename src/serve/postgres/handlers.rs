//! The protocol's simple and extended queries, in a session's terms.

use std::fmt::Debug;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use futures::{Sink, SinkExt};
use pgwire::api::portal::{Format, Portal};
use pgwire::api::query::{ExtendedQueryHandler, SimpleQueryHandler};
use pgwire::api::results::{DescribePortalResponse, DescribeStatementResponse, FieldInfo, Response};
use pgwire::api::stmt::{QueryParser, StoredStatement};
use pgwire::api::{ClientInfo, Type};
use pgwire::error::{ErrorInfo, PgWireError, PgWireResult};
use pgwire::messages::PgWireBackendMessage;

use super::session::Session;
use super::{failure, parameters, rows};
use crate::serve::desk::Full;
use crate::sql::syntax;

const MAX_STATEMENTS: usize = 16;

#[derive(Clone)]
pub struct Prepared {
    sql: String,
    /// Once a client has been told the types of its parameters and columns, they hold for every execution.
    promised: OnceLock<(Vec<Type>, Option<SchemaRef>)>,
}

fn refusal(error: anyhow::Error) -> PgWireError {
    failure("ERROR", if error.is::<Full>() { "53000" } else { "42000" }, format!("{error:#}"))
}

impl Session {
    async fn respond<C>(
        &self,
        client: &mut C,
        sql: String,
        format: &Format,
        promised: Option<SchemaRef>,
    ) -> PgWireResult<Response>
    where
        C: Sink<PgWireBackendMessage> + Unpin,
        PgWireError: From<C::Error>,
    {
        let (response, notices) = self.execute(sql, format.clone(), promised).await.map_err(refusal)?;
        for notice in notices {
            let notice = ErrorInfo::from(failure("NOTICE", "00000", notice));
            client.feed(PgWireBackendMessage::NoticeResponse(notice.into())).await?;
        }
        Ok(response)
    }
}

#[async_trait]
impl SimpleQueryHandler for Session {
    async fn do_query<C>(&self, client: &mut C, script: &str) -> PgWireResult<Vec<Response>>
    where
        C: Sink<PgWireBackendMessage> + Unpin + Send,
        PgWireError: From<C::Error>,
    {
        let statements = syntax::split(script).map_err(refusal)?;
        // Their answers are all held until the last is there.
        if statements.len() > MAX_STATEMENTS {
            return Err(failure("ERROR", "54000", format!("a message may have at most {MAX_STATEMENTS} statements")));
        }
        let mut responses = Vec::new();
        for (_, sql) in statements {
            match self.respond(client, sql.to_owned(), &Format::UnifiedText, None).await {
                Ok(response) => responses.push(response),
                Err(error) => {
                    responses.push(Response::Error(Box::new(error.into())));
                    break;
                }
            }
        }
        Ok(if responses.is_empty() { vec![Response::EmptyQuery] } else { responses })
    }
}

pub struct Splitter;

#[async_trait]
impl QueryParser for Splitter {
    type Statement = Prepared;

    async fn parse_sql<C: Sync>(&self, _: &C, script: &str, _: &[Option<Type>]) -> PgWireResult<Option<Prepared>> {
        match syntax::split(script).map_err(refusal)?[..] {
            [] => Ok(None),
            [(_, sql)] => Ok(Some(Prepared { sql: sql.to_owned(), promised: OnceLock::new() })),
            _ => Err(failure("ERROR", "42601", "a prepared statement is one statement".to_owned())),
        }
    }

    // A session describes its statements itself, since that takes the pipeline and a turn.
    fn get_parameter_types(&self, _: &Prepared) -> PgWireResult<Vec<Type>> {
        Ok(Vec::new())
    }

    fn get_result_schema(&self, _: &Prepared, _: Option<&Format>) -> PgWireResult<Vec<FieldInfo>> {
        Ok(Vec::new())
    }
}

/// Its SQL with the parameters written in, and the columns that were promised.
fn bound(portal: &Portal<Prepared>) -> PgWireResult<(String, Option<SchemaRef>)> {
    let Prepared { sql, promised } = &portal.statement.statement;
    let (types, schema) = promised.get().cloned().unwrap_or_default();
    Ok((parameters::bind(sql, portal, &types).map_err(refusal)?, schema))
}

#[async_trait]
impl ExtendedQueryHandler for Session {
    type Statement = Prepared;
    type QueryParser = Splitter;

    fn query_parser(&self) -> Arc<Splitter> {
        Arc::new(Splitter)
    }

    async fn do_describe_statement<C: Send>(
        &self,
        _: &mut C,
        target: &StoredStatement<Prepared>,
    ) -> PgWireResult<DescribeStatementResponse> {
        let Prepared { sql, promised } = &target.statement;
        let types = self.parameter_types(sql.clone(), target.parameter_types.clone()).await.map_err(refusal)?;
        let schema = self.describe(parameters::bind_examples(sql, &types).map_err(refusal)?).await.map_err(refusal)?;
        let (types, schema) = promised.get_or_init(|| (types, schema));
        let fields = schema.as_ref().map_or(Ok(Vec::new()), |schema| rows::fields(schema, &Format::UnifiedText));
        Ok(DescribeStatementResponse::new(types.clone(), fields.map_err(refusal)?))
    }

    async fn do_describe_portal<C: Send>(
        &self,
        _: &mut C,
        portal: &Portal<Prepared>,
    ) -> PgWireResult<DescribePortalResponse> {
        let schema = match bound(portal)? {
            (_, Some(promised)) => Some(promised),
            (sql, None) => self.describe(sql).await.map_err(refusal)?,
        };
        let fields = schema.map_or(Ok(Vec::new()), |schema| rows::fields(&schema, &portal.result_column_format));
        Ok(DescribePortalResponse::new(fields.map_err(refusal)?))
    }

    async fn do_query<C>(&self, client: &mut C, portal: &Portal<Prepared>, _: usize) -> PgWireResult<Response>
    where
        C: ClientInfo + Sink<PgWireBackendMessage> + Unpin + Send,
        C::Error: Debug,
        PgWireError: From<C::Error>,
    {
        let (sql, promised) = bound(portal)?;
        self.respond(client, sql, &portal.result_column_format, promised).await
    }
}
