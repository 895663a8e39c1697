//! What passes between a worker and the command line.

use std::collections::HashMap;
use std::io::Read;

use anyhow::{Context, Result};
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use serde::{Deserialize, Serialize};

use crate::query::Answer;
use crate::worker::{Outcome, Report};

pub const QUESTION_PATH: &str = "/v1/question";
pub const STATUS_PATH: &str = "/v1/status";
pub const ORDER_PATH: &str = "/v1/order";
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

pub fn write_answer(Answer { rows, notices }: Answer) -> Result<Vec<u8>> {
    let metadata = HashMap::from([(NOTICES_KEY.to_owned(), serde_json::to_string(&notices)?)]);
    let mut writer = StreamWriter::try_new(Vec::new(), &rows.schema().as_ref().clone().with_metadata(metadata))?;
    writer.write(&rows)?;
    Ok(writer.into_inner()?)
}

pub fn read_answer(input: impl Read) -> Result<Answer> {
    let mut reader = StreamReader::try_new_buffered(input, None)?;
    let notices =
        serde_json::from_str(reader.schema().metadata().get(NOTICES_KEY).context("the reply is not a worker's")?)?;
    Ok(Answer { rows: reader.next().context("the reply was cut short")??, notices })
}
