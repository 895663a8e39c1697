//! k-means over micro-clusters: the best of several runs of greedy k-means++ and Lloyd's rounds.

use std::ops::RangeInclusive;

use fastrand::Rng;

use super::micro::{MicroClusters, distance, drawn};
use super::{Cluster, listed};

pub const KS: RangeInclusive<usize> = 1..=100;
/// So many can be found in a summary of any size.
pub const FEW: usize = 10;
const RUNS: usize = 8;
const CANDIDATES: usize = 4;
const MAX_ROUNDS: usize = 30;

/// Each cluster is a union of micro-clusters, so its count and its radius are exact for the points that it has.
pub fn clusters(micros: &MicroClusters, k: usize) -> Vec<Cluster> {
    let (mut random, cost) = (Rng::with_seed(0), |run: &MicroClusters| run.iter().map(|own| own.spread).sum::<f64>());
    let runs = (0..RUNS).map(|_| settle(micros, seeds(micros, k, &mut random)));
    listed(&runs.min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap_or_default())
}

fn seeds(micros: &MicroClusters, k: usize, random: &mut Rng) -> MicroClusters {
    let (mut seeds, mut costs) = (MicroClusters::default(), Vec::from_iter(micros.iter().map(|own| own.count as f64)));
    while seeds.len() < k {
        let with = |seed: usize| {
            let own_costs = micros.iter().map(|own| own.count as f64 * distance(own.centre, micros.get(seed).centre));
            let costs =
                own_costs.zip(&costs).map(|(own, before)| if seeds.len() == 0 { own } else { own.min(*before) });
            (seed, Vec::from_iter(costs))
        };
        let candidates = (0..CANDIDATES).filter_map(|_| drawn(costs.iter().copied(), random.f64())).map(with);
        let Some(best) = candidates.min_by(|a, b| a.1.iter().sum::<f64>().total_cmp(&b.1.iter().sum())) else { break };
        seeds.push(micros.get(best.0));
        costs = best.1;
    }
    seeds
}

fn settle(micros: &MicroClusters, mut clusters: MicroClusters) -> MicroClusters {
    let mut members = Vec::new();
    for _ in 0..MAX_ROUNDS {
        let before = std::mem::replace(&mut members, vec![Vec::new(); clusters.len()]);
        for (at, micro) in micros.iter().enumerate() {
            clusters.nearest(micro.centre).into_iter().for_each(|(nearest, _)| members[nearest].push(at));
        }
        if members == before {
            break;
        }
        clusters = micros.joined(members.iter().map(|group| group.iter().copied()));
    }
    clusters
}
