//! Many byte strings in one allocation.

use std::ops::Range;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::Bytes;

#[derive(Debug, Default, Clone)]
pub struct Packed {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

/// The first 16 bytes as a little-endian number, padded with zeros.
#[inline(always)]
pub fn head(bytes: &[u8]) -> u128 {
    // Overlapping loads of a fixed size are much quicker than a copy of a varying one.
    fn ends<const N: usize>(bytes: &[u8], number: fn([u8; N]) -> u128) -> Option<u128> {
        Some(number(*bytes.first_chunk()?) | number(*bytes.last_chunk()?) << (8 * (bytes.len() - N)))
    }
    match bytes.first_chunk() {
        Some(head) => u128::from_le_bytes(*head),
        None => ends(bytes, |word| u64::from_le_bytes(word).into())
            .or_else(|| ends(bytes, |word| u32::from_le_bytes(word).into()))
            .unwrap_or_else(|| bytes.iter().rev().fold(0, |head, &byte| head << 8 | u128::from(byte))),
    }
}

/// Keeps the first `length` bytes of a [`head`].
#[inline(always)]
pub fn head_mask(length: usize) -> u128 {
    u128::MAX.checked_shr(8 * 16u32.saturating_sub(length as u32)).unwrap_or(0)
}

impl Packed {
    pub fn of(item: &[u8]) -> Packed {
        Packed { bytes: item.to_vec(), ends: vec![item.len()] }
    }

    /// An item's [`head`]. Reading on into the next item and masking is quicker than copying.
    #[inline(always)]
    pub fn head(&self, index: usize) -> u128 {
        let span = self.span(index);
        head(&self.bytes[span.start..]) & head_mask(span.len())
    }

    #[inline]
    pub fn push(&mut self, item: &[u8]) {
        self.push_with(|bytes| bytes.extend_from_slice(item));
    }

    /// Adds whatever `write` appends as one item.
    #[inline]
    pub fn push_with(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        write(&mut self.bytes);
        self.ends.push(self.bytes.len());
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// Where an item lies in [`Self::bytes`].
    #[inline]
    pub fn span(&self, index: usize) -> Range<usize> {
        index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]
    }

    #[inline]
    pub fn get(&self, index: usize) -> &[u8] {
        &self.bytes[self.span(index)]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|index| self.get(index))
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        self.bytes.capacity() + self.ends.capacity() * size_of::<usize>()
    }
}

impl Serialize for Packed {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(Bytes::new))
    }
}

impl<'de> Deserialize<'de> for Packed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Packed, D::Error> {
        let (items, mut packed) = (Vec::<&[u8]>::deserialize(deserializer)?, Packed::default());
        packed.bytes.reserve(items.iter().map(|item| item.len()).sum());
        items.into_iter().for_each(|item| packed.push(item));
        Ok(packed)
    }
}
