//! The one place that knows how serde values become stored bytes.

use anyhow::{Context, Result, bail, ensure};
use bincode::config::{Config, standard};
use serde::{Deserialize, Serialize};

/// The first byte of every stored value.
const VERSION: u8 = 1;
/// Without a limit, a damaged length would make bincode allocate whatever it says.
const MAX_DECODED_BYTES: usize = 1 << 31;

fn config() -> impl Config {
    standard().with_limit::<MAX_DECODED_BYTES>()
}

/// Appends `value` with no envelope, as one part of a larger value.
pub fn write_part<T: Serialize + ?Sized>(value: &T, out: &mut Vec<u8>) {
    bincode::serde::encode_into_std_write(value, out, config()).expect("writing to memory cannot fail");
}

pub fn read_part<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    let (value, used) =
        bincode::serde::borrow_decode_from_slice(bytes, config()).context("a stored value is damaged")?;
    ensure!(used == bytes.len(), "a stored value is damaged: it has bytes left over");
    Ok(value)
}

/// Appends `value` in its versioned envelope.
pub fn write<T: Serialize + ?Sized>(value: &T, out: &mut Vec<u8>) {
    out.push(VERSION);
    write_part(value, out);
}

pub fn to_bytes<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let mut out = Vec::new();
    write(value, &mut out);
    out
}

pub fn read<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    match bytes {
        [VERSION, body @ ..] => read_part(body),
        [other, ..] => bail!("a stored value has version {other}, and this release reads version {VERSION}"),
        [] => bail!("a stored value is damaged: it is empty"),
    }
}
