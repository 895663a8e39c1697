"""A worker on the example pipeline, with four days of sales."""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, Self

import psycopg

PROJECT = Path(__file__).parents[2]
REKAP = os.environ.get("REKAP_BIN", str(PROJECT / "target/release/rekap"))
TOKEN = "a-secret+token%20"
MARKUP = "<img src=x onerror=document.title='run'>"
ESCAPES = "=1+1\x1b[31m\x9b"
CITIES = ["Oslo", "O'Fallon", MARKUP, ESCAPES]
ENDLESS = "WITH r AS (SELECT unnest(range(200000)) AS n) SELECT max(a.n + b.n) FROM r a, r b"
START = datetime(2024, 3, 1, tzinfo=UTC)
SALES: list[dict[str, Any]] = [
    {
        "ts": START + timedelta(seconds=10 * n),
        "city": CITIES[n % 4],
        "product": f"p{n % 7}",
        "user_id": n * n % 20_011,
        "amount": Decimal(n % 1000) / 100,
        "latency_ms": n % 500 + 1,
    }
    for n in range(4 * 8640)
]


def eventually(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.02)


class Shop:
    def __init__(self, folder: Path, token: str | None, *options: str, zone: str = "UTC") -> None:
        self.folder, self.token, self.options = folder, token, options
        pipeline = (PROJECT / "examples/shop.sql").read_text()
        (folder / "shop.sql").write_text(pipeline.replace("format = 'json'", f"time_zone = '{zone}'"))
        self.environment = {"HOME": str(folder), "TERM": "xterm"} | ({"REKAP_TOKEN": token} if token else {})

    def call(self, *arguments: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        return subprocess.run([REKAP, *arguments], input=stdin, capture_output=True, cwd=self.folder, env=self.environment)

    def __enter__(self) -> Self:
        lines = [json.dumps(sale, default=str) for sale in SALES] + [MARKUP]
        assert self.call("produce", "sales", "--partitions", "2", stdin="\n".join(lines).encode()).returncode == 0
        assert self.call("run", "shop.sql", "--until-end").returncode == 3
        log = self.folder / "log.txt"
        command = [REKAP, "run", "--listen", "127.0.0.1:0", "--pg-listen", "127.0.0.1:0", *self.options]
        with log.open("w") as output:
            self.process = subprocess.Popen(command, stderr=output, cwd=self.folder, env=self.environment)
        eventually(lambda: "listening on" in log.read_text() or self.process.poll() is not None)
        self.url = re.findall(r"listening on (\S+)", log.read_text())[0]
        self.port = int(re.findall(r"protocol on \S+:(\d+)", log.read_text())[0])
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        assert self.process.wait() == 0
        assert "panicked" not in (self.folder / "log.txt").read_text()

    def connect(self, **settings: Any) -> psycopg.Connection[tuple[Any, ...]]:
        usual: dict[str, Any] = {"host": "127.0.0.1", "port": self.port, "user": "anyone", "password": self.token}
        return psycopg.connect(**(usual | {"autocommit": True} | settings))

    def running_queries(self) -> int:
        def is_query(thread: Path) -> bool:
            return subprocess.run(["cat", thread / "comm"], capture_output=True).stdout == b"query\n"

        return sum(map(is_query, Path(f"/proc/{self.process.pid}/task").iterdir()))
