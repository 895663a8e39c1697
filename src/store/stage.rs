//! The catalog's entry for one stage of a stream.

use serde::{Deserialize, Serialize};

use super::Origin;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// From the source to the stream's topic.
    Select,
    /// From the source to the topic where a key's events come together.
    Send,
    /// From there to the stream's topic.
    Gather,
    /// From a table's topic to one that keeps every version.
    Archive,
    /// From that one to where a join's events come together.
    Relay,
}

/// A fold over each partition of `input` that writes `output`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StageBuild {
    pub role: Role,
    /// The pipeline file that defines its stream or table, and the name there.
    pub sql: String,
    pub name: String,
    /// Those of the definitions that a gatherer has carried on from. What one of them wrote, it must make again.
    pub earlier: Vec<(String, String)>,
    /// The topic that its stream writes. A stream's stages have it in common, and also their `generation`.
    pub target: String,
    pub generation: u32,
    pub shape: String,
    pub input: String,
    pub origin: Origin,
    /// Whether the events from before its generation only make state.
    pub starts_now: bool,
    /// The generations that started now, of its own stream and of those built on it, with its input's ends then.
    pub starts: Vec<(u32, Vec<i64>)>,
    pub output: String,
    pub output_partitions: i32,
    /// A retired one stands still, so that a rollback goes on from where it stopped.
    pub is_live: bool,
}
