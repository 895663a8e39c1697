//! One connection's settings, and what each of its statements means.

use std::sync::Arc;

use anyhow::{Context, Result};
use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::arrow::datatypes::SchemaRef;
use parking_lot::Mutex;
use pgwire::api::Type;
use pgwire::api::portal::Format;
use pgwire::api::results::{Response, Tag};

use super::{catalog, parameters, rows};
use crate::pipeline::Pipeline;
use crate::query::{self, Options};
use crate::serve::desk::Desk;
use crate::sql::syntax;
use crate::worker::{Engine, Question};

/// Clients set these unasked, and none of them could change an answer.
const HARMLESS_SETTINGS: [&str; 8] = [
    "application_name",
    "bytea_output",
    "client_encoding",
    "client_min_messages",
    "datestyle",
    "extra_float_digits",
    "intervalstyle",
    "search_path",
];

pub struct Session {
    desk: Arc<Desk>,
    pub options: Mutex<Options>,
}

enum Verb {
    Begin,
    End(&'static str),
    /// There is nothing for it to do.
    Idle(&'static str),
    Forget(&'static str),
    Set(String, Option<String>),
    Show(String),
    Ask,
}

fn verb(sql: &str) -> Result<Verb> {
    let words: Vec<_> =
        syntax::tokens(sql)?.into_iter().take(6).map(|(token, _)| token.to_string().to_lowercase()).collect();
    Ok(match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["begin", ..] | ["start", "transaction", ..] => Verb::Begin,
        ["rollback", "to", ..] => Verb::Begin,
        ["commit" | "end", ..] => Verb::End("COMMIT"),
        ["rollback" | "abort", ..] => Verb::End("ROLLBACK"),
        ["savepoint", ..] => Verb::Idle("SAVEPOINT"),
        ["release", ..] => Verb::Idle("RELEASE"),
        ["deallocate", ..] => Verb::Idle("DEALLOCATE"),
        ["set", "transaction", ..] | ["set", "session", "characteristics", ..] => Verb::Idle("SET"),
        ["discard", "all"] => Verb::Forget("DISCARD ALL"),
        ["reset", "all"] => Verb::Forget("RESET"),
        ["show", "transaction", "isolation", "level"] => Verb::Show("transaction_isolation".to_owned()),
        ["show", ref name @ ..] => Verb::Show(name.concat()),
        _ => query::setting(sql).map_or(Verb::Ask, |(name, value)| Verb::Set(name, value)),
    })
}

fn with_pipeline<T>(engine: &Engine, options: &Options, work: impl FnOnce(&Pipeline) -> Result<T>) -> Result<T> {
    work(engine.tasks().builds.view(options.branch.as_deref())?.pipeline)
}

impl Session {
    pub fn new(desk: Arc<Desk>) -> Session {
        Session { desk, options: Mutex::default() }
    }

    /// With its notices.
    pub async fn execute(
        &self,
        sql: String,
        format: Format,
        promised: Option<SchemaRef>,
    ) -> Result<(Response, Vec<String>)> {
        let (mut notices, done) = (Vec::new(), |tag| Response::Execution(Tag::new(tag)));
        let response = match verb(&sql)? {
            Verb::Begin => Response::TransactionStart(Tag::new("BEGIN")),
            Verb::End(tag) => Response::TransactionEnd(Tag::new(tag)),
            Verb::Idle(tag) => done(tag),
            Verb::Forget(tag) => {
                *self.options.lock() = Options::default();
                done(tag)
            }
            Verb::Set(name, value) if name.starts_with("rekap.") => {
                self.options.lock().set(&name, value.as_deref()).map(|()| done("SET"))?
            }
            Verb::Set(name, _) => {
                let advice =
                    "only settings that begin with rekap. have an effect here; times are in their source's zone";
                notices.extend((!HARMLESS_SETTINGS.contains(&name.as_str())).then(|| advice.to_owned()));
                done("SET")
            }
            Verb::Show(name) => rows::response(self.show(&name)?, &format, None)?,
            Verb::Ask => {
                let options = self.options.lock().clone();
                let ask = move |engine: &Engine, is_cancelled: &_| {
                    let (rows, notices) =
                        if with_pipeline(engine, &options, |pipeline| catalog::is_asked(&sql, pipeline))? {
                            let ask = |pipeline: &Pipeline| {
                                catalog::Query::plan(&sql, pipeline, engine.allowance(is_cancelled))?.run()
                            };
                            (with_pipeline(engine, &options, ask)?, Vec::new())
                        } else {
                            engine
                                .answer(&Question::Query { sql, options }, is_cancelled)
                                .map(|answer| (answer.rows, answer.notices))?
                        };
                    Ok((rows::response(rows, &format, promised)?, notices))
                };
                return self.desk.run(ask).await;
            }
        };
        Ok((response, notices))
    }

    fn show(&self, name: &str) -> Result<RecordBatch> {
        let value = match catalog::setting(name) {
            Some(value) => value.to_owned(),
            None => self.options.lock().get(name)?,
        };
        Ok(RecordBatch::try_from_iter([(name, Arc::new(StringArray::from(vec![value])) as ArrayRef)])?)
    }

    /// The columns of its answer, if it has any.
    pub async fn describe(&self, sql: String) -> Result<Option<SchemaRef>> {
        let options = self.options.lock().clone();
        match verb(&sql)? {
            Verb::Show(name) => return Ok(Some(self.show(&name)?.schema())),
            Verb::Ask => {}
            _ => return Ok(None),
        }
        let describe = move |engine: &Engine, is_cancelled: &_| {
            with_pipeline(engine, &options, |pipeline| match catalog::is_asked(&sql, pipeline)? {
                true => Ok(catalog::Query::plan(&sql, pipeline, engine.allowance(is_cancelled))?.schema()),
                false => query::answer_schema(&sql, pipeline),
            })
        };
        self.desk.run(describe).await.map(Some)
    }

    /// Those that were `given`, or else those that the query shows, or else text.
    pub async fn parameter_types(&self, sql: String, mut given: Vec<Option<Type>>) -> Result<Vec<Type>> {
        given.resize(given.len().max(parameters::count(&sql)?), None);
        let options = self.options.lock().clone();
        let infer = move |engine: &Engine, is_cancelled: &_| {
            let inferred = with_pipeline(engine, &options, |pipeline| match catalog::is_asked(&sql, pipeline)? {
                _ if given.iter().all(Option::is_some) => None.context("there is nothing to infer"),
                true => {
                    catalog::Query::plan(&sql, pipeline, engine.allowance(is_cancelled))?.parameter_types(given.len())
                }
                false => query::parameter_types(&sql, given.len(), pipeline),
            });
            let mut inferred = inferred.unwrap_or_default().into_iter();
            let choose = |given: Option<Type>| {
                given.or(inferred.next().flatten().and_then(|kind| rows::type_of(&kind))).unwrap_or(Type::TEXT)
            };
            Ok(given.into_iter().map(choose).collect())
        };
        self.desk.run(infer).await
    }
}
