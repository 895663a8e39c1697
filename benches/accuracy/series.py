"""Each way to keep a day of minutes in B terms, beside the best B terms that could be chosen afterwards."""

from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb
import numpy as np
from folded import Array, Folded, Point
from scipy import fft

MINUTES = 1440
TERMS = (16, 64, 256)


def haar(day: Array) -> list[float]:
    """The details, with each range cut at the greatest power of two within it."""
    if len(day) == 1:
        return []
    left, right = np.split(day, [1 << (len(day) - 1).bit_length() - 1])
    return [(left.mean() - right.mean()) * (len(left) * len(right) / len(day)) ** 0.5, *haar(left), *haar(right)]


def fourier(day: Array) -> Array:
    waves = fft.rfft(day, norm="ortho")
    waves[1:-1] *= 2**0.5
    return np.concatenate([waves.real, waves.imag])


def left_by_greatest(coefficients: Array) -> Array:
    return np.array([np.sort(coefficients**2)[:-terms].sum() for terms in TERMS])


def left_by_segments(day: Array) -> Array:
    """By dynamic programming over every cut."""
    day, places = day - day.mean(), np.arange(MINUTES + 1)
    sums, moments, squares = (
        (before := np.concatenate([[0], np.cumsum(values)])) - before[:, None] for values in (day, day * places[:-1], day**2)
    )
    counts, middles = np.maximum(places - places[:, None], 1), (places + places[:, None] - 1) / 2
    slopes = (moments - sums * middles) ** 2 * 12 / np.maximum(counts * (counts**2 - 1), 1)
    costs = np.where(places > places[:, None], np.maximum(squares - sums**2 / counts - slopes, 0), np.inf)
    best = [costs[0]]
    while len(best) < max(TERMS) // 2:
        best.append((best[-1][:, None] + costs).min(axis=0))
    return np.array([best[terms // 2 - 1][-1] for terms in TERMS])


# The least squared error that each number of terms leaves.
BEST: dict[str, Callable[[Array], Array]] = {
    "haar": lambda day: left_by_greatest(np.array([day.sum() / MINUTES**0.5, *haar(day)])),
    "fourier": lambda day: left_by_greatest(fourier(day)),
    "cosine": lambda day: left_by_greatest(fft.dct(day, norm="ortho")),
    "linear": left_by_segments,
}


def compare(data: str, days: Array) -> Iterator[Point]:
    """The days are folded twice: in order, and with a tenth of their events up to six hours late."""
    random, both = np.random.default_rng(1), np.concatenate([days, days])
    trials, minutes = np.divmod(np.arange(both.size), MINUTES)
    delays = random.integers(0, 360, both.size) * (random.random(both.size) < 0.1) * (trials >= len(days))
    order = np.argsort(minutes + delays, kind="stable")
    columns = {"trial": trials[order], "second": (trials * MINUTES + minutes)[order] * 60, "x": both.ravel()[order]}
    calls = {method: [f"approx_series(x, method => '{method}', terms => {terms})" for terms in TERMS] for method in BEST}
    folded = Folded("x DOUBLE", columns, sum(calls.values(), []), "1 day", partitions=1)
    for method, least in BEST.items():
        for call, best in zip(calls[method], np.sqrt(np.mean(list(map(least, days)), axis=0) / MINUTES)):
            answers = folded.ask(call)[0]
            squares = np.mean(([[point["value"] for point in day] for day in answers] - both) ** 2, axis=1)
            stated = np.array([day[0]["error"] for day in answers]) * (1 + 1e-9)
            in_order, late = (np.sqrt(half.mean()) for half in np.split(squares, 2))
            remark = f"{in_order / best:.2f} times the best, {late / best:.2f} with late events"
            question = "Series: error against its deviation"
            yield Point(question, method, data, folded.size(call), in_order / days.std(), remark, held=list(squares <= stated**2))


def measure(is_quick: bool, files: list[Path]) -> Iterator[Point]:
    random, shape = np.random.default_rng(1), (2 if is_quick else 10, MINUTES)
    phase = np.arange(MINUTES) / MINUTES * 2 * np.pi
    smooth = 100 - 40 * np.cos(phase) + 15 * np.sin(3 * phase) + random.normal(0, 0.5, shape).cumsum(axis=1)
    yield from compare("uniform", smooth + random.uniform(-2, 2, shape))
    levels = random.lognormal(3, 1, shape)
    yield from compare("skewed", np.take_along_axis(levels, (random.random(shape) < 0.02).cumsum(axis=1), 1) + random.random(shape))
    for file in files:
        values = np.array([row[-1] for row in duckdb.read_csv(str(file)).fetchall()], float)
        yield from compare(file.stem, values[: len(values) // MINUTES * MINUTES].reshape(-1, MINUTES))
