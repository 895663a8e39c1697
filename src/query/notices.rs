//! What an answer's reader should know about the records behind it.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{Partial, Reading};
use crate::store::Catalog;
use crate::time::{self, EVENT_TIMES, Micros, overlap};

/// `partials` has each reading's, by partition.
pub fn of(readings: &[Reading], partials: &[Vec<Partial>], catalog: &Catalog) -> Result<Vec<String>> {
    let (mut notices, mut bad_values) = (Vec::new(), BTreeMap::<&str, u64>::new());
    for (reading, partials) in readings.iter().zip(partials) {
        let (source, build) = (&reading.summary.source, &catalog.builds[&reading.build]);
        let show = |time| time::display(time, source.spelling.zone);
        let touches = |times| reading.program.time.wants_any_of(overlap(&times, &reading.window));
        for partial in partials {
            for (field, bad) in &partial.progress.bad_values {
                let is_used = bad
                    .measures
                    .as_ref()
                    .is_none_or(|measures| measures.iter().any(|measure| reading.measures.contains(measure)));
                if is_used && touches(bad.times.clone())? {
                    *bad_values.entry(field).or_default() += bad.count;
                }
            }
        }
        let begun_late = partials.iter().map(|partial| &partial.progress).filter(|progress| progress.first_offset > 0);
        let begins = begun_late.map(|progress| progress.first_time.unwrap_or(EVENT_TIMES.end)).max();
        if let Some(begins) = begins.filter(|_| build.seam == Micros::MIN)
            && touches(EVENT_TIMES.start..begins)?
        {
            let when = if begins < EVENT_TIMES.end {
                format!("about {}", show(begins))
            } else {
                "the time of that first run".to_owned()
            };
            notices.push(format!(
                "{} was not read from its first record, so its history before {when} is incomplete",
                source.topic
            ));
        }
        if touches(EVENT_TIMES.start..build.doubtful_until)? {
            notices.push(format!(
                "events before {} may be missing: the event time was changed after the log had lost records, so the seam is an estimate",
                show(build.doubtful_until)
            ));
        }
        for hole in &build.holes {
            if touches(hole.clone())? {
                notices.push(format!(
                    "there is a gap from {} to {}: the log had lost those records by the replay",
                    show(hole.start),
                    show(hole.end)
                ));
            }
        }
    }

    let Some((reading, partials)) = readings.last().zip(partials.last()) else { return Ok(notices) };
    let topic = &reading.summary.source.topic;
    let lag: i64 =
        partials.iter().map(|partial| (partial.ledger.known_end - partial.progress.next_offset).max(0)).sum();
    if lag > 0 {
        notices.push(format!("the answer lags: up to {lag} records of {topic} have not been read yet"));
    }
    for partial in partials {
        notices.extend(partial.stalled.iter().map(|gap| format!("reading has stopped at a gap: {gap}")));
        notices.extend(
            partial.ledger.gaps.iter().map(|gap| format!("there is a gap, whose records are not counted: {gap}")),
        );
    }
    let rejected: u64 = partials.iter().map(|partial| partial.ledger.tally.rejected).sum();
    if rejected > 0 {
        notices.push(format!(
            "{rejected} of the records in {topic} could not be read and are not counted; see system.rejects"
        ));
    }
    notices.extend(bad_values.iter().map(|(field, count)| {
        format!("up to {count} of the values of {field} were bad and count as NULL; see system.rejects")
    }));
    Ok(notices)
}
