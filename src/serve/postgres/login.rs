//! Letting a client in. The token is its password, by SCRAM, so that it never crosses the network.

use std::fmt::Debug;
use std::sync::Arc;

use async_trait::async_trait;
use futures::Sink;
use pgwire::api::auth::noop::NoopStartupHandler;
use pgwire::api::auth::sasl::SASLAuthStartupHandler;
use pgwire::api::auth::sasl::scram::{SCRAM_ITERATIONS, ScramAuth, gen_salted_password};
use pgwire::api::auth::{AuthSource, DefaultServerParameterProvider, LoginInfo, Password, StartupHandler};
use pgwire::api::{ClientInfo, ConnectionManager};
use pgwire::error::{PgWireError, PgWireResult};
use pgwire::messages::{PgWireBackendMessage, PgWireFrontendMessage};

use super::session::Session;
use super::{Port, failure};
use crate::serve::Token;

pub struct Secret(Password);

impl Secret {
    pub fn new(token: &Token) -> Arc<Secret> {
        let salt = uuid::Uuid::new_v4().into_bytes().to_vec();
        let salted = gen_salted_password(token.as_str(), &salt, SCRAM_ITERATIONS);
        Arc::new(Secret(Password::new(Some(salt), salted)))
    }
}

impl Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Secret")
    }
}

#[async_trait]
impl AuthSource for Secret {
    async fn get_password(&self, _: &LoginInfo) -> PgWireResult<Password> {
        Ok(self.0.clone())
    }
}

struct Anyone(Arc<ConnectionManager>);

impl NoopStartupHandler for Anyone {
    fn connection_manager(&self) -> Option<Arc<ConnectionManager>> {
        Some(self.0.clone())
    }
}

pub struct Login {
    session: Arc<Session>,
    needs_tls: bool,
    by_password: Option<SASLAuthStartupHandler<DefaultServerParameterProvider>>,
    otherwise: Anyone,
}

impl Login {
    pub fn new(port: &Port, session: Arc<Session>) -> Login {
        let by_password = port.secret.clone().map(|secret| {
            let handler = SASLAuthStartupHandler::new(Arc::default()).with_scram(ScramAuth::new(secret));
            handler.with_connection_manager(port.running.clone())
        });
        Login { session, needs_tls: port.tls.is_some(), by_password, otherwise: Anyone(port.running.clone()) }
    }
}

#[async_trait]
impl StartupHandler for Login {
    async fn on_startup<C>(&self, client: &mut C, message: PgWireFrontendMessage) -> PgWireResult<()>
    where
        C: ClientInfo + Sink<PgWireBackendMessage> + Unpin + Send + Sync,
        C::Error: Debug,
        PgWireError: From<C::Error>,
    {
        if self.needs_tls && !client.is_secure() {
            return Err(failure(
                "FATAL",
                "28000",
                "this worker needs TLS; connect with sslmode=verify-full".to_owned(),
            ));
        }
        if let PgWireFrontendMessage::Startup(startup) = &message {
            // As in PGOPTIONS='-c rekap.snap=true'.
            let options = startup.parameters.get("options").into_iter().flat_map(|options| options.split_whitespace());
            let options =
                options.filter_map(|word| word.trim_start_matches("-c").trim_start_matches('-').split_once('='));
            let given = startup.parameters.iter().map(|(name, value)| (name.as_str(), value.as_str())).chain(options);
            let mut ours = given.filter(|(name, _)| name.starts_with("rekap."));
            let set = ours.try_for_each(|(name, value)| self.session.options.lock().set(name, Some(value)));
            set.map_err(|error| failure("FATAL", "22023", error.to_string()))?;
        }
        match &self.by_password {
            Some(handler) => handler.on_startup(client, message).await,
            None => self.otherwise.on_startup(client, message).await,
        }
    }
}
