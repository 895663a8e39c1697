"""The sketches that answer with numbers. Each trial's answer is merged from two hours of two partitions."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations, product
from typing import Any

import numpy as np
from folded import Array, Folded, Point

KEYS = 100_000
SOUGHT = range(1, 6)
HALVES = ["FILTER (WHERE ts < '1970-01-01 01:00')", "FILTER (WHERE ts >= '1970-01-01 01:00')"]
SIZES: dict[str, list[float]] = {
    "hll_sketch(k, {})": [8, 10, 12, 14],
    "theta_sketch(k, {})": [6, 8, 10, 12],
    "count_min_sketch(k, width => {})": [64, 256, 1024, 4096],
    "count_sketch(k, width => {})": [128, 512, 1024, 4096],
    "approx_top_k(k, 10, counters => {})": [128, 256, 1024, 4096],
    "bloom_filter(k, {})": [5000, 10_000, 20_000],
    "approx_median(x, {})": [0.1, 0.03, 0.01, 0.003],
    "histogram(x, 0, 1000, {})": [8, 32, 128, 512],
    "approx_frequent_itemsets(items, 0.02, baskets => {})": [256, 1024, 4096],
}


def within(bounds: Array, truth: Array) -> list[bool]:
    return list(((bounds[0] <= truth) & (truth <= bounds[1])).ravel())


def share_below(buckets: list[dict[str, Any]], limits: Array) -> Array:
    """With each bucket taken to be flat. The one that is open above counts as its lower end."""
    shares = np.zeros(len(limits))
    for bucket in filter(lambda bucket: bucket["count"], buckets):
        width = max((bucket["high"] or bucket["low"]) - bucket["low"], 1e-12)
        shares += bucket["count"] * np.clip((limits - bucket["low"]) / width, 0, 1)
    return shares / float(sum(bucket["count"] for bucket in buckets))


class Trials:
    def __init__(self, data: str, trials: int, events: int) -> None:
        random, shape, self.data, self.events = np.random.default_rng(1), (trials, events), data, events
        is_skewed = data == "skewed"
        ranks = (KEYS ** random.random(shape)).astype(int) if is_skewed else random.integers(1, KEYS, shape)
        # All but the sought keys differ from trial to trial, and so do their hashes.
        self.keys = np.where(ranks < SOUGHT.stop, ranks, ranks + KEYS * np.arange(trials)[:, None])
        self.x = random.lognormal(3, 1, shape) if is_skewed else random.uniform(0, 1000, shape)
        self.items = (200 ** random.random((*shape, 4))).astype(int) if is_skewed else random.integers(0, 20, (*shape, 4))
        self.counts = [Counter(keys) for keys in self.keys.tolist()]
        self.halves = [(Counter(keys[: events // 2]), Counter(keys[events // 2 :])) for keys in self.keys.tolist()]
        columns = {
            "trial": np.repeat(np.arange(trials), events),
            "second": np.tile(np.arange(events) * 7200 // events, trials),
            "k": self.keys.ravel(),
            "x": self.x.ravel(),
            "items": self.items.reshape(-1, 4).tolist(),
        }
        measures = [measure.format(size) for measure, sizes in SIZES.items() for size in sizes]
        self.folded = Folded("k BIGINT, x DOUBLE, items ARRAY<INT>", columns, measures, "1 hour", partitions=2)

    def sized(self, measure: str) -> Iterator[tuple[float, str, float]]:
        """Each of its parameter's values, the call with that, and its bytes."""
        return ((size, measure.format(size), self.folded.size(measure.format(size))) for size in SIZES[measure])

    def bounded(self, question: str, summary: str, size: float, calls: list[str], truth: Any, unit: Any = None) -> Point:
        """Its error is the root mean square, in `unit`s or relative to the truth."""
        *bounds, estimates = (
            np.array(self.folded.ask(*map(side.format, calls))) for side in ("lower_bound({})", "upper_bound({})", "{}")
        )
        error = np.sqrt(np.mean(((estimates - truth) / (unit or truth)) ** 2))
        return Point(question, summary, self.data, size, error, held=within(np.array(bounds), np.array(truth)))

    def distinct(self) -> Iterator[Point]:
        question, truth = "Distinct values: relative error", [len(counts) for counts in self.counts]
        for precision, _, size in self.sized("hll_sketch(k, {})"):
            yield self.bounded(question, "approx_distinct", size, [f"approx_distinct(k, {precision})"], truth)
        both = [len(a.keys() & b.keys()) for a, b in self.halves]
        for _, call, size in self.sized("theta_sketch(k, {})"):
            yield self.bounded(question, "theta_sketch", size, [f"approx_theta_count({call})"], truth)
            overlap = f"approx_theta_count(theta_intersection({call} {HALVES[0]}, {call} {HALVES[1]}))"
            yield self.bounded(question, "theta_intersection", size, [overlap], both)

    def frequencies(self) -> Iterator[Point]:
        question, truth = "Frequency: error as a share of all events", [[own[key] for own in self.counts] for key in SOUGHT]
        for name, measure in [("approx_frequency", "count_min_sketch"), ("approx_signed_frequency", "count_sketch")]:
            for width, _, size in self.sized(measure + "(k, width => {})"):
                calls = [f"{name}(k, {key}, width => {width})" for key in SOUGHT]
                yield self.bounded(question, name, size, calls, truth, self.events)
        for _, call, size in self.sized("approx_top_k(k, 10, counters => {})"):
            tops = zip(self.folded.ask(call)[0], self.counts)
            rows = np.array([[row["lower"], row["upper"], row["count"], own[row["value"]]] for top, own in tops for row in top]).T
            error = np.sqrt(np.mean((rows[2] - rows[3]) ** 2)) / self.events
            yield Point(question, "approx_top_k", self.data, size, error, held=within(rows[:2], rows[3]))

    def moments(self) -> Iterator[Point]:
        question = "Join size: relative error"
        squares = [sum(count * count for count in counts.values()) for counts in self.counts]
        products = [sum(count * b[key] for key, count in a.items()) for a, b in self.halves]
        for width, call, size in self.sized("count_sketch(k, width => {})"):
            yield self.bounded(question, "approx_second_moment", size, [f"approx_second_moment(k, width => {width})"], squares)
            inner = f"approx_inner_product({call} {HALVES[0]}, {call} {HALVES[1]})"
            yield self.bounded(question, "approx_inner_product", size, [inner], products)

    def membership(self) -> Iterator[Point]:
        for capacity, _, size in self.sized("bloom_filter(k, {})"):
            wrong = np.array(self.folded.ask(*(f"approx_contains(k, -{absent}, {capacity})" for absent in range(1, 101))))
            stated = np.mean(self.folded.ask(f"bloom_false_positive_rate(k, {capacity})"))
            is_off = abs(wrong.mean() - stated) > 4 * (stated / wrong.size) ** 0.5 + 1 / wrong.size
            remark, failure = f"it states {stated:.2g}", "it errs at another rate than it states" * bool(is_off)
            yield Point("Membership: false positives", "approx_contains", self.data, size, wrong.mean(), remark, failure)

    def distributions(self) -> Iterator[Point]:
        p99 = np.quantile(self.x, 0.99, axis=1, method="inverted_cdf").tolist()
        for error, _, size in self.sized("approx_median(x, {})"):
            yield self.bounded("Quantiles: relative error", "approx_quantile", size, [f"approx_quantile(x, 0.99, {error})"], p99)
            share = (self.x <= 100).mean(axis=1).tolist()
            yield self.bounded("Quantiles: relative error", "approx_cdf", size, [f"approx_cdf(x, 100, {error})"], share)
        # These are read from the one sketch, so it is the answer's bytes that count.
        for shape, bins in product(("equi_depth", "v_optimal", "end_biased", "compressed"), (8, 32, 128)):
            yield self.histogram(shape, 24 * bins, f"approx_{shape}_histogram(x, {bins}, 0.01)")
        yield from (self.histogram("equi_width", size, call) for _, call, size in self.sized("histogram(x, 0, 1000, {})"))

    def histogram(self, summary: str, size: float, call: str) -> Point:
        ranks = np.linspace(0, 1, 1001)
        gaps = [abs(share_below(own, np.quantile(x, ranks)) - ranks).max() for own, x in zip(self.folded.ask(call)[0], self.x)]
        return Point("Histograms: worst error in rank", summary, self.data, size, float(np.mean(gaps)))

    def itemsets(self) -> Iterator[Point]:
        truths = [
            Counter(items for basket in baskets for size in (1, 2, 3) for items in combinations(sorted(set(basket)), size))
            for baskets in self.items.tolist()
        ]
        for _, call, size in self.sized("approx_frequent_itemsets(items, 0.02, baskets => {})"):
            found = [(row, truth[tuple(sorted(row["items"]))]) for own, truth in zip(self.folded.ask(call)[0], truths) for row in own]
            rows = np.array([[row["lower"], row["upper"], row["count"], truth] for row, truth in found]).T
            error = np.sqrt(np.mean((rows[2] - rows[3]) ** 2)) / self.events
            yield Point("Itemsets: error in support", "approx_frequent_itemsets", self.data, size, error, held=within(rows[:2], rows[3]))


def measure(is_quick: bool) -> Iterator[Point]:
    for data in ("uniform", "skewed"):
        trials = Trials(data, 10 if is_quick else 100, 20_000)
        for part in (trials.distinct, trials.frequencies, trials.moments, trials.membership, trials.distributions, trials.itemsets):
            yield from part()
