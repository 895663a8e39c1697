//! Groups: their keys as bytes, and their numbers in memory.
//!
//! A key is stored, so its form must never change. For each dimension it has a 0 for NULL, or else
//! the value's length plus one, in LEB128, and the value's bytes.

use std::hash::BuildHasher;

use anyhow::{Context, Result};
use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::datatypes::DataType;
use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::packed::Packed;
use crate::summary::values;

pub fn encode_keys(dimensions: &[ArrayRef], rows: &[usize]) -> Result<Packed> {
    let columns = dimensions
        .iter()
        .map(|column| Ok((values::bytes(column)?, column.logical_nulls())))
        .collect::<Result<Vec<_>>>()?;
    let mut keys = Packed::default();
    for &row in rows {
        keys.push_with(|key| {
            for (values, nulls) in &columns {
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    key.push(0);
                    continue;
                }
                let mut length = values[row].len() + 1;
                while length >= 0x80 {
                    key.push(length as u8 | 0x80);
                    length >>= 7;
                }
                key.push(length as u8);
                key.extend_from_slice(values[row]);
            }
        });
    }
    Ok(keys)
}

pub fn decode_keys<'a>(keys: &Packed, kinds: impl Iterator<Item = &'a DataType>) -> Result<Vec<ArrayRef>> {
    let mut unread: Vec<_> = keys.iter().collect();
    let column = |kind| {
        let column =
            unread.iter_mut().map(take_value).collect::<Option<Vec<_>>>().context("a stored key is damaged")?;
        values::from_bytes(kind, column.into_iter())
    };
    kinds.map(column).collect()
}

fn take_value<'a>(key: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    let digits = key.split_off(..=key.iter().take(5).position(|digit| *digit < 0x80)?)?;
    match digits.iter().rev().fold(0, |length, digit| length << 7 | usize::from(digit & 0x7f)) {
        0 => Some(None),
        length => key.split_off(..length - 1).map(Some),
    }
}

/// Numbers keys from 0, in the order that they are first seen.
#[derive(Default)]
pub struct GroupTable {
    entries: HashTable<Entry>,
    keys: Packed,
    hasher: RandomState,
}

/// Most keys fit in `head`, so that finding one touches no other memory.
struct Entry {
    head: [u64; 2],
    length: u32,
    group: u32,
}

const HEAD_BYTES: usize = 16;

impl GroupTable {
    /// The number of each key.
    pub fn number(&mut self, wanted: &Packed) -> Vec<u32> {
        let GroupTable { entries, keys, hasher } = self;
        let hash = |head: [u64; 2], key: &[u8]| {
            if key.len() <= HEAD_BYTES { hasher.hash_one((head[0], head[1])) } else { hasher.hash_one(key) }
        };
        let number = |index| {
            let (key, head) = (wanted.get(index), wanted.head(index));
            let head = [head as u64, (head >> 64) as u64];
            let is_it = |entry: &Entry| {
                entry.head == head
                    && entry.length as usize == key.len()
                    && (key.len() <= HEAD_BYTES || keys.get(entry.group as usize) == key)
            };
            if let Some(entry) = entries.find(hash(head, key), is_it) {
                return entry.group;
            }
            let group = keys.len() as u32;
            keys.push(key);
            let rehash = |entry: &Entry| {
                hash(entry.head, if entry.length as usize <= HEAD_BYTES { &[] } else { keys.get(entry.group as usize) })
            };
            entries.insert_unique(hash(head, key), Entry { head, length: key.len() as u32, group }, rehash);
            group
        };
        (0..wanted.len()).map(number).collect()
    }

    pub fn keys(&self) -> &Packed {
        &self.keys
    }

    pub fn memory_bytes(&self) -> usize {
        self.entries.allocation_size() + self.keys.heap_bytes()
    }
}
