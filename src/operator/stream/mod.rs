//! Streams, as stages that each fold one partition and write a topic.
//!
//! A stream without state is one stage. Any other *sends* each event to the partition of an internal topic that
//! has its key, with *marks* of how far event time has come, and a second stage *gathers* them there. What that one
//! writes is a pure function of its partition's records: it never looks at a clock, a batch's end or the memory.
//! So it can commit its output with no more than a count of it. After a crash it folds again from its last
//! checkpoint, and leaves out what it had written.

mod answers;
mod arrivals;
mod counts;
mod gatherer;
mod inputs;
mod join;
mod marker;
mod matches;
mod out;
mod panes;
mod parcel;
mod pattern;
mod pieces;
mod pool;
mod sender;
mod sessions;
mod stage;
mod state;
mod timers;
mod unique;
mod versions;
mod waiting;
mod watermark;

pub use out::{Counts, StreamReject};
pub use stage::{Stage, StagePlan};
