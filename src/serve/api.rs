//! `POST /v1/query`.

use std::sync::Arc;

use anyhow::Result;
use axum::Json;
use axum::extract::State;
use axum::extract::rejection::JsonRejection;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use datafusion::arrow::array::ArrayRef;
use serde::Deserialize;
use serde_json::json;

use super::desk::Full;
use super::{Service, wire};
use crate::format::output;
use crate::query::{Answer, Options};
use crate::worker::Question;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    sql: String,
    branch: Option<String>,
    scan_limit: Option<u64>,
    snap: Option<bool>,
    bounds: Option<bool>,
}

pub(super) async fn query(
    State(service): State<Arc<Service>>,
    headers: HeaderMap,
    request: Result<Json<Request>, JsonRejection>,
) -> Response {
    let failure = |status: StatusCode, message: String| (status, Json(json!({ "error": message }))).into_response();
    let Request { sql, branch, scan_limit, snap, bounds } = match request {
        Ok(Json(request)) => request,
        Err(rejection) => return failure(rejection.status(), rejection.body_text()),
    };
    let scan_limit = scan_limit.unwrap_or(Options::SCAN_LIMIT);
    let options = Options { branch, scan_limit, snap: snap.unwrap_or(false), with_bounds: bounds.unwrap_or(true) };
    let accepted = headers.get(header::ACCEPT).and_then(|accepted| accepted.to_str().ok()).unwrap_or_default();
    let (kind, encode): (_, fn(Answer) -> _) = match accepted.contains(wire::ARROW_STREAM) {
        true => (wire::ARROW_STREAM, wire::write_answer),
        false => ("application/json", to_json),
    };
    match service.desk.answer(Question::Query { sql, options }, encode).await {
        Ok(body) => ([(header::CONTENT_TYPE, kind)], body).into_response(),
        Err(error) if error.is::<Full>() => failure(StatusCode::TOO_MANY_REQUESTS, error.to_string()),
        Err(error) => failure(StatusCode::BAD_REQUEST, format!("{error:#}")),
    }
}

fn to_json(Answer { rows, bounds, notices, .. }: Answer) -> Result<Vec<u8>> {
    let fields = rows.schema_ref().fields().iter();
    let columns: Vec<_> =
        fields.map(|field| json!({ "name": field.name(), "type": output::type_name(field.data_type()) })).collect();
    let mut body = format!(r#"{{"columns":{},"rows":"#, json!(columns)).into_bytes();
    output::json_arrays(rows.columns(), rows.num_rows(), &mut body)?;
    body.extend(br#","bounds":{"#);
    for (number, bounds) in bounds.into_iter().enumerate() {
        let (comma, name) = (if number > 0 { "," } else { "" }, rows.schema_ref().field(bounds.column).name());
        body.extend(format!("{comma}{}:", json!(name)).bytes());
        let pairs: [ArrayRef; 2] = [bounds.lower, bounds.upper];
        output::json_arrays(&pairs, rows.num_rows(), &mut body)?;
    }
    body.extend(format!("}},\"notices\":{}}}\n", json!(notices)).bytes());
    Ok(body)
}
