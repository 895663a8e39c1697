//! Asking and commanding a running worker.

use std::io::{BufRead, BufReader, Read};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::wire::{self, Message};
use crate::query::Answer;
use crate::worker::{Order, Outcome, Overview, Question, Report};

/// Queries and orders may take any time, but a worker that cannot tell its status is hung.
const STATUS_WAIT: Duration = Duration::from_secs(10);

pub struct Client {
    url: String,
}

impl Client {
    pub fn new(url: &str) -> Client {
        let scheme = if url.contains("://") { "" } else { "http://" };
        Client { url: format!("{scheme}{}", url.trim_end_matches('/')) }
    }

    pub fn ask(&self, question: &Question) -> Result<Answer> {
        wire::read_answer(self.post(wire::QUESTION_PATH, question, None)?)
            .with_context(|| format!("cannot read the answer from {}", self.url))
    }

    pub fn overview(&self) -> Result<Overview> {
        let reply = BufReader::new(self.post(wire::STATUS_PATH, &(), Some(STATUS_WAIT))?);
        serde_json::from_reader(reply).with_context(|| format!("cannot read the status from {}", self.url))
    }

    pub fn order(&self, order: &Order, report: &mut dyn FnMut(Report)) -> Result<Outcome> {
        for line in BufReader::new(self.post(wire::ORDER_PATH, order, None)?).lines().map_while(Result::ok) {
            match serde_json::from_str(&line).with_context(|| format!("cannot read the reply from {}", self.url))? {
                Message::Report(progress) => report(progress),
                Message::Done(outcome) => return Ok(outcome),
                Message::Failed(message) => bail!(message),
            }
        }
        bail!("the worker at {} went away before it had finished; run the command again", self.url)
    }

    fn post(&self, path: &str, body: &impl Serialize, wait: Option<Duration>) -> Result<impl Read> {
        let config = ureq::config::Config::builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let agent = config.timeout_global(wait).timeout_connect(Some(Duration::from_secs(5))).build().new_agent();
        let request = agent.post(format!("{}{path}", self.url)).content_type("application/json");
        let mut reply = request
            .send(serde_json::to_vec(body)?)
            .with_context(|| format!("cannot reach the worker at {}", self.url))?;
        if !reply.status().is_success() {
            let message = reply.body_mut().read_to_string().unwrap_or_default();
            bail!(if message.is_empty() {
                format!("{} answered {}", self.url, reply.status())
            } else {
                message.trim_end().to_owned()
            });
        }
        Ok(reply.into_body().into_reader())
    }
}
