//! JSON records to Arrow columns, in two passes: find and check each record's values, then convert a
//! column at a time. Nothing is converted until its whole record is known to be valid.

mod convert;
mod object;
mod token;

use std::ops::Range;

use anyhow::Result;
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::FieldRef;
use jiter::Jiter;

use self::convert::{Context, Converter};
use self::object::ObjectScanner;
use self::token::Token;
use super::Spelling;
use crate::log::Records;

/// A record that could not be read, or a value that could not.
#[derive(Debug, Clone, PartialEq)]
pub struct Flaw {
    pub row: usize,
    /// The column, or the path to a field in it; `None` for a whole record.
    pub field: Option<String>,
    pub reason: String,
    pub excerpt: String,
}

/// One row for each record. Tombstones and unreadable records are rows of NULLs.
pub struct Decoded {
    pub columns: Vec<ArrayRef>,
    pub flaws: Vec<Flaw>,
}

pub struct JsonDecoder {
    scanner: ObjectScanner,
    converters: Vec<Converter>,
    spelling: Spelling,
}

impl JsonDecoder {
    /// The key of a field's metadata whose presence says that its name matches in its own letter case only.
    pub const QUOTED: &str = "rekap.quoted";

    pub fn new(fields: &[FieldRef], spelling: &Spelling) -> Result<JsonDecoder> {
        let converters =
            fields.iter().map(|field| Converter::new(field, field.name(), spelling)).collect::<Result<_>>()?;
        Ok(JsonDecoder { scanner: ObjectScanner::new(fields), converters, spelling: spelling.clone() })
    }

    /// Decodes the records at `rows`, numbering them from 0.
    pub fn decode(&mut self, records: &Records, rows: Range<usize>) -> Result<Decoded> {
        let data = records.values().bytes();
        // Valid JSON starts and ends in ASCII, so no character of a valid whole can span two records.
        let is_all_utf8 = simdutf8::basic::from_utf8(data).is_ok();
        let mut tokens = self.scanner.table(rows.len());
        let mut flaws = Vec::new();
        for (row, index) in rows.enumerate().filter(|&(_, index)| !records.is_tombstone(index)) {
            let span = records.values().span(index);
            let scanned = if is_all_utf8 || simdutf8::basic::from_utf8(&data[span.clone()]).is_ok() {
                self.scanner.scan(data, span.clone(), &mut tokens, row)
            } else {
                Err("not valid UTF-8".to_owned())
            };
            if let Err(reason) = scanned {
                flaws.push(Flaw { row, field: None, reason, excerpt: super::excerpt(&data[span]) });
            }
        }
        let mut context = Context { data, spelling: &self.spelling, flaws };
        let convert =
            |(column, converter): (usize, &mut Converter)| converter.convert(tokens.column(column), &mut context);
        let columns = self.converters.iter_mut().enumerate().map(convert).collect::<Result<_>>()?;
        Ok(Decoded { columns, flaws: context.flaws })
    }
}

/// The text of a JSON object's field, in any letter case: a string's contents, or another value as
/// written. `None` if it is null or missing, or the object is broken before it.
pub fn top_level_field(object: &[u8], name: &str) -> Option<Vec<u8>> {
    let mut parser = Jiter::new(object);
    let mut is_it = object::same_ignoring_case(parser.next_object().ok()??, name);
    while !is_it {
        parser.next_skip().ok()?;
        is_it = object::same_ignoring_case(parser.next_key().ok()??, name);
    }
    let token = Token::next(&mut parser, 0).ok()?;
    token.text(object).map(|text| text.into_owned())
}
