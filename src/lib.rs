//! Rekap folds Kafka topics into summaries, answers SQL about any past period from them, and
//! rebuilds them by replaying the log through the same code.
//!
//! Each module uses only those listed before it.

pub use datafusion::arrow;

pub mod codec;

pub mod packed;

pub mod time;

pub mod summary;

pub mod log;

pub mod format;

pub mod sql;

pub mod pipeline;

pub mod store;

pub mod operator;

pub mod query;

pub mod worker;

pub mod serve;

pub mod cli;
