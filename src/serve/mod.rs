//! A worker's HTTP port, and the client with which other commands use it.

mod client;
mod guard;
mod wire;

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::Result;
use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
pub use client::Client;
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_blocking;

use self::wire::Message;
use crate::query::CellSource;
use crate::sql::QueryMemory;
use crate::worker::{Engine, Order, Question};

const MAX_QUERIES_AT_ONCE: usize = 8;

struct Service {
    engine: Arc<Engine>,
    query_memory: Arc<QueryMemory>,
    query_turns: Semaphore,
    is_stopping: Arc<dyn Fn() -> bool + Send + Sync>,
}

/// Serves on `runtime` until that is shut down.
pub fn start(
    listener: TcpListener,
    engine: Arc<Engine>,
    is_stopping: Arc<dyn Fn() -> bool + Send + Sync>,
    runtime: &Runtime,
) -> Result<()> {
    // The first look at a task has to wait for it, so it is taken while none is busy.
    engine.tasks().status()?;
    let query_memory = QueryMemory::new(engine.settings.budget.queries());
    let service =
        Arc::new(Service { engine, query_memory, query_turns: Semaphore::new(MAX_QUERIES_AT_ONCE), is_stopping });
    let exporter = service.clone();
    runtime.spawn_blocking(move || exporter.engine.export_metrics(&exporter.query_memory, &*exporter.is_stopping));
    let routes = Router::new()
        .route(wire::QUESTION_PATH, post(question))
        .route(wire::STATUS_PATH, post(status))
        .route(wire::ORDER_PATH, post(order))
        .route_layer(middleware::from_fn(guard::only_local_programs))
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .with_state(service);
    let _inside = runtime.enter();
    listener.set_nonblocking(true)?;
    let listener = axum::serve::ListenerExt::tap_io(tokio::net::TcpListener::from_std(listener)?, |stream| {
        drop(stream.set_nodelay(true))
    });
    runtime.spawn(axum::serve(listener, routes.into_make_service_with_connect_info::<SocketAddr>()).into_future());
    Ok(())
}

/// Does `work` where it may block, and answers a failure with `status` and its message.
async fn respond<T: IntoResponse + Send + 'static>(
    status: StatusCode,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Response {
    match spawn_blocking(work).await {
        Ok(Ok(reply)) => reply.into_response(),
        Ok(Err(error)) => (status, format!("{error:#}\n")).into_response(),
        Err(_) => (StatusCode::INTERNAL_SERVER_ERROR, "this is a bug: the request failed; see the worker's log\n")
            .into_response(),
    }
}

async fn metrics(State(service): State<Arc<Service>>) -> Response {
    let text = move || Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], service.engine.scrape()?));
    respond(StatusCode::INTERNAL_SERVER_ERROR, text).await
}

async fn ready(State(service): State<Arc<Service>>) -> Response {
    respond(StatusCode::SERVICE_UNAVAILABLE, move || {
        anyhow::ensure!(!(service.is_stopping)(), "stopping");
        Ok("ready\n")
    })
    .await
}

async fn status(State(service): State<Arc<Service>>, Json(()): Json<()>) -> Response {
    respond(StatusCode::INTERNAL_SERVER_ERROR, move || service.engine.overview().map(Json)).await
}

async fn question(State(service): State<Arc<Service>>, Json(question): Json<Question>) -> Response {
    let (_turn, service) = (service.query_turns.acquire().await, service.clone());
    respond(StatusCode::BAD_REQUEST, move || {
        let answer = service.engine.answer(&question, &service.query_memory)?;
        Ok(([(header::CONTENT_TYPE, wire::ARROW_STREAM)], wire::write_answer(answer)?))
    })
    .await
}

/// Replies with a line for each report, and then the outcome. The order stops if its caller goes away.
async fn order(State(service): State<Arc<Service>>, Json(order): Json<Order>) -> Response {
    let (messages, mut outbox) = mpsc::channel(64);
    spawn_blocking(move || {
        let stop = || messages.is_closed() || (service.is_stopping)();
        // A caller that does not keep up misses some progress, rather than holding up the work.
        let outcome =
            service.engine.execute(&order, &stop, &mut |report| drop(messages.try_send(Message::Report(report))));
        drop(messages.blocking_send(outcome.map_or_else(|error| Message::Failed(format!("{error:#}")), Message::Done)));
    });
    let line = |message: Message| Ok::<_, Infallible>(format!("{}\n", serde_json::json!(message)));
    Body::from_stream(futures::stream::poll_fn(move |context| {
        outbox.poll_recv(context).map(|message| message.map(line))
    }))
    .into_response()
}
