//! Records that wait for a checkpoint to commit them.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Header, Trace};
use crate::packed::Packed;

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
    trace: Option<Trace>,
}

#[derive(Clone, Copy)]
pub struct Outgoing<'a> {
    pub partition: i32,
    pub key: Option<&'a [u8]>,
    /// `None` is a tombstone.
    pub value: Option<&'a [u8]>,
    pub trace: Option<Trace>,
}

impl Outbox {
    pub fn new(topic: &str, source_topic: &str) -> Outbox {
        Outbox { topic: topic.to_owned(), source_topic: source_topic.to_owned(), ..Outbox::default() }
    }

    pub fn push(&mut self, Outgoing { partition, key, value, trace }: Outgoing) {
        self.entries.push(Entry { partition, has_key: key.is_some(), has_value: value.is_some(), trace });
        self.keys.push(key.unwrap_or_default());
        self.values.push(value.unwrap_or_default());
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.entries.len() * size_of::<Entry>() + self.keys.bytes().len() + self.values.bytes().len()
    }

    /// Hands `append` each record in order, with its headers.
    pub fn send(&self, mut append: impl FnMut(Outgoing, &[Header]) -> Result<()>) -> Result<()> {
        let mut texts = Default::default();
        for (entry, (key, value)) in self.entries.iter().zip(self.keys.iter().zip(self.values.iter())) {
            let (key, value) = (entry.has_key.then_some(key), entry.has_value.then_some(value));
            let record = Outgoing { partition: entry.partition, key, value, trace: entry.trace };
            match entry.trace {
                Some(trace) => trace.with_headers(&self.source_topic, &mut texts, |headers| append(record, headers))?,
                None => append(record, &[])?,
            }
        }
        Ok(())
    }
}
