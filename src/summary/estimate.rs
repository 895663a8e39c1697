//! Estimates from sampled rows, with bounds that also allow for what the sample has missed.
//!
//! A total's bounds are those of a gamma distribution with the estimate's mean and variance, and on the far
//! side with one more row in it (Fay and Feuer). So they stay honest down to no rows at all.

use super::{Question, Side};

/// A sampled value, and how many events it stands for.
#[derive(Debug, Clone, Copy)]
pub struct Observation {
    pub value: f64,
    pub weight: f64,
}

/// What is known of the events that could have been drawn, whether or not they pass the query's filter.
#[derive(Debug, Clone, Copy)]
pub struct Surroundings {
    /// How many were drawn by chance.
    drawn: f64,
    /// The most events that one row stands for.
    weight: f64,
    least: f64,
    greatest: f64,
    /// The most that one row drawn by chance adds to a sum, and takes from it.
    gain: f64,
    loss: f64,
}

impl Default for Surroundings {
    fn default() -> Surroundings {
        Surroundings {
            drawn: 0.0,
            weight: 1.0,
            least: f64::INFINITY,
            greatest: f64::NEG_INFINITY,
            gain: 0.0,
            loss: 0.0,
        }
    }
}

impl Surroundings {
    /// Takes note of a row that stands for `odds` events, or would if it were drawn.
    pub fn add(&mut self, value: Option<f64>, odds: f64) {
        if odds > 1.0 {
            (self.drawn, self.weight) = (self.drawn + 1.0, self.weight.max(odds));
        }
        value.into_iter().for_each(|value| self.allow(value, odds));
    }

    /// Takes note that events like such a row may have this value.
    pub fn allow(&mut self, value: f64, odds: f64) {
        if odds > 1.0 {
            (self.gain, self.loss) = (self.gain.max(value * odds), self.loss.max(-value * odds));
        }
        (self.least, self.greatest) = (self.least.min(value), self.greatest.max(value));
    }

    /// Whether events have been missed, and the rest show nothing of how values vary.
    pub fn is_blind(&self) -> bool {
        self.weight > 1.0 && self.least >= self.greatest
    }

    pub fn merge(self, other: &Surroundings) -> Surroundings {
        Surroundings {
            drawn: self.drawn + other.drawn,
            weight: self.weight.max(other.weight),
            least: self.least.min(other.least),
            greatest: self.greatest.max(other.greatest),
            gain: self.gain.max(other.gain),
            loss: self.loss.max(other.loss),
        }
    }

    /// The most events that the sample may have missed altogether.
    pub fn unseen_events(&self, side: Side) -> f64 {
        self.count(&[], side)
    }

    /// `None` is NULL. The question is of a count, a total, a mean or a quantile.
    pub fn answer(&self, rows: &mut [Observation], question: Question, side: Side) -> Option<f64> {
        let (is_whole, has_values) = (self.weight == 1.0, self.least <= self.greatest);
        match question {
            Question::Count => Some(self.count(rows, side)),
            _ if rows.is_empty() && (is_whole || !has_values) => None,
            Question::Total => Some(self.total(rows, 0.0, side)),
            _ if rows.is_empty() => side.pick(Some(self.least), None, Some(self.greatest)),
            Question::Quantile(rank) => Some(self.quantile(rows, rank, side)),
            _ => {
                let events: f64 = rows.iter().map(|row| row.weight).sum();
                let mean = self.total(rows, 0.0, Side::Estimate) / events;
                let doubt = self.total(rows, mean, side) - self.total(rows, mean, Side::Estimate);
                // There may be fewer events to share it.
                let events = (events * self.count(rows, Side::Lower(0.95))).sqrt().min(events);
                Some(side.pick(
                    (mean + doubt / events).max(self.least),
                    mean,
                    (mean + doubt / events).min(self.greatest),
                ))
            }
        }
    }

    fn count(&self, rows: &[Observation], side: Side) -> f64 {
        let part = Part::of(rows.iter().map(|row| (1.0, row.weight)));
        let bound = part.total + part.doubt(if self.weight > 1.0 { self.weight } else { 0.0 }, side.deviations());
        side.pick((bound + 1e-6).floor().min(part.total.round()), bound.round(), (bound - 1e-6).ceil())
    }

    /// Of the values less `centre`.
    fn total(&self, rows: &[Observation], centre: f64, side: Side) -> f64 {
        let part = |sign: f64| Part::of(rows.iter().map(|row| ((sign * (row.value - centre)).max(0.0), row.weight)));
        let (gains, losses, deviations) = (part(1.0), part(-1.0), side.deviations());
        let share = rows.iter().filter(|row| row.weight > 1.0).count() as f64 / self.drawn;
        // The row that is added is the largest there is, as far as these rows are few, or are much of the sample.
        let reach = |part: &Part, furthest: f64, of_sum: f64, shift: f64| {
            let exposure =
                if self.weight > 1.0 { share.sqrt().max(1.0 / (1.0 + part.rows_that_count())).min(1.0) } else { 0.0 };
            exposure * (self.weight * furthest).min(of_sum + self.weight * shift.max(0.0)).max(0.0)
        };
        let of_gains = gains.doubt(reach(&gains, self.greatest - centre, self.gain, -centre), deviations);
        let of_losses = losses.doubt(reach(&losses, centre - self.least, self.loss, centre), -deviations);
        gains.total - losses.total + of_gains.hypot(of_losses).copysign(deviations)
    }

    fn quantile(&self, rows: &mut [Observation], rank: f64, side: Side) -> f64 {
        rows.sort_unstable_by(|a, b| a.value.total_cmp(&b.value));
        let events: f64 = rows.iter().map(|row| row.weight).sum();
        // The share of them below the true quantile is binomial, over this many rows at least.
        let (trials, deviations) = (events / (self.weight - 1.0), side.deviations());
        let skew = (1.0 - 2.0 * rank) * (deviations * deviations - 1.0) / 6.0;
        let share = match side {
            Side::Estimate => rank,
            _ => {
                rank + deviations * (rank * (1.0 - rank) / trials).sqrt() + (skew + 1f64.copysign(deviations)) / trials
            }
        };
        let share = side.pick(share.min(rank), rank, share.max(rank));
        if side != Side::Estimate && self.weight > 1.0 && !(0.0 < share && share < 1.0) {
            return side.pick(self.least, rank, self.greatest);
        }
        let (wanted, mut so_far) = (share * events * (1.0 - 1e-12), 0.0);
        let reaches = |row: &&Observation| {
            so_far += row.weight;
            so_far >= wanted
        };
        rows.iter().find(reaches).unwrap_or(&rows[rows.len() - 1]).value
    }
}

/// A sum of values that are not negative.
#[derive(Default)]
struct Part {
    total: f64,
    variance: f64,
    /// Of the rows themselves, which is certain.
    seen: f64,
    /// The most that one row drawn by chance adds.
    largest: f64,
}

impl Part {
    fn of(rows: impl Iterator<Item = (f64, f64)>) -> Part {
        rows.fold(Part::default(), |part, (value, weight)| Part {
            total: part.total + weight * value,
            variance: part.variance + weight * (weight - 1.0) * value * value,
            seen: part.seen + value,
            largest: if weight > 1.0 { part.largest.max(weight * value) } else { part.largest },
        })
    }

    /// How many equal rows would leave the same doubt.
    fn rows_that_count(&self) -> f64 {
        if self.variance > 0.0 { (self.total - self.seen).powi(2) / self.variance } else { 0.0 }
    }

    /// How far the truth may lie from the total. Upwards it allows for a missed row of `reach`.
    fn doubt(&self, reach: f64, deviations: f64) -> f64 {
        let (unseen, missed) = (self.total - self.seen, if deviations > 0.0 { reach.max(self.largest) } else { 0.0 });
        let (mean, variance) = (unseen + missed, self.variance + missed * missed);
        if deviations == 0.0 || mean <= 0.0 {
            return 0.0;
        }
        // Wilson and Hilferty's approximation of the gamma's quantile.
        let spread = variance / (9.0 * mean * mean);
        mean * (1.0 - spread + deviations * spread.sqrt()).max(0.0).powi(3) - unseen
    }
}
