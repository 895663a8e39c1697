//! Instants, buckets and tilts.

mod bucket;
mod parse;
mod tilt;

use std::ops::Range;

pub use bucket::Width;
use chrono::{DateTime, Offset, SecondsFormat, TimeZone, Utc};
pub use chrono_tz::Tz as Zone;
pub use parse::TimeParser;
pub use tilt::{Level, Tilt};

/// Microseconds since 1970-01-01 UTC, or a length of time in microseconds.
pub type Micros = i64;

pub const SECOND: Micros = 1_000_000;
pub const MINUTE: Micros = 60 * SECOND;
pub const HOUR: Micros = 60 * MINUTE;
pub const DAY: Micros = 24 * HOUR;

/// Widening it to take in other times gives exactly those.
pub const NEVER: Range<Micros> = Range { start: Micros::MAX, end: Micros::MIN };
/// The years 1700 to 2199. SQL's time functions count nanoseconds, and break soon beyond these.
pub const EVENT_TIMES: Range<Micros> = -8_520_336_000 * SECOND..7_258_118_400 * SECOND;

pub fn overlap(a: &Range<Micros>, b: &Range<Micros>) -> Range<Micros> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The wall clock. Only the rim of the program reads it; the folds are handed their time.
pub fn now() -> Micros {
    Utc::now().timestamp_micros()
}

/// RFC 3339 in `zone`, which is also a valid SQL literal.
pub fn display(time: Micros, zone: Zone) -> String {
    utc(time).with_timezone(&zone).to_rfc3339_opts(SecondsFormat::AutoSi, true)
}

fn utc(time: Micros) -> DateTime<Utc> {
    DateTime::from_timestamp_micros(time).unwrap_or(if time < 0 {
        DateTime::<Utc>::MIN_UTC
    } else {
        DateTime::<Utc>::MAX_UTC
    })
}

/// How far `zone`'s clocks are ahead of UTC at `time`.
fn offset(zone: Zone, time: Micros) -> Micros {
    if zone == Zone::UTC {
        return 0;
    }
    Micros::from(zone.offset_from_utc_datetime(&utc(time).naive_utc()).fix().local_minus_utc()) * SECOND
}

/// The instant at which `zone`'s clocks show `local`: the first if they show it twice, and by the
/// offset before the change if they skip it.
pub fn from_local(zone: Zone, local: Micros) -> Micros {
    if zone == Zone::UTC {
        return local;
    }
    match zone.from_local_datetime(&utc(local).naive_utc()).earliest() {
        Some(instant) => instant.timestamp_micros(),
        None => local - offset(zone, local - DAY),
    }
}
