//! Who may use a worker: whoever has its token, or without one, programs on its own machine and no other
//! site's web page.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

/// It has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub struct Token(Arc<str>);

impl Token {
    pub fn new(text: &str) -> Result<Token> {
        let text = text.trim_start_matches('\u{feff}').trim();
        ensure!(
            !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()),
            "a token is one word of ASCII letters, digits and punctuation; make one with `openssl rand -hex 24`"
        );
        Ok(Token(text.into()))
    }

    pub(super) fn is(&self, given: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(given).into()
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

pub async fn admit(State(token): State<Option<Token>>, request: Request, next: Next) -> Response {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|given| given.to_str().ok()?.split_once(' '));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, given)| given.trim());
    match token {
        Some(token) if given.is_some_and(|given| token.is(given.as_bytes())) => next.run(request).await,
        Some(_) => {
            let advice =
                "this worker needs its token: give it with --token-file or REKAP_TOKEN, or as a bearer token\n";
            (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], advice).into_response()
        }
        None if is_from_elsewhere(request.headers()) => {
            let advice =
                "without a token, a worker answers only as localhost or by its address, and no other site's page\n";
            (StatusCode::FORBIDDEN, advice).into_response()
        }
        None => next.run(request).await,
    }
}

fn is_from_elsewhere(headers: &HeaderMap) -> bool {
    let Some(host) = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok()) else {
        return true;
    };
    // A page can have its own name resolve to this machine, but the browser still sends that name.
    let is_literal = host.host() == "localhost" || host.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let is_own = |origin: &str| origin.split_once("://").is_some_and(|(_, site)| site == host.as_str());
    !is_literal || headers.get(header::ORIGIN).is_some_and(|origin| !origin.to_str().is_ok_and(is_own))
}
