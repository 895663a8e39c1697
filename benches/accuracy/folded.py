"""Events folded by the real binary, and what is measured of its answers."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb
import pyarrow
from numpy.typing import NDArray

REKAP = Path(os.environ.get("REKAP_BIN", "target/release/rekap")).resolve(strict=True)
Array = NDArray[Any]


@dataclass
class Point:
    """One summary at one size, on one kind of data."""

    question: str
    summary: str
    data: str
    size: float
    error: float
    remark: str = ""
    failure: str = ""
    held: list[bool] = field(default_factory=list)  # For each pair of bounds.


class Folded:
    """Each event has a `trial`, by which the summaries group, and a `second`, which is its time."""

    def __init__(self, declared: str, columns: dict[str, Any], measures: list[str], tilt: str, partitions: int) -> None:
        self.folder = tempfile.TemporaryDirectory()
        folder = Path(self.folder.name)
        duckdb.register("events", pyarrow.table(columns))
        duckdb.execute(f"COPY (SELECT *, second AS ts FROM events) TO '{folder}/events.jsonl' (FORMAT json)")
        (folder / "pipeline.sql").write_text(f"""
            CREATE PIPELINE accuracy;
            CREATE SOURCE e (ts TIMESTAMP, trial INT, {declared}) WITH (event_time = 'ts', time_unit = 's');
            CREATE SUMMARY s WITH (tilt = '{tilt}') AS SELECT trial, {", ".join(measures)} FROM e GROUP BY trial;""")
        self.call("produce", "e", "events.jsonl", "--partitions", str(partitions))
        self.call("run", "pipeline.sql", "--until-end")

    def call(self, *arguments: str) -> str:
        done = subprocess.run([REKAP, *arguments], cwd=self.folder.name, capture_output=True, text=True, check=False)
        return sys.exit(done.stderr) if done.returncode else done.stdout

    def ask(self, *expressions: str) -> list[list[Any]]:
        """Each expression's value in each trial."""
        columns = ", ".join(f"{expression} AS c{at}" for at, expression in enumerate(expressions))
        sql = f"SELECT {columns} FROM e GROUP BY trial ORDER BY trial"
        rows = list(map(json.loads, self.call("query", sql, "--format", "json", "--scan-limit", "0").splitlines()))
        return [[row[f"c{at}"] for row in rows] for at in range(len(expressions))]

    def size(self, call: str) -> float:
        sizes = self.ask(f"stored_bytes({call})")[0]
        return float(sum(sizes) / len(sizes))
