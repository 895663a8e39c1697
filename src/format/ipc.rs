//! Rows as an Arrow stream, which is also how serde takes them.

use std::io::Read;

use anyhow::{Context, Result};
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use serde::{Deserializer, Serializer, de, ser};

pub fn write(rows: &RecordBatch) -> Result<Vec<u8>> {
    let mut writer = StreamWriter::try_new(Vec::new(), rows.schema_ref())?;
    writer.write(rows)?;
    Ok(writer.into_inner()?)
}

pub fn read(input: impl Read) -> Result<RecordBatch> {
    Ok(StreamReader::try_new_buffered(input, None)?.next().context("the rows were cut short")??)
}

pub fn serialize<S: Serializer>(rows: &RecordBatch, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(&write(rows).map_err(ser::Error::custom)?)
}

pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<RecordBatch, D::Error> {
    read(serde_bytes::deserialize::<&[u8], _>(deserializer)?).map_err(de::Error::custom)
}
