//! What a command can ask of the engine, in this process or over HTTP.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Engine, Overview, Replay, Stop, Tasks, diff};
use crate::operator::Tally;
use crate::query::{self, Answer};
use crate::sql::{QueryMemory, syntax};

/// A replay whose caller has gone takes a moment to notice, and to checkpoint.
const BUSY_WAIT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Question {
    Query {
        sql: String,
        branch: Option<String>,
    },
    /// Without `sql`, of the summaries that the branch changes.
    Diff {
        branch: String,
        sql: Option<String>,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Order {
    /// Says what a replay of this file would do.
    Check {
        sql: String,
    },
    Replay(Replay),
    Promote {
        branch: Option<String>,
        accept_history: bool,
    },
    Rollback,
    /// Until it is `confirmed`, it only says what would be lost.
    Drop {
        name: String,
        confirmed: bool,
    },
    /// Leaves a copy of the state in the data directory, for the caller to take away.
    Snapshot,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    Progress { done: u64, total: u64 },
    Note(String),
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub lines: Vec<String>,
    /// Of the records that a replay read.
    pub tally: Tally,
    /// Whether a verification found cells that differ.
    pub has_differences: bool,
    pub snapshot: Option<PathBuf>,
}

impl Outcome {
    pub(super) fn of(lines: Vec<String>) -> Outcome {
        Outcome { lines, ..Outcome::default() }
    }
}

impl Question {
    pub fn answer(&self, tasks: &Tasks, memory: &QueryMemory) -> Result<Answer> {
        let ask = |query, branch: Option<&str>| query::answer(query, branch, tasks, memory.share());
        match self {
            Question::Query { sql, branch } => ask(syntax::parse_query(sql)?, branch.as_deref()),
            Question::Diff { branch, sql } => diff::diff(tasks, branch, sql.as_deref(), &ask),
        }
    }
}

impl Engine {
    pub fn answer(&self, question: &Question, memory: &QueryMemory) -> Result<Answer> {
        let timer = self.metrics.time_query();
        let answer = question.answer(&self.live.read(), memory);
        timer(&answer);
        answer
    }

    pub fn overview(&self) -> Result<Overview> {
        let (overview, replay) = (self.live.read().overview()?, self.metrics.replay());
        let has_interrupted_replay = overview.has_interrupted_replay && !self.ordered.is_locked();
        let (health, mut faults) = (self.store.health()?, self.metrics.failures());
        faults.extend(health.is_stalled.then(|| "RocksDB is holding writes back".to_owned()));
        faults.extend(
            (health.background_errors > 0).then(|| "RocksDB's background work has failed; see state/LOG".to_owned()),
        );
        let (resident_bytes, budget_bytes) = (super::metrics::resident_bytes(), Some(self.settings.budget.0 as u64));
        Ok(Overview {
            is_worker_running: true,
            replay,
            has_interrupted_replay,
            resident_bytes,
            budget_bytes,
            faults,
            ..overview
        })
    }

    pub fn execute(&self, order: &Order, stop: Stop, report: &mut dyn FnMut(Report)) -> Result<Outcome> {
        let exclusive = || {
            self.ordered
                .try_lock_for(BUSY_WAIT)
                .context("the worker is busy with a replay or another change; wait for that, or stop it")
        };
        match order {
            Order::Check { sql } => self.check(sql),
            Order::Snapshot => self.snapshot(),
            Order::Replay(replay) => exclusive().and_then(|_held| {
                let outcome = self.replay(replay, stop, report);
                self.metrics.replay_ended();
                outcome
            }),
            Order::Promote { branch, accept_history } => {
                exclusive().and_then(|_held| self.promote(branch.as_deref(), *accept_history))
            }
            Order::Rollback => exclusive().and_then(|_held| self.rollback()),
            Order::Drop { name, confirmed } => exclusive().and_then(|_held| self.drop_builds(name, *confirmed)),
        }
    }
}
