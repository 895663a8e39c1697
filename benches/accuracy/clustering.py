"""The clusterings beside scikit-learn's on all the points. Each answer is merged from four hours of two partitions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from folded import Array, Folded, Point
from sklearn import datasets, metrics
from sklearn.cluster import DBSCAN, KMeans

ALLOWED_NMI_GAP = 0.05


def scores(classes: Array, labels: Array) -> tuple[float, str]:
    purity = metrics.cluster.contingency_matrix(classes, labels).max(axis=0).sum() / len(classes)
    nmi = metrics.normalized_mutual_info_score(classes, labels)
    return nmi, f"purity {purity:.3f}, NMI {nmi:.3f}, Rand {metrics.rand_score(classes, labels):.3f}"


def labels_of(points: Array, clusters: list[dict[str, Any]], reach: float) -> Array:
    """Each point gets the label of the nearest centre, or -1 as an outlier."""
    clusters = [cluster for cluster in clusters if cluster["centre"]]
    nearest, distances = metrics.pairwise_distances_argmin_min(points, np.array([cluster["centre"] for cluster in clusters]))
    labels = np.array([cluster.get("cluster", at) or -1 for at, cluster in enumerate(clusters, 1)])
    return np.where(distances <= reach, labels[nearest], -1)


def compare(data: str, points: Array, classes: Array, batch: Array, calls: list[str], reach: float = np.inf) -> Iterator[Point]:
    """Each call has a place for its size, where NULL is the default."""
    columns = {"trial": np.zeros(len(points), int), "second": np.arange(len(points)) * 14400 // len(points), "p": points.tolist()}
    sized = [(call.format(size), size == "NULL") for call in calls for size in ([24, "NULL", 400] if reach == np.inf else ["NULL", 400, 1000])]
    folded = Folded("p ARRAY<DOUBLE>", columns, [call for call, _ in sized], "1 hour", partitions=2)
    best, of_batch = scores(classes, batch)
    for call, is_default in sized:
        nmi, own = scores(classes, labels_of(points, folded.ask(call)[0][0], reach))
        remark = f"{own}; batch: {of_batch}" if is_default else own
        failure = "it is too far from the batch algorithm" * (is_default and nmi < best - ALLOWED_NMI_GAP)
        yield Point("Clusters: 1 − NMI", call.split("(")[0], data, folded.size(call), 1 - nmi, remark, failure)


def measure(is_quick: bool) -> Iterator[Point]:
    count = 5000 if is_quick else 50_000

    def blobs(weights: Array, seed: int) -> tuple[Array, Array]:
        sizes = (count * weights / weights.sum()).astype(int)
        points, classes = datasets.make_blobs(sizes, 8, cluster_std=3.5, random_state=seed)
        return points, classes

    points, classes = blobs(np.ones(10), 3)
    drift = np.argsort(classes + np.random.default_rng(1).normal(0, 1, len(classes)))
    for data, (points, classes) in {
        "uniform": blobs(np.ones(10), 1),
        "skewed": blobs(0.7 ** np.arange(10), 2),
        "drifting": (points[drift], classes[drift]),
        "digits": datasets.load_digits(return_X_y=True),
    }.items():
        batch = KMeans(10, n_init=10, random_state=1).fit_predict(points)
        calls = ["approx_kmeans(p, 10, {})", "approx_coreset_kmeans(p, 10, {})"]
        yield from compare(data, points, classes, batch, calls)

    for data, radius, (points, classes) in [
        ("moons", 0.1, datasets.make_moons(count, noise=0.05, random_state=1)),
        ("rings", 0.1, datasets.make_circles(count, noise=0.04, factor=0.4, random_state=1)),
    ]:
        random, least = np.random.default_rng(1), count // 250
        is_noise = random.random(count) < 0.02
        points[is_noise], classes[is_noise] = random.uniform(-2, 3, (is_noise.sum(), 2)), -1
        batch = DBSCAN(radius, min_samples=least).fit_predict(points)
        yield from compare(data, points, classes, batch, [f"approx_dbscan(p, {radius}, {least}, {{}})"], 2 * radius)
