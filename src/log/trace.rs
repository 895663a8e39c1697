//! What a stream's record says of itself in its headers.

use std::io::Write;

use serde::{Deserialize, Serialize};

use super::Header;
use crate::time::Micros;

const WATERMARK: &str = "rekap.watermark";
const BEFORE: &str = "rekap.before";

/// A record's partition and offset.
pub type Position = (i32, i64);

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Trace {
    /// Of the event that it came from.
    pub origin: Position,
    /// How far the source's event time had come. A stream's own records cannot tell, since it may have dropped the
    /// good clocks and multiplied the wrong ones.
    pub watermark: Micros,
    /// The first generation of streams for which that event was in the log before they began.
    pub before: Option<u32>,
}

impl Trace {
    /// `texts` are only room to write in.
    pub(super) fn with_headers<T>(
        &self,
        topic: &str,
        texts: &mut [Vec<u8>; 4],
        take: impl FnOnce(&[Header]) -> T,
    ) -> T {
        let watermark = Some(self.watermark).filter(|time| *time > Micros::MIN);
        let numbers = [Some(self.origin.0.into()), Some(self.origin.1), watermark, self.before.map(i64::from)];
        for (text, number) in texts.iter_mut().zip(numbers) {
            text.clear();
            number.iter().for_each(|number| write!(text, "{number}").expect("writing to memory cannot fail"));
        }
        let [partition, offset, watermark, before] = texts.each_ref().map(Vec::as_slice);
        let headers = [
            ("rekap.topic", topic.as_bytes()),
            ("rekap.partition", partition),
            ("rekap.offset", offset),
            (WATERMARK, watermark),
            (BEFORE, before),
        ];
        take(&headers[..headers.len() - usize::from(self.before.is_none())])
    }

    /// The watermark and `before`, if these are a stream's [headers](super::Records::headers).
    pub fn read(headers: &[u8]) -> Option<(Micros, Option<u32>)> {
        let headers = str::from_utf8(headers).ok()?.rsplit(',');
        let value =
            |name: &str| headers.clone().take(2).find_map(|header| header.strip_prefix(name)?.strip_prefix('='));
        Some((value(WATERMARK)?.parse().unwrap_or(Micros::MIN), value(BEFORE).and_then(|before| before.parse().ok())))
    }
}
