//! A progress bar on a terminal, and a line now and then elsewhere.

use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::operator::Tally;
use crate::worker::Report;

const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: ProgressBar,
    last_line: Instant,
}

impl Progress {
    pub fn new(doing: &'static str) -> Progress {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {human_pos} of {human_len} records, {eta} left")
            .expect("a valid template");
        let bar = ProgressBar::no_length().with_style(style).with_prefix(doing).with_finish(ProgressFinish::AndClear);
        Progress { bar, last_line: Instant::now() }
    }

    pub fn report(&mut self, report: Report) {
        match report {
            Report::Note(note) => self.bar.suspend(|| super::tell(&note)),
            Report::Progress { done, total } => {
                self.bar.set_length(total);
                self.bar.set_position(done);
                if self.bar.is_hidden() && self.last_line.elapsed() >= LINE_INTERVAL {
                    self.last_line = Instant::now();
                    let left = HumanDuration(self.bar.eta());
                    tracing::info!(
                        "{}: {} of {} records, {left} left",
                        self.bar.prefix(),
                        HumanCount(done),
                        HumanCount(total)
                    );
                }
            }
        }
    }
}

/// Says what became of the records, and gives the exit code that goes with it.
pub fn conclude(tally: Tally, took: Duration) -> super::Exit {
    let outcomes = tally
        .outcomes()
        .into_iter()
        .filter(|(_, count)| *count > 0)
        .map(|(outcome, count)| format!(", {} {outcome}", HumanCount(count)));
    tracing::info!(
        "read {} records in {:.1} s{}",
        HumanCount(tally.read()),
        took.as_secs_f64(),
        outcomes.collect::<String>()
    );
    if tally.rejected + tally.bad_values == 0 {
        return super::Exit::Done;
    }
    tracing::warn!(
        "{} records were rejected and {} values were bad; see `rekap query 'SELECT * FROM system.rejects'`",
        HumanCount(tally.rejected),
        HumanCount(tally.bad_values)
    );
    super::Exit::MetBadRecords
}
