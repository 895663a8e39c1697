//! Straight segments, each fitted by least squares and kept as two terms: its first point and its last.
//!
//! Neighbours are joined from the bottom up, the cheapest first, and each cut then moves to its best place.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Method, Term};

const REFINEMENTS: usize = 2;

pub const METHOD: Method = Method {
    name: "linear",
    compress: |values, terms| {
        let sums = Sums::of(values);
        let mut cuts = sums.join_down_to(terms / 2);
        for at in (0..REFINEMENTS).flat_map(|_| 1..cuts.len() - 1).collect::<Vec<_>>() {
            let (from, to) = (cuts[at - 1], cuts[at + 1]);
            let gains = (from + 1..to).map(|cut| (sums.explained(from, cut) + sums.explained(cut, to), cut));
            cuts[at] = gains.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(cuts[at], |(_, cut)| cut);
        }
        cuts.windows(2).flat_map(|ends| sums.segment(ends[0], ends[1])).collect()
    },
    expand: |terms, _| {
        let line = |&[(first, start), (last, end)]: &[Term; 2]| {
            let slope = (end - start) / f64::from((last - first).max(1));
            (0..=last - first).map(move |step| start + slope * f64::from(step))
        };
        terms.as_chunks().0.iter().flat_map(line).collect()
    },
};

/// Running sums of the values less their mean, and of those times their places.
struct Sums {
    mean: f64,
    before: Vec<(f64, f64)>,
}

impl Sums {
    fn of(values: &[f64]) -> Sums {
        let (mean, mut before) = (values.iter().sum::<f64>() / values.len() as f64, vec![(0.0, 0.0)]);
        for (place, value) in values.iter().enumerate() {
            before.push((before[place].0 + (value - mean), before[place].1 + (value - mean) * place as f64));
        }
        Sums { mean, before }
    }

    /// The best line's height at the middle and its slope, and the sum of squares that it accounts for.
    #[inline]
    fn fit(&self, from: usize, to: usize) -> (f64, f64, f64) {
        let (count, sum) = ((to - from) as f64, self.before[to].0 - self.before[from].0);
        let moment = self.before[to].1 - self.before[from].1 - sum * (from + to - 1) as f64 / 2.0;
        let (height, slope) =
            (sum / count, if count > 1.0 { 12.0 * moment / (count * (count * count - 1.0)) } else { 0.0 });
        (height, slope, height * sum + slope * moment)
    }

    #[inline]
    fn explained(&self, from: usize, to: usize) -> f64 {
        self.fit(from, to).2
    }

    fn segment(&self, from: usize, to: usize) -> [Term; 2] {
        let (height, slope, _) = self.fit(from, to);
        let rise = slope * (to - from - 1) as f64 / 2.0;
        [(from as u32, self.mean + height - rise), (to as u32 - 1, self.mean + height + rise)]
    }

    /// The cuts, with both ends.
    fn join_down_to(&self, segments: usize) -> Vec<usize> {
        let length = self.before.len() - 1;
        // Two values always lie on a line.
        let places = Vec::from_iter((0..length).step_by(2).chain([length]));
        let last = places.len() - 1;
        let mut neighbours = Vec::from_iter((0..=last).map(|cut| Some((cut.saturating_sub(1), cut + 1))));
        let removal = |cut: usize, (before, after): (usize, usize)| {
            let [from, at, to] = [before, cut, after].map(|cut| places[cut]);
            let loss = self.explained(from, at) + self.explained(at, to) - self.explained(from, to);
            // The bits of floats that are not negative rise as the floats do.
            Reverse((loss.max(0.0).abs().to_bits(), cut as u32, before as u32, after as u32))
        };
        let mut removals = BinaryHeap::from_iter((1..last).map(|cut| removal(cut, (cut - 1, cut + 1))));
        let mut count = last;
        while count > segments
            && let Some(Reverse((_, cut, before, after))) = removals.pop()
        {
            let (before, after) = (before as usize, after as usize);
            if neighbours[cut as usize].take_if(|now| *now == (before, after)).is_none() {
                continue;
            }
            count -= 1;
            neighbours[before] = neighbours[before].map(|(further, _)| (further, after));
            neighbours[after] = neighbours[after].map(|(_, further)| (before, further));
            let inner = [before, after].into_iter().filter(|cut| (1..last).contains(cut));
            removals.extend(inner.filter_map(|cut| Some(removal(cut, neighbours[cut]?))));
        }
        places.into_iter().zip(neighbours).filter_map(|(place, neighbours)| neighbours.map(|_| place)).collect()
    }
}
