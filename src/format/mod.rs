//! Bytes to Arrow and back: records, users' files, and printed answers.

pub mod csv_input;
pub mod ipc;
mod json;
mod number;
pub mod output;

use anyhow::Result;
use datafusion::arrow::datatypes::DataType;
pub use json::{Decoded, Flaw, JsonDecoder, top_level_field};

use crate::time::{Micros, TimeParser, Zone};

/// How a source spells its values.
#[derive(Debug, Clone, PartialEq)]
pub struct Spelling {
    pub zone: Zone,
    pub time_unit: Option<TimeUnit>,
    pub time_format: Option<String>,
    pub null_values: Vec<String>,
    pub decimal_separator: u8,
}

impl Default for Spelling {
    fn default() -> Spelling {
        Spelling {
            zone: Zone::UTC,
            time_unit: None,
            time_format: None,
            null_values: vec![String::new()],
            decimal_separator: b'.',
        }
    }
}

impl Spelling {
    /// Whether both give the same values for a column of this type.
    pub fn reads_alike(&self, other: &Spelling, kind: &DataType) -> bool {
        let same_nulls = self.null_values == other.null_values;
        let same_numbers = same_nulls && self.decimal_separator == other.decimal_separator;
        match kind {
            DataType::Utf8 => true,
            DataType::Boolean => same_nulls,
            DataType::Timestamp(..) => {
                (self.zone, self.time_unit, &self.time_format) == (other.zone, other.time_unit, &other.time_format)
                    && (self.time_unit.is_none() || same_numbers)
                    // A text that is no time is NULL either way.
                    && (same_nulls || self.null_values.iter().chain(&other.null_values).all(|null| !null.contains(char::is_numeric)))
            }
            DataType::Struct(fields) => fields.iter().all(|field| self.reads_alike(other, field.data_type())),
            DataType::List(item) => self.reads_alike(other, item.data_type()),
            _ => same_numbers,
        }
    }

    pub fn time_parser(&self) -> Result<TimeParser> {
        self.time_format
            .as_ref()
            .map_or(Ok(TimeParser::standard(self.zone)), |format| TimeParser::with_format(self.zone, format))
    }
}

/// The unit of numeric times, as the power of ten that turns it into [`Micros`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TimeUnit {
    Seconds = 6,
    Millis = 3,
    Micros = 0,
    Nanos = -3,
}

/// The years 1 to 9999, which every SQL client can show.
const TIMESTAMPS: std::ops::Range<Micros> = -62_135_596_800_000_000..253_402_300_800_000_000;

/// Text from a record, cut short and safe to show.
pub fn excerpt(bytes: &[u8]) -> String {
    const MAX_BYTES: usize = 200;
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_BYTES)]);
    if bytes.len() > MAX_BYTES { format!("{}…", text.trim_end_matches('\u{fffd}')) } else { text.into_owned() }
}
