//! Finding where one JSON value ends, and checking it on the way.

use std::borrow::Cow;

use jiter::{Jiter, JiterError, Peek};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Kind {
    /// Null, or missing.
    #[default]
    Null,
    Boolean,
    Number,
    PlainString,
    EscapedString,
    Object,
    Array,
}

/// A valid JSON value, by its place in a batch's bytes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Token {
    pub start: u32,
    pub end: u32,
    pub kind: Kind,
}

impl Token {
    /// The next value of a parser whose input begins at `base`.
    pub fn next(parser: &mut Jiter, base: usize) -> Result<Token, JiterError> {
        let peek = parser.peek()?;
        let start = parser.current_index();
        parser.known_skip(peek)?;
        let kind = match peek {
            Peek::Null => Kind::Null,
            Peek::True | Peek::False => Kind::Boolean,
            Peek::String if memchr::memchr(b'\\', parser.slice_to_current(start)).is_some() => Kind::EscapedString,
            Peek::String => Kind::PlainString,
            Peek::Object => Kind::Object,
            Peek::Array => Kind::Array,
            _ => Kind::Number,
        };
        Ok(Token { start: (base + start) as u32, end: (base + parser.current_index()) as u32, kind })
    }

    /// The value that begins exactly at `start`, if it is valid. It may run on past its record, which
    /// the caller notices. The usual values are found here, and the parser is left the rest.
    #[inline(always)]
    pub fn at(data: &[u8], start: usize) -> Option<Token> {
        let rest = &data[start..];
        let quick = match rest.first()? {
            b'"' => plain_string_length(rest).map(|length| (Kind::PlainString, length)),
            b'-' | b'0'..=b'9' => plain_number_length(rest).map(|length| (Kind::Number, length)),
            b't' if rest.starts_with(b"true") => Some((Kind::Boolean, 4)),
            b'f' if rest.starts_with(b"false") => Some((Kind::Boolean, 5)),
            b'n' if rest.starts_with(b"null") => Some((Kind::Null, 4)),
            _ => None,
        };
        match quick {
            Some((kind, length)) => Some(Token { start: start as u32, end: (start + length) as u32, kind }),
            None => Token::parsed(rest, start),
        }
    }

    #[inline(never)]
    fn parsed(rest: &[u8], start: usize) -> Option<Token> {
        Token::next(&mut Jiter::new(rest), start).ok()
    }

    #[inline]
    pub fn written<'a>(&self, data: &'a [u8]) -> &'a [u8] {
        &data[self.start as usize..self.end as usize]
    }

    /// A string's contents, or any other value as it is written; `None` for null.
    #[inline]
    pub fn text<'a>(&self, data: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        let written = self.written(data);
        match self.kind {
            Kind::Null => None,
            Kind::PlainString => Some(Cow::Borrowed(&written[1..written.len() - 1])),
            Kind::EscapedString => unescape(written).map(Cow::Owned),
            _ => Some(Cow::Borrowed(written)),
        }
    }
}

#[inline(never)]
fn unescape(written: &[u8]) -> Option<Vec<u8>> {
    Jiter::new(written).next_str().ok().map(|text| text.as_bytes().to_vec())
}

const ONES: u64 = u64::from_ne_bytes([1; 8]);
const HIGH_BITS: u64 = ONES * 0x80;

#[inline(always)]
fn word_at(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// The length, with its quotes, of a string without escapes. It looks at eight bytes at a time.
#[inline(always)]
fn plain_string_length(string: &[u8]) -> Option<usize> {
    let bytes_below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word;
    let mut at = 1;
    loop {
        let word = word_at(string, at)?;
        // Flipping this bit makes the quote 0x20, and leaves control characters below it.
        let stops = (bytes_below(word ^ (ONES * 2), 0x21) | bytes_below(word ^ (ONES * b'\\' as u64), 1)) & HIGH_BITS;
        if stops != 0 {
            at += stops.trailing_zeros() as usize / 8;
            return (string[at] == b'"').then_some(at + 1);
        }
        at += 8;
    }
}

/// The length of a number without an exponent.
#[inline(always)]
fn plain_number_length(number: &[u8]) -> Option<usize> {
    let start = usize::from(number[0] == b'-');
    let mut end = digits_end(number, start)?;
    if number[start] == b'0' && end > start + 1 {
        return None;
    }
    if number[end] == b'.' {
        end = digits_end(number, end + 1)?;
    }
    (number[end] | 0x20 != b'e').then_some(end)
}

/// Where a run of 1 to 23 digits ends.
#[inline(always)]
fn digits_end(bytes: &[u8], start: usize) -> Option<usize> {
    for at in [start, start + 8, start + 16] {
        let values = word_at(bytes, at)? ^ (ONES * b'0' as u64);
        let others = (((values & !HIGH_BITS) + ONES * (0x80 - 10)) | values) & HIGH_BITS;
        if others != 0 {
            return Some(at + others.trailing_zeros() as usize / 8).filter(|end| *end > start);
        }
    }
    None
}
