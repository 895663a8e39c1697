//! Running a pipeline: tasks, their threads and commits, and the orders that change it.

mod budget;
mod deploy;
mod diff;
mod drive;
mod engine;
mod manage;
pub mod metrics;
mod orders;
mod replay;
mod status;
mod tasks;
mod thread;

pub use budget::Budget;
pub use deploy::Start;
pub use drive::Ends;
pub use engine::{Engine, Settings};
pub use orders::{Order, Outcome, Question, Report};
pub use replay::Replay;
pub use status::{Overview, RecentReject};
pub use tasks::Tasks;

/// Asked often, from any thread, whether to stop.
pub type Stop<'a> = &'a (dyn Fn() -> bool + Sync);
