//! What a command can ask of the engine, in this process or over HTTP.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::errand::Everywhere;
use super::{Engine, Replay, Stop, diff};
use crate::operator::Tally;
use crate::query::{self, Answer, Statement};

/// A replay whose caller has gone takes a moment to notice, and to checkpoint.
const BUSY_WAIT: Duration = Duration::from_secs(10);
const BUSY: &str = "a worker is busy with a replay or another change; wait for that, or stop it";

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

impl Everywhere<'_> {
    pub fn query(&self, sql: &str, branch: Option<&str>) -> Result<Answer> {
        let statement = Statement { sql: sql.to_owned(), branch: branch.map(str::to_owned), now: crate::time::now() };
        query::answer(&statement, self, self.engine.query_memory.share())
    }
}

impl Engine {
    pub fn answer(&self, question: &Question, stop: Stop) -> Result<Answer> {
        let timer = self.metrics.time_query();
        let answer = self.settled(stop, |all| match question {
            Question::Query { sql, branch } => all.query(sql, branch.as_deref()),
            Question::Diff { branch, sql } => diff::diff(all, branch, sql.as_deref()),
        });
        timer(&answer);
        answer
    }

    pub fn execute(&self, order: &Order, stop: Stop, report: &mut dyn FnMut(Report)) -> Result<Outcome> {
        let exclusive = || {
            let held = self.ordered.try_lock_for(BUSY_WAIT).context(BUSY)?;
            let deadline = Instant::now() + BUSY_WAIT;
            while self.is_replaying_elsewhere() {
                ensure!(Instant::now() < deadline, BUSY);
                std::thread::sleep(Duration::from_millis(200));
            }
            self.follow_catalog().map(|()| held)
        };
        match order {
            Order::Check { sql } => self.settled(stop, |all| all.check(sql)),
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
            Order::Drop { name, confirmed } => exclusive().and_then(|_held| self.drop_builds(name, *confirmed, stop)),
        }
    }
}
