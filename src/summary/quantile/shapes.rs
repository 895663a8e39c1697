//! Ranks and histograms, read from a distribution's atoms: its values while it lists them, and then its sketch's bins.
//!
//! No bucket cuts an atom, so each bucket's count is exact for the range that it states.

use anyhow::Result;
use datafusion::arrow::array::{ArrayRef, BooleanArray};

use crate::summary::{Side, answers};

/// Finding the best cuts takes the square of this.
const MAX_OPTIMISED_ATOMS: usize = 512;

/// How many values lie from `low` to `high`, both included.
#[derive(Clone, Copy)]
pub struct Bucket {
    pub low: f64,
    pub high: f64,
    pub count: u64,
    /// Whether it is an atom that has been taken out of the buckets around it.
    pub is_apart: bool,
}

pub type Shape = fn(Vec<Bucket>, usize) -> Vec<Bucket>;

fn total(atoms: &[Bucket]) -> u64 {
    atoms.iter().map(|atom| atom.count).sum()
}

fn joined(atoms: &[Bucket]) -> Bucket {
    Bucket { low: atoms[0].low, high: atoms[atoms.len() - 1].high, count: total(atoms), is_apart: false }
}

/// How many values are at most `value`. The bounds are certain.
pub fn rank(atoms: &[Bucket], value: f64, side: Side) -> u64 {
    let (below, rest) = atoms.split_at(atoms.partition_point(|atom| atom.high <= value));
    let Some(cut) = rest.first().filter(|atom| atom.low <= value) else { return total(below) };
    // An atom without neighbours is most likely one value, such as a small integer, and the one that is asked for.
    let has_neighbour = below.last().is_some_and(|before| before.high.next_up() >= cut.low)
        || rest.get(1).is_some_and(|after| cut.high.next_up() >= after.low);
    let share = if has_neighbour { (value - cut.low) / (cut.high - cut.low) } else { 1.0 };
    total(below) + side.pick(0, (cut.count as f64 * share).round() as u64, cut.count)
}

pub fn equi_depth(atoms: Vec<Bucket>, bins: usize) -> Vec<Bucket> {
    let (mut buckets, mut rest) = (Vec::new(), &atoms[..]);
    while !rest.is_empty() {
        // A heavy atom overfills its bucket, and the others share what is left.
        let (wanted, mut taken) = (total(rest) as f64 / (bins - buckets.len()) as f64, 0.0);
        let fits = |atom: &&Bucket| {
            taken += atom.count as f64;
            taken - atom.count as f64 / 2.0 <= wanted
        };
        let (bucket, later) = rest.split_at(rest.iter().take_while(fits).count().max(1));
        buckets.push(joined(bucket));
        rest = later;
    }
    buckets
}

/// The first `apart` atoms stand alone, and the others share the remaining bins by depth.
fn set_apart(mut atoms: Vec<Bucket>, apart: usize, bins: usize) -> Vec<Bucket> {
    let mut others = atoms.split_off(apart);
    others.sort_by(|a, b| a.low.total_cmp(&b.low));
    atoms.iter_mut().for_each(|atom| atom.is_apart = true);
    atoms.extend(equi_depth(others, bins - apart));
    atoms.sort_by(|a, b| a.low.total_cmp(&b.low));
    atoms
}

/// Atoms that would fill a bucket stand alone.
pub fn compressed(mut atoms: Vec<Bucket>, bins: usize) -> Vec<Bucket> {
    atoms.sort_by_key(|atom| std::cmp::Reverse(atom.count));
    let depth = total(&atoms) as f64 / bins as f64;
    let apart = atoms.iter().take(bins - 1).take_while(|atom| atom.count as f64 > depth).count();
    set_apart(atoms, apart, bins)
}

/// The most and the least frequent atoms stand alone, so that those in the one other bucket are most alike.
pub fn end_biased(mut atoms: Vec<Bucket>, bins: usize) -> Vec<Bucket> {
    atoms.sort_by_key(|atom| atom.count);
    let apart = (bins - 1).min(atoms.len());
    let unevenness = |rarest: &usize| {
        let rest = &atoms[*rarest..][..atoms.len() - apart];
        let mean = total(rest) as f64 / rest.len() as f64;
        rest.iter().map(|atom| (atom.count as f64 - mean).powi(2)).sum::<f64>()
    };
    let rarest = (0..=apart).min_by(|a, b| unevenness(a).total_cmp(&unevenness(b))).unwrap_or(0);
    atoms.rotate_right(apart - rarest);
    set_apart(atoms, apart, bins)
}

/// The cuts that leave the least squared error in the density, when each bucket is taken to be flat.
pub fn v_optimal(atoms: Vec<Bucket>, bins: usize) -> Vec<Bucket> {
    let atoms: Vec<_> = atoms.chunks(atoms.len().div_ceil(MAX_OPTIMISED_ATOMS).max(1)).map(joined).collect();
    let count = atoms.len();
    if count <= bins {
        return atoms;
    }
    // Each atom stands for the range up to halfway to its neighbours.
    let middle = |at: usize| atoms[at].low.midpoint(atoms[at].high);
    let mut edges = Vec::from_iter((0..=count).map(|at| middle(at.max(1) - 1).midpoint(middle(at.min(count - 1)))));
    (edges[0], edges[count]) = (2.0 * edges[0] - edges[1], 2.0 * edges[count] - edges[count - 1]);
    let mut below = vec![0.0];
    atoms.iter().for_each(|atom| below.push(below[below.len() - 1] + atom.count as f64));
    // The error is the same for all cuts but for this term, which it subtracts.
    let gain =
        |from: usize, to: usize| (below[to] - below[from]).powi(2) / (edges[to] - edges[from]).max(f64::MIN_POSITIVE);
    let mut best = vec![Vec::from_iter((0..=count).map(|to| (gain(0, to), 0)))];
    for bucket in 1..bins {
        let last_cut = |to| {
            (bucket..to)
                .map(|from| (best[bucket - 1][from].0 + gain(from, to), from))
                .max_by(|a, b| a.0.total_cmp(&b.0))
        };
        best.push((0..=count).map(|to| last_cut(to).unwrap_or_default()).collect());
    }
    let (mut buckets, mut to) = (Vec::new(), count);
    for cuts in best.iter().rev() {
        buckets.push(joined(&atoms[cuts[to].1..to]));
        to = cuts[to].1;
    }
    buckets.reverse();
    buckets
}

pub fn answer(histograms: &[Vec<Bucket>], sets_apart: bool) -> Result<ArrayRef> {
    let buckets = || histograms.iter().flatten();
    let mut columns = vec![
        ("low", answers::floats(buckets().map(|bucket| Some(bucket.low)))),
        ("high", answers::floats(buckets().map(|bucket| Some(bucket.high)))),
        ("count", answers::counts(buckets().map(|bucket| bucket.count))),
    ];
    if sets_apart {
        columns.push(("apart", std::sync::Arc::new(buckets().map(|own| Some(own.is_apart)).collect::<BooleanArray>())));
    }
    answers::tables(histograms, columns)
}
