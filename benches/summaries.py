"""Times a pipeline with each summary against the plain rollup on the same events, and then a query of it."""

import argparse
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from operations import BROKERS, ROOT, timed

sys.path.append(str(Path(__file__).parent / "peers"))
from engines import classpath
from events import CACHE, Events
from workloads import SQL_TYPES

ROLLUP = "count(*), sum(amount), min(amount), max(amount)"
SCALARS = [
    "last(amount)",
    "max_by(product, amount)",
    "corr(amount, latency_ms)",
    "approx_distinct(user_id)",
    "theta_sketch(user_id)",
    "approx_top_k(product, 10)",
    "approx_top_k(product, 10, amount)",
    "approx_frequency(product, 'sku-1')",
    "approx_second_moment(product)",
    "approx_contains(user_id, 1)",
    "approx_v_optimal_histogram(latency_ms, 20)",
    "histogram(latency_ms, 0, 500, 50)",
    *(f"approx_series(amount, method => '{method}')" for method in ("haar", "fourier", "cosine", "linear")),
]
OF_ARRAYS = [
    "approx_kmeans(point, 10)",
    "approx_dbscan(point, 4, 1000, 50)",
    "approx_coreset_kmeans(point, 10, 50)",
    "approx_frequent_itemsets(items, 0.02)",
]
# Ten clusters in 8 dimensions, and baskets of five skewed items.
ARRAYS = """
    list_transform(range(8), lambda k: round(hash(user_id % 10, k) % 20 + hash(event_id, k) % 3000 / 1000, 3)) AS point,
    list_transform(range(5), lambda k: 'sku-' || floor(50000 ** (hash(k, event_id) % 9973 / 9973))::INT) AS items"""
TYPES = SQL_TYPES | {"point": "ARRAY<DOUBLE>", "items": "ARRAY<TEXT>"}


def seconds(measure: str, bucket: str, events: Events) -> tuple[float, float]:
    """To fold it, and to ask for it by city."""
    columns = ", ".join(f"{name} {kind}" for name, kind in TYPES.items() if name in f"ts city {measure}")
    with tempfile.TemporaryDirectory() as name:
        folder, pipeline = Path(name), f"bench_{uuid.uuid4().hex[:8]}"
        (folder / "pipeline.sql").write_text(f"""
            CREATE PIPELINE {pipeline};
            CREATE SOURCE sales ({columns}) WITH (topic = '{events.topic()}', event_time = 'ts');
            CREATE SUMMARY cells WITH (tilt = '1 {bucket}') AS SELECT city, {measure} FROM sales GROUP BY city;""")
        folding = timed(folder, "run", "pipeline.sql", "--until-end", "--brokers", BROKERS)
        asking = timed(folder, "query", f"SELECT city, {measure} FROM sales GROUP BY city", "--format", "json")
        timed(folder, "drop", "--pipeline", pipeline, "--yes")
        return folding, asking


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the measures that have this text")
    parser.add_argument("--buckets", nargs="+", default=["hour", "minute"], help="each is a run's one level")
    args = parser.parse_args()

    for sketch in [] if args.only else ["hll", "theta", "bloom", "kll", "items"]:
        subprocess.run(["java", "-XX:+UseParallelGC", "-cp", classpath(), "Sketches", sketch], check=True)
    sales, wide = ROOT / "benches/peers/events.sql", CACHE / "arrays.sql"
    CACHE.mkdir(parents=True, exist_ok=True)
    wide.write_text(f"SELECT *, {ARRAYS} FROM ({sales.read_text()})")
    for generator, count, measures in [(sales, 20_000_000, SCALARS), (wide, 10_000_000, OF_ARRAYS)]:
        if not (measures := [measure for measure in measures if args.only in measure]):
            continue
        events = Events(generator, count, 1, BROKERS)
        for bucket in args.buckets:
            plain = min(seconds(ROLLUP, bucket, events)[0] for _ in range(2))
            print(f"by {bucket}, the rollup folds {count / plain / 1e6:.2f} million events/s")
            for measure in measures:
                folding, asking = seconds(measure, bucket, events)
                print(f"  {measure:45} {count / folding / 1e6:.2f}, or {plain / folding:.2f} of that; a query takes {asking:.2f} s")


if __name__ == "__main__":
    main()
