//! What passes between workers, and between a worker and the command line.

use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::codec;
use crate::format::ipc;
use crate::query::Answer;
use crate::worker::{Advance, Outcome, Report, Unsettled};

pub const ERRAND_PATH: &str = "/v1/errand";
pub const QUESTION_PATH: &str = "/v1/question";
pub const STATUS_PATH: &str = "/v1/status";
pub const ORDER_PATH: &str = "/v1/order";
pub const BYTES: &str = "application/octet-stream";
pub const ARROW_STREAM: &str = "application/vnd.apache.arrow.stream";
/// In the schema's metadata, as a JSON list.
const NOTICES_KEY: &str = "rekap.notices";

/// One line of the reply to an order.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Report(Report),
    Done(Outcome),
    Failed(String),
}

/// One part of the reply to an errand.
#[derive(Serialize, Deserialize)]
pub enum Frame {
    Busy(Advance),
    Done(#[serde(with = "serde_bytes")] Vec<u8>),
    Unsettled(Unsettled),
    Failed(String),
}

impl Frame {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; 8];
        codec::write(self, &mut bytes);
        let length = bytes.len() as u64 - 8;
        bytes[..8].copy_from_slice(&length.to_le_bytes());
        bytes
    }

    pub fn read(input: &mut impl Read) -> Result<Frame> {
        let (mut length, mut bytes) = ([0; 8], Vec::new());
        input.read_exact(&mut length)?;
        input.take(u64::from_le_bytes(length)).read_to_end(&mut bytes)?;
        codec::read(&bytes)
    }
}

pub fn write_answer(Answer { rows, notices }: Answer) -> Result<Vec<u8>> {
    let metadata = HashMap::from([(NOTICES_KEY.to_owned(), serde_json::to_string(&notices)?)]);
    let schema = Arc::new(rows.schema().as_ref().clone().with_metadata(metadata));
    ipc::write(&rows.with_schema(schema)?)
}

pub fn read_answer(input: impl Read) -> Result<Answer> {
    let rows = ipc::read(input)?;
    let notices = rows.schema_ref().metadata().get(NOTICES_KEY).context("the reply is not a worker's")?;
    Ok(Answer { notices: serde_json::from_str(notices)?, rows })
}
