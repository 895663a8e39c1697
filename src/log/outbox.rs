//! Records that wait for a checkpoint to commit them.

use std::io::Write;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Header;
use crate::packed::Packed;

/// A record's partition and offset.
pub type Position = (i32, i64);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outbox {
    pub topic: String,
    /// Of the records that these came from.
    pub source_topic: String,
    entries: Vec<Entry>,
    keys: Packed,
    values: Packed,
}

#[derive(Debug, Serialize, Deserialize)]
struct Entry {
    partition: i32,
    has_key: bool,
    has_value: bool,
    origin: Option<Position>,
}

#[derive(Clone, Copy)]
pub struct Outgoing<'a> {
    pub partition: i32,
    pub key: Option<&'a [u8]>,
    /// `None` is a tombstone.
    pub value: Option<&'a [u8]>,
    pub origin: Option<Position>,
}

impl Outbox {
    pub fn new(topic: &str, source_topic: &str) -> Outbox {
        Outbox { topic: topic.to_owned(), source_topic: source_topic.to_owned(), ..Outbox::default() }
    }

    pub fn push(&mut self, Outgoing { partition, key, value, origin }: Outgoing) {
        self.entries.push(Entry { partition, has_key: key.is_some(), has_value: value.is_some(), origin });
        self.keys.push(key.unwrap_or_default());
        self.values.push(value.unwrap_or_default());
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.entries.len() * size_of::<Entry>() + self.keys.bytes().len() + self.values.bytes().len()
    }

    /// Hands `append` each record in order, with the headers that name its origin.
    pub fn send(&self, mut append: impl FnMut(Outgoing, &[Header]) -> Result<()>) -> Result<()> {
        let (mut partition_text, mut offset_text) = (Vec::new(), Vec::new());
        for (entry, (key, value)) in self.entries.iter().zip(self.keys.iter().zip(self.values.iter())) {
            let (key, value) = (entry.has_key.then_some(key), entry.has_value.then_some(value));
            let record = Outgoing { partition: entry.partition, key, value, origin: entry.origin };
            let Some((partition, offset)) = entry.origin else {
                append(record, &[])?;
                continue;
            };
            partition_text.clear();
            offset_text.clear();
            write!(partition_text, "{partition}")?;
            write!(offset_text, "{offset}")?;
            let topic = self.source_topic.as_bytes();
            append(
                record,
                &[("rekap.topic", topic), ("rekap.partition", &partition_text), ("rekap.offset", &offset_text)],
            )?;
        }
        Ok(())
    }
}
