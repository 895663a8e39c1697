//! `approx_top_k`: Space-Saving, evicting in batches.
//!
//! A value without a counter has been seen at most `floor` times. A counter holds the occurrences
//! since it was made, which is a lower bound, and adds the floor of that moment for an upper bound.
//! When the counters number twice `counters`, the lesser half goes and the floor rises to the
//! greatest of them. It never passes `1 / counters` of all events. Ties are broken by value, so the
//! order in which counters are held never matters.

use std::cmp::Ordering;
use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use datafusion::arrow::array::{Array, ArrayRef, ListArray, StructArray};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{DataType, Field, Fields};
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::Bytes;

use super::count::counts;
use super::{Kind, Question, Summary, values};

/// Only finds counters in memory; no answer or stored byte depends on it.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

impl Kind {
    pub fn top_type(input: &DataType) -> DataType {
        DataType::new_list(DataType::Struct(entry_fields(input)), true)
    }
}

fn entry_fields(input: &DataType) -> Fields {
    let numbers = ["count", "lower", "upper"].map(|name| Field::new(name, DataType::Int64, true));
    [Field::new("value", input.clone(), true)].into_iter().chain(numbers).collect()
}

pub struct TopK {
    pub input: DataType,
    pub counters: usize,
}

#[derive(Default)]
pub struct Counters {
    floor: u64,
    counters: Vec<Counter>,
    values: Vec<u8>,
    /// Positions in `counters`.
    index: HashTable<u16>,
}

#[derive(Clone, Copy)]
struct Counter {
    lower: u64,
    upper: u64,
    hash: u64,
    start: u32,
    length: u32,
}

impl Counter {
    #[inline]
    fn value<'a>(&self, values: &'a [u8]) -> &'a [u8] {
        &values[self.start as usize..][..self.length as usize]
    }
}

impl Counters {
    /// The value's counter, made at the floor if it has none.
    #[inline]
    fn counter(&mut self, value: &[u8], hash: u64) -> &mut Counter {
        let Counters { floor, counters, values, index } = self;
        let is_it = |&at: &u16| counters[at as usize].hash == hash && counters[at as usize].value(values) == value;
        let at = index.find(hash, is_it).copied().unwrap_or_else(|| {
            counters.push(Counter {
                lower: 0,
                upper: *floor,
                hash,
                start: values.len() as u32,
                length: value.len() as u32,
            });
            values.extend_from_slice(value);
            *index.insert_unique(hash, counters.len() as u16 - 1, |&at| counters[at as usize].hash).get()
        });
        &mut counters[at as usize]
    }

    fn evict_down_to(&mut self, kept: usize) {
        let Counters { floor, counters, values, index } = self;
        let greatest_first =
            |a: &Counter, b: &Counter| b.upper.cmp(&a.upper).then_with(|| by_lower_then_value(a, b, values));
        *floor = counters.select_nth_unstable_by(kept, greatest_first).1.upper;
        counters.truncate(kept);
        let mut kept_values = Vec::with_capacity(values.len());
        for counter in counters.iter_mut() {
            let start = kept_values.len() as u32;
            kept_values.extend_from_slice(counter.value(values));
            counter.start = start;
        }
        *values = kept_values;
        index.clear();
        for (at, counter) in counters.iter().enumerate() {
            index.insert_unique(counter.hash, at as u16, |&at| counters[at as usize].hash);
        }
    }
}

fn by_lower_then_value(a: &Counter, b: &Counter, values: &[u8]) -> Ordering {
    b.lower.cmp(&a.lower).then_with(|| a.value(values).cmp(b.value(values)))
}

impl Summary for TopK {
    type Input<'a> = (&'a [u8], u64);
    type Cell = Counters;

    fn inputs<'a>(&self, values: &'a dyn Array) -> Result<Vec<(&'a [u8], u64)>> {
        let hasher = &*HASHER;
        Ok(values::bytes(values)?.into_iter().map(|value| (value, hasher.hash_one(value))).collect())
    }

    #[inline]
    fn update(&self, cell: &mut Counters, (value, hash): (&[u8], u64)) {
        let counter = cell.counter(value, hash);
        counter.lower += 1;
        counter.upper += 1;
        if cell.counters.len() >= 2 * self.counters {
            cell.evict_down_to(self.counters);
        }
    }

    fn merge(&self, cell: &mut Counters, other: Counters) {
        if cell.counters.is_empty() {
            return *cell = other;
        }
        for theirs in &other.counters {
            let ours = cell.counter(theirs.value(&other.values), theirs.hash);
            ours.lower += theirs.lower;
            ours.upper += theirs.upper - other.floor;
        }
        if other.floor > 0 {
            cell.floor += other.floor;
            cell.counters.iter_mut().for_each(|counter| counter.upper += other.floor);
        }
        if cell.counters.len() >= 2 * self.counters {
            cell.evict_down_to(self.counters);
        }
    }

    fn answer(&self, cells: &[Counters], question: Question) -> Result<ArrayRef> {
        let Question::Top(k) = question else { return question.unanswerable() };
        let (mut top, mut lengths) = (Vec::new(), Vec::new());
        for cell in cells {
            let mut ranked = cell.counters.clone();
            ranked.sort_unstable_by(|a, b| by_lower_then_value(a, b, &cell.values));
            ranked.truncate(k);
            lengths.push(ranked.len());
            top.extend(ranked.into_iter().map(|counter| (counter.value(&cell.values), counter)));
        }
        // The count is the lower bound: a frequent value gets its counter early, so it is the nearer one.
        let lower = counts(top.iter().map(|(_, counter)| counter.lower));
        let upper = counts(top.iter().map(|(_, counter)| counter.upper));
        let values = values::from_bytes(&self.input, top.iter().map(|(value, _)| Some(*value)))?;
        let entries = StructArray::try_new(entry_fields(&self.input), vec![values, lower.clone(), lower, upper], None)?;
        let item = Arc::new(Field::new_list_field(entries.data_type().clone(), true));
        Ok(Arc::new(ListArray::try_new(item, OffsetBuffer::from_lengths(lengths), Arc::new(entries), None)?))
    }

    #[inline]
    fn heap_bytes(&self, cell: &Counters) -> usize {
        cell.counters.capacity() * size_of::<Counter>() + cell.values.capacity() + cell.index.capacity() * 4
    }
}

/// The floor, and each counter's value, lower bound, and the distance to its upper bound.
type Saved<'a> = (u64, Vec<(&'a Bytes, u64, u64)>);

impl Serialize for Counters {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let saved =
            |counter: &Counter| (Bytes::new(counter.value(&self.values)), counter.lower, counter.upper - counter.lower);
        let saved: Saved = (self.floor, self.counters.iter().map(saved).collect());
        saved.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Counters {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (floor, saved) = Saved::deserialize(deserializer)?;
        let (counters, index) = (Vec::with_capacity(saved.len()), HashTable::with_capacity(saved.len()));
        let mut cell = Counters { floor, counters, values: Vec::new(), index };
        for (value, lower, doubt) in saved {
            let counter = cell.counter(value, HASHER.hash_one(&value[..]));
            (counter.lower, counter.upper) = (lower, lower + doubt);
        }
        Ok(cell)
    }
}
