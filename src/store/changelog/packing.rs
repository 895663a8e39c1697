//! Compressing records where that pays. Sketches hardly shrink, and under Kafka's own compression the worker and the
//! broker would spend a tenth of their time on them.

use std::borrow::Cow;

use anyhow::{Context, Result};

/// Without entropy coding.
const LEVEL: i32 = -1;
const MIN_BYTES: usize = 256;
/// After a value that did not shrink by half, up to so many bytes go as they are.
const UNTRIED_BYTES: usize = 2 << 20;
/// No value of the codec begins so.
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

pub struct Packer {
    compressor: zstd::bulk::Compressor<'static>,
    untried_bytes: usize,
}

impl Packer {
    pub fn new() -> Result<Packer> {
        Ok(Packer { compressor: zstd::bulk::Compressor::new(LEVEL)?, untried_bytes: 0 })
    }

    pub fn pack<'a>(&mut self, value: &'a [u8]) -> Result<Cow<'a, [u8]>> {
        if value.len() < MIN_BYTES || self.untried_bytes > 0 {
            self.untried_bytes = self.untried_bytes.saturating_sub(value.len());
            return Ok(value.into());
        }
        let packed = self.compressor.compress(value)?;
        if packed.len() > value.len() / 2 {
            self.untried_bytes = UNTRIED_BYTES.min(16 * value.len());
        }
        Ok(packed.into())
    }
}

pub fn unpack(value: &[u8]) -> Result<Cow<'_, [u8]>> {
    if !value.starts_with(&ZSTD_MAGIC) {
        return Ok(value.into());
    }
    Ok(zstd::bulk::decompress(value, 2 * super::PIECE_BYTES).context("a record is damaged")?.into())
}
