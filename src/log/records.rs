//! A batch of one partition's records.

use crate::packed::Packed;

/// Small enough to stay in the processor's cache from reading through folding.
const FULL_RECORDS: usize = 2048;
const FULL_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Record<'a> {
    pub offset: i64,
    pub timestamp_ms: Option<i64>,
    pub key: Option<&'a [u8]>,
    /// `None` is a tombstone.
    pub value: Option<&'a [u8]>,
}

#[derive(Debug, Default)]
pub struct Records {
    places: Vec<Place>,
    keys: Packed,
    values: Packed,
    /// Empty unless a reader keeps them.
    headers: Packed,
}

#[derive(Debug)]
struct Place {
    offset: i64,
    timestamp_ms: Option<i64>,
    has_key: bool,
    has_value: bool,
}

/// As `name=value,name=value`.
pub fn write_headers<'a>(headers: impl Iterator<Item = super::Header<'a>>, out: &mut Vec<u8>) {
    for (at, (name, value)) in headers.enumerate() {
        out.extend([if at == 0 { &b""[..] } else { b"," }, name.as_bytes(), b"=", value].into_iter().flatten());
    }
}

impl Records {
    #[inline]
    pub fn push(&mut self, Record { offset, timestamp_ms, key, value }: Record) {
        self.places.push(Place { offset, timestamp_ms, has_key: key.is_some(), has_value: value.is_some() });
        self.keys.push(key.unwrap_or_default());
        self.values.push(value.unwrap_or_default());
    }

    #[inline]
    pub fn get(&self, index: usize) -> Record<'_> {
        let Place { offset, timestamp_ms, has_key, has_value } = self.places[index];
        let (key, value) = (has_key.then(|| self.keys.get(index)), has_value.then(|| self.values.get(index)));
        Record { offset, timestamp_ms, key, value }
    }

    /// For the last record, as [`write_headers`] gives them.
    pub fn push_headers(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.headers.push_with(write);
    }

    pub fn headers(&self, index: usize) -> &[u8] {
        if index < self.headers.len() { self.headers.get(index) } else { &[] }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Record<'_>> {
        (0..self.len()).map(|index| self.get(index))
    }

    #[inline]
    pub fn offset(&self, index: usize) -> i64 {
        self.places[index].offset
    }

    #[inline]
    pub fn is_tombstone(&self, index: usize) -> bool {
        !self.places[index].has_value
    }

    /// How many records lie below `offset`.
    pub fn count_below(&self, offset: i64) -> usize {
        self.places.partition_point(|place| place.offset < offset)
    }

    pub fn values(&self) -> &Packed {
        &self.values
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.len() >= FULL_RECORDS || self.values.bytes().len() + self.keys.bytes().len() >= FULL_BYTES
    }

    pub fn clear(&mut self) {
        self.places.clear();
        self.keys.clear();
        self.values.clear();
        self.headers.clear();
    }
}
