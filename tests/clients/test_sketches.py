"""Exported sketches, as Apache DataSketches' Java library reads them."""

from pathlib import Path

import java
import pytest
from shop import Shop

SKETCHES = """hll_sketch(v), theta_sketch(v), bloom_filter(v, 100000), count_min_sketch(v, width => {0}),
    count_min_sketch(v, width => {0}) FILTER (WHERE n < 0), tdigest_sketch(n), approx_distinct(v),
    approx_theta_count(theta_sketch(v))"""


def test_java_reads_and_merges_them(shop: Shop, tmp_path: Path) -> None:
    lines, expected = [], []
    with shop.connect() as connection:
        for kind, value, width in [("long", "n", 1024), ("text", "repeat('é', n % 23) || n", 1000)]:
            for count in [0, 2, 200, 60_000]:
                # Half of them are among Java's.
                ours, javas = (
                    f"SELECT n, {value} AS v FROM (SELECT unnest(range({first}, {first + count})) AS n)"
                    for first in (count // 2, 0)
                )
                [(*images, hll, theta)] = connection.execute(f"SELECT {SKETCHES.format(width)} FROM ({ours})").fetchall()
                lines.append(" ".join([kind, str(count), *(image.hex() for image in images)]))
                sought = count // 2 if kind == "long" else f"'{'é' * (count // 2 % 23)}{count // 2}'"
                of_both = f"SELECT approx_frequency(v, {sought}, width => {width}) FROM ({ours} UNION ALL {javas})"
                [(frequency,)] = connection.execute(of_both).fetchall()
                merged = [pytest.approx(share * count, rel=0.06) for share in (1.5, 1.5, 0.5)]
                quantiles = [pytest.approx(share * count, rel=0.012, abs=1) for share in (1.4, 0.75)]
                in_both = pytest.approx(count // 2, rel=0.005)
                expected.append([pytest.approx(hll, abs=1), theta, *merged, in_both, frequency, *quantiles])
    assert [list(map(int, line.split())) for line in java.run("ReadSketches", tmp_path, stdin="\n".join(lines))] == expected
