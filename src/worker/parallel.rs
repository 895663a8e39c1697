//! Sharing a query's partitions out over the cores.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::sql::query_thread;

/// Finding out reads files.
pub(super) static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

/// The results are in the order of `items`.
pub(super) fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let take_turns = || {
        std::iter::from_fn(|| Some(next.fetch_add(1, Relaxed)))
            .map_while(|at| Some((at, work(items.get(at)?))))
            .collect::<Vec<_>>()
    };
    let mut results = std::thread::scope(|scope| {
        let spawn = |_| {
            let (thread, work) = query_thread(take_turns);
            thread.spawn_scoped(scope, work).ok()
        };
        let helpers: Vec<_> = (1..(*CORES).min(items.len())).filter_map(spawn).collect();
        let mut results = take_turns();
        results.extend(
            helpers
                .into_iter()
                .flat_map(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
        );
        results
    });
    results.sort_by_key(|(at, _)| *at);
    results.into_iter().map(|(_, result)| result).collect()
}
