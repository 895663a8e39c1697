//! Tilts: the resolutions at which a summary is kept, and for how long.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};

use super::{DAY, EVENT_TIMES, HOUR, MINUTE, Micros, SECOND, Width, Zone};

const MAX_LEVELS: usize = 16;
const MAX_WIDTH: Width = Width::Months(120);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Level {
    pub width: Width,
    /// How long buckets are kept; `None` is for ever.
    pub keep: Option<Width>,
}

impl Level {
    /// The start of the oldest bucket that is still kept at `time`.
    pub fn horizon(&self, time: Micros, zone: Zone) -> Micros {
        match self.keep.map(|keep| time.saturating_sub(keep.longest())) {
            Some(cutoff) if cutoff >= EVENT_TIMES.start => self.width.bucket(cutoff, zone).start,
            _ => Micros::MIN,
        }
    }
}

/// Levels from fine to coarse. Each divides the next, and is kept no longer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tilt(Vec<Level>);

impl Tilt {
    pub const DEFAULT: &str = "1 minute for 1 day, 1 hour for 90 days, 1 day";

    pub fn levels(&self) -> &[Level] {
        &self.0
    }
}

impl FromStr for Tilt {
    type Err = Error;

    fn from_str(text: &str) -> Result<Tilt> {
        let levels: Vec<Level> = text.to_lowercase().split(',').map(parse_level).collect::<Result<_>>()?;
        ensure!(levels.len() <= MAX_LEVELS, "it has {} levels, and at most {MAX_LEVELS} are allowed", levels.len());
        for pair in levels.windows(2) {
            let (fine, coarse) = (pair[0].width, pair[1].width);
            ensure!(fine.longest() < coarse.longest(), "levels go from fine to coarse, but {coarse} follows {fine}");
            ensure!(fine.divides(coarse), "each level must divide the next, and {fine} does not divide {coarse}");
            let kept = |level: Level| level.keep.map_or(Micros::MAX, Width::longest);
            ensure!(kept(pair[0]) <= kept(pair[1]), "{coarse} must be kept at least as long as {fine}");
        }
        Ok(Tilt(levels))
    }
}

impl fmt::Display for Tilt {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, level) in self.0.iter().enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { ", " }, level.width)?;
            if let Some(keep) = level.keep {
                write!(f, " for {keep}")?;
            }
        }
        Ok(())
    }
}

fn parse_level(text: &str) -> Result<Level> {
    let (width, keep) = match text.split_whitespace().collect::<Vec<_>>()[..] {
        [count, unit] | [count, unit, "for", "ever"] | [count, unit, "forever"] => (Width::of(count, unit)?, None),
        [count, unit, "for", keep_count, keep_unit] => {
            (Width::of(count, unit)?, Some(Width::of(keep_count, keep_unit)?))
        }
        _ => bail!("'{}' is not a level; write one as '1 hour' or '1 hour for 90 days'", text.trim()),
    };
    ensure!(width.longest() <= MAX_WIDTH.longest(), "a bucket can be at most {MAX_WIDTH} wide");
    if let Width::Fixed(length) = width {
        ensure!(DAY % length == 0 || length % DAY == 0, "{width} neither divides a day nor is a whole number of days");
    }
    Ok(Level { width, keep })
}

impl Width {
    /// As in `3 hours`.
    pub fn of(count: &str, unit: &str) -> Result<Width> {
        let number = count.parse::<i64>().ok().filter(|number| (1..=100_000).contains(number));
        let count = number.with_context(|| format!("'{count}' is not a whole number from 1 to 100000"))?;
        Ok(match unit.strip_suffix('s').unwrap_or(unit) {
            "second" => Width::Fixed(count * SECOND),
            "minute" => Width::Fixed(count * MINUTE),
            "hour" => Width::Fixed(count * HOUR),
            "day" => Width::Fixed(count * DAY),
            "week" => Width::Fixed(count * 7 * DAY),
            "month" => Width::Months(count),
            "quarter" => Width::Months(count * 3),
            "year" => Width::Months(count * 12),
            _ => bail!("'{unit}' is not a unit; use second, minute, hour, day, week, month, quarter or year"),
        })
    }
}
