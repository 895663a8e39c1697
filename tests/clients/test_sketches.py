"""Exported sketches, as Apache DataSketches' Java library reads them."""

from pathlib import Path

import java
import pytest
from shop import Shop

SKETCHES = "hll_sketch(v), theta_sketch(v), bloom_filter(v, 100000), approx_distinct(v), approx_theta_count(theta_sketch(v))"


def test_java_reads_and_merges_them(shop: Shop, tmp_path: Path) -> None:
    lines, expected = [], []
    with shop.connect() as connection:
        for kind, value in [("long", "n"), ("text", "'é' || n")]:
            for count in [0, 2, 200, 60_000]:
                # Half of them are among Java's.
                values = f"SELECT {value} AS v FROM (SELECT unnest(range({count // 2}, {count // 2 + count})) AS n)"
                [(*images, hll, theta)] = connection.execute(f"SELECT {SKETCHES} FROM ({values})").fetchall()
                lines.append(" ".join([kind, str(count), *(image.hex() for image in images)]))
                merged = [pytest.approx(share * count, rel=0.06) for share in (1.5, 1.5, 0.5)]
                expected.append([pytest.approx(hll, abs=1), theta, *merged, pytest.approx(count // 2, rel=0.005)])
    assert [list(map(int, line.split())) for line in java.run("ReadSketches", tmp_path, stdin="\n".join(lines))] == expected
