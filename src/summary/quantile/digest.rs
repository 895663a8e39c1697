//! A distribution as Apache DataSketches' t-digest, since only its Rust library reads a DDSketch.

use anyhow::{Context, Result};

use super::shapes::Bucket;

const FAMILY: u8 = 20;
const DEFAULT_COMPRESSION: usize = 200;

pub fn image(atoms: &[Bucket]) -> Result<Vec<u8>> {
    let mut centroids = Vec::new();
    // A reader interpolates between centroids, but not next to one of a single value.
    for atom in atoms {
        let weights = [1, atom.count.saturating_sub(2), (atom.count - 1).min(1)].into_iter().filter(|own| *own > 0);
        centroids.extend(weights.map(|weight| (atom.low.midpoint(atom.high), weight)));
    }
    // A reader makes room for twice as many centroids as this.
    let compression = i16::try_from(DEFAULT_COMPRESSION.max(centroids.len().div_ceil(2))).ok();
    let [low, high] = compression.context("a t-digest cannot hold so many bins; give a larger error")?.to_le_bytes();
    let (Some(first), Some(last)) = (atoms.first(), atoms.last()) else {
        return Ok(vec![1, 1, FAMILY, low, high, 1, 0, 0]);
    };
    let count = centroids.len();
    (centroids[0].0, centroids[count - 1].0) = (first.low, last.high);
    let header = [
        u64::from_le_bytes([2, 1, FAMILY, low, high, 0, 0, 0]),
        count as u64,
        first.low.to_bits(),
        last.high.to_bits(),
    ];
    let body = centroids.into_iter().flat_map(|(mean, weight)| [mean.to_bits(), weight]);
    Ok(header.into_iter().chain(body).flat_map(u64::to_le_bytes).collect())
}
