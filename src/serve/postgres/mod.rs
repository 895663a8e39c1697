//! The Postgres protocol: its port, and each connection's messages.

mod catalog;
mod handlers;
mod login;
mod parameters;
mod rows;
mod session;

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use anyhow::Result;
use futures::{SinkExt, StreamExt};
use pgwire::api::cancel::DefaultCancelHandler;
use pgwire::api::{ClientInfo, ConnectionManager, NoopHandler, PgWireConnectionState};
use pgwire::error::{ErrorInfo, PgWireError};
use pgwire::messages::{PgWireBackendMessage, PgWireFrontendMessage};
use pgwire::tokio::TlsAcceptor;
use pgwire::tokio::server::{negotiate_tls, process_error, process_message};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use self::login::{Login, Secret};
use self::session::Session;
use super::Door;
use super::desk::Desk;
use crate::sql::syntax::MAX_SQL_BYTES;

const MAX_CONNECTIONS: usize = 256;
const MAX_MESSAGE_BYTES: usize = 2 * MAX_SQL_BYTES;
const LOGIN_WAIT: Duration = Duration::from_secs(30);

struct Port {
    desk: Arc<Desk>,
    tls: Option<TlsAcceptor>,
    secret: Option<Arc<Secret>>,
    running: Arc<ConnectionManager>,
    places: Semaphore,
}

pub(super) fn serve(door: Door, desk: Arc<Desk>) -> Result<impl Future<Output = ()>> {
    door.listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(door.listener)?;
    let (tls, secret) = (door.tls.map(TlsAcceptor::from), door.token.as_ref().map(Secret::new));
    let port = Arc::new(Port { desk, tls, secret, running: Arc::default(), places: Semaphore::new(MAX_CONNECTIONS) });
    Ok(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(port.clone().attend(stream))),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    })
}

fn failure(severity: &str, code: &str, message: String) -> PgWireError {
    // The protocol ends a text at its first zero byte.
    PgWireError::UserError(Box::new(ErrorInfo::new(severity.to_owned(), code.to_owned(), message.replace('\0', "\\0"))))
}

impl Port {
    /// The library's own loop takes messages of a gigabyte, and goes on after some failed logins.
    async fn attend(self: Arc<Port>, stream: TcpStream) -> Result<()> {
        let deadline = Instant::now() + LOGIN_WAIT;
        let Some(mut socket) = timeout_at(deadline, negotiate_tls(stream, self.tls.clone())).await?? else {
            return Ok(());
        };
        let session = Arc::new(Session::new(self.desk.clone()));
        let login = Arc::new(Login::new(&self, session.clone()));
        let (canceller, mut place) = (Arc::new(DefaultCancelHandler::new(self.running.clone())), None);
        let fatal = loop {
            let next = std::future::poll_fn(|context| match socket.poll_next_unpin(context) {
                Poll::Pending if socket.read_buffer().len() > MAX_MESSAGE_BYTES => Poll::Ready(Some(Err(failure(
                    "FATAL",
                    "54000",
                    format!("a message may have at most {MAX_MESSAGE_BYTES} bytes"),
                )))),
                other => other,
            });
            let message = match if place.is_some() { next.await } else { timeout_at(deadline, next).await? } {
                None | Some(Ok(PgWireFrontendMessage::Terminate(_))) => return Ok(()),
                Some(Ok(message)) => message,
                Some(Err(error)) => break error,
            };
            if place.is_none()
                && self.places.available_permits() == 0
                && matches!(message, PgWireFrontendMessage::Startup(_))
            {
                break failure("FATAL", "53300", format!("the worker has its limit of {MAX_CONNECTIONS} connections"));
            }
            let (is_extended, copier) = (message.is_extended_query(), Arc::new(NoopHandler));
            match process_message(
                message,
                &mut socket,
                login.clone(),
                session.clone(),
                session.clone(),
                copier,
                canceller.clone(),
            )
            .await
            {
                Err(error) if place.is_none() => break error,
                Err(error) => process_error(&mut socket, error, is_extended).await?,
                Ok(()) if place.is_none() && matches!(socket.state(), PgWireConnectionState::ReadyForQuery) => {
                    place = Some(self.places.try_acquire()?);
                }
                Ok(()) => {}
            }
        };
        let mut fatal = ErrorInfo::from(fatal);
        fatal.severity = "FATAL".to_owned();
        socket.send(PgWireBackendMessage::ErrorResponse(fatal.into())).await?;
        Ok(socket.close().await?)
    }
}
