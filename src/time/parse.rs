//! Times written as text.

use anyhow::{Context, Result};
use chrono::format::{Item, Parsed, StrftimeItems};
use chrono::{NaiveDate, NaiveTime};

use super::{HOUR, MINUTE, Micros, SECOND, Zone, from_local};

/// The length of `2024-03-01T12:00`.
const MINUTE_LENGTH: usize = 16;

/// Reads RFC 3339 and SQL's spellings, or one strftime format.
#[derive(Debug, Clone)]
pub struct TimeParser {
    zone: Zone,
    format: Option<Vec<Item<'static>>>,
    /// Neighbouring events nearly always share their minute: its text, and its local time.
    last_minute: Option<([u8; MINUTE_LENGTH], Micros)>,
}

impl TimeParser {
    pub fn standard(zone: Zone) -> TimeParser {
        TimeParser { zone, format: None, last_minute: None }
    }

    pub fn with_format(zone: Zone, format: &str) -> Result<TimeParser> {
        let items = StrftimeItems::new(format).parse_to_owned().ok();
        let items = items.with_context(|| format!("'{format}' is not a strftime format, such as '%d/%m/%Y %H:%M'"))?;
        Ok(TimeParser { format: Some(items), ..TimeParser::standard(zone) })
    }

    #[inline]
    pub fn parse(&mut self, text: &[u8]) -> Option<Micros> {
        if let Some(items) = &self.format {
            return parse_formatted(str::from_utf8(text).ok()?, items, self.zone);
        }
        let (minute, mut rest) = match (self.last_minute, text.split_first_chunk()) {
            (Some((known, minute)), Some((head, rest))) if known == *head => (minute, Cursor(rest)),
            _ => {
                let mut cursor = Cursor(text);
                let minute = cursor.date_and_minute()?;
                if text.len() - cursor.0.len() == MINUTE_LENGTH {
                    self.last_minute = text.first_chunk().map(|head| (*head, minute));
                }
                (minute, cursor)
            }
        };
        let local = minute + rest.seconds()?;
        match rest.0 {
            b"Z" => Some(local),
            b"" => Some(from_local(self.zone, local)),
            _ => Some(local - rest.offset()?),
        }
    }
}

fn parse_formatted(text: &str, items: &[Item], zone: Zone) -> Option<Micros> {
    let mut parsed = Parsed::new();
    chrono::format::parse(&mut parsed, text, items.iter()).ok()?;
    if parsed.timestamp().is_some() {
        return Some(parsed.to_naive_datetime_with_offset(0).ok()?.and_utc().timestamp_micros());
    }
    // A format may stop at the month, the day or the hour.
    if parsed.month().is_some() && parsed.day().is_none() {
        parsed.set_day(1).ok()?;
    }
    if parsed.hour_mod_12().is_none() {
        parsed.set_hour(0).ok()?;
    }
    if parsed.minute().is_none() {
        parsed.set_minute(0).ok()?;
    }
    let local = parsed.to_naive_datetime_with_offset(0).ok()?.and_utc().timestamp_micros();
    Some(match parsed.offset() {
        Some(seconds) => local - Micros::from(seconds) * SECOND,
        None => from_local(zone, local),
    })
}

struct Cursor<'a>(&'a [u8]);

impl Cursor<'_> {
    #[inline]
    fn take(&mut self, any_of: &[u8]) -> Option<u8> {
        let (first, rest) = self.0.split_first().filter(|(first, _)| any_of.contains(first))?;
        self.0 = rest;
        Some(*first)
    }

    #[inline]
    fn number(&mut self, min_digits: usize, max_digits: usize) -> Option<i64> {
        let length = self.0.iter().take(max_digits).take_while(|byte| byte.is_ascii_digit()).count();
        let (digits, rest) = self.0.split_at(length);
        self.0 = rest;
        (length >= min_digits).then(|| digits.iter().fold(0, |value, digit| value * 10 + i64::from(digit - b'0')))
    }

    fn date_and_minute(&mut self) -> Option<Micros> {
        let year = self.number(4, 4)?;
        let separator = self.take(b"-/")?;
        let month = self.number(1, 2)?;
        self.take(&[separator])?;
        let date = NaiveDate::from_ymd_opt(year as i32, month as u32, self.number(1, 2)? as u32)?;
        let midnight = date.and_time(NaiveTime::MIN).and_utc().timestamp_micros();
        if self.0.is_empty() {
            return Some(midnight);
        }
        self.take(b"Tt ")?;
        let hour = self.number(1, 2).filter(|hour| *hour < 24)?;
        self.take(b":")?;
        let minute = self.number(2, 2).filter(|minute| *minute < 60)?;
        Some(midnight + hour * HOUR + minute * MINUTE)
    }

    #[inline]
    fn seconds(&mut self) -> Option<Micros> {
        if self.take(b":").is_none() {
            return Some(0);
        }
        let mut micros = self.number(2, 2).filter(|second| *second <= 60)? * SECOND;
        if self.take(b".,").is_some() {
            let before = self.0.len();
            let fraction = self.number(1, 6)?;
            micros += fraction * [0, 100_000, 10_000, 1_000, 100, 10, 1][before - self.0.len()];
            self.number(0, 6);
        }
        // A leap second stays in its own minute.
        Some(micros.min(MINUTE - 1))
    }

    fn offset(&mut self) -> Option<Micros> {
        self.take(b" ");
        if [&b"Z"[..], b"UTC", b"GMT"].iter().any(|name| self.0.eq_ignore_ascii_case(name)) {
            return Some(0);
        }
        let sign = if self.take(b"+-")? == b'-' { -1 } else { 1 };
        let mut offset = self.number(2, 2).filter(|hours| *hours < 24)? * HOUR;
        if !self.0.is_empty() {
            self.take(b":");
            offset += self.number(2, 2).filter(|minutes| *minutes < 60)? * MINUTE;
        }
        self.0.is_empty().then_some(sign * offset)
    }
}
