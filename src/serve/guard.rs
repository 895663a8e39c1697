//! Who may ask and command a worker: programs on its own machine, and no web page.

use std::net::{IpAddr, SocketAddr};

use axum::extract::{ConnectInfo, Request};
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

pub async fn only_local_programs(ConnectInfo(peer): ConnectInfo<SocketAddr>, request: Request, next: Next) -> Response {
    let host = request.headers().get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    // A page can have its own name resolve to this machine, but the browser still sends that name.
    let is_literal = |host: &str| host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let is_from_a_page =
        request.headers().contains_key(header::ORIGIN) || !host.is_some_and(|host| is_literal(host.host()));
    if peer.ip().to_canonical().is_loopback() && !is_from_a_page {
        next.run(request).await
    } else {
        (
            StatusCode::FORBIDDEN,
            "a worker takes queries and commands only over loopback, from programs on its own machine\n",
        )
            .into_response()
    }
}
