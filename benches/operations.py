"""Times what the peers have no counterpart for: start-up, scrapes, a ranged replay, and live lag during a replay."""

import json
import os
import subprocess
import tempfile
import threading
import time
import urllib.request
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

ROOT = Path(__file__).parent.parent
REKAP = str(Path(os.environ.get("REKAP_BIN", ROOT / "target/release/rekap")).resolve(strict=True))
BROKERS = os.environ["BROKERS"]
HISTORY = 20_000_000
LIVE_RATE = 50_000
TICK_S = 0.01
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def sale(number: int, seconds: int) -> bytes:
    day, hour, minute, second = seconds // 86400 + 1, seconds // 3600 % 24, seconds // 60 % 60, seconds % 60
    mixed = number * 2654435761 % 1000003
    return (
        f'{{"ts":"2024-03-{day:02}T{hour:02}:{minute:02}:{second:02}Z","city":"city-{mixed % 100}",'
        f'"product":"sku-{mixed % 977}","user_id":{mixed},"amount":{mixed % 20000 / 100},"latency_ms":{mixed % 499 + 1}}}'
    ).encode()


def timed(folder: Path, *arguments: str, stdin: bytes = b"") -> float:
    started = time.perf_counter()
    subprocess.run([REKAP, *arguments], cwd=folder, input=stdin, check=True, capture_output=True)
    return time.perf_counter() - started


@contextmanager
def worker(folder: Path, *arguments: str) -> Iterator[str]:
    """Gives the worker's URL."""
    (folder / "rekap-data/worker").unlink(missing_ok=True)
    process = subprocess.Popen([REKAP, "run", *arguments, "--listen", "127.0.0.1:0"], cwd=folder, stderr=subprocess.DEVNULL)
    try:
        while not (folder / "rekap-data/worker").exists() and process.poll() is None:
            time.sleep(0.01)
        yield (folder / "rekap-data/worker").read_text()
    finally:
        process.terminate()
        process.wait()


def start_up(folder: Path) -> None:
    timed(folder, "produce", "sales", "--partitions", "4", stdin=b"\n".join(sale(n, n) for n in range(1000)))
    print(f"run --until-end on 1,000 events: {timed(folder, 'run', str(ROOT / 'examples/shop.sql'), '--until-end'):.3f} s")
    print(f"query on stopped state: {timed(folder, 'query', 'SELECT city, sum(amount) FROM sales GROUP BY city'):.3f} s")


def scrapes(folder: Path) -> None:
    events = b"\n".join(sale(n, n // 10) for n in range(1_000_000))
    timed(folder, "produce", "sales", "--partitions", "256", stdin=events)
    with worker(folder, str(ROOT / "examples/shop.sql")) as url:
        times = []
        for _ in range(100):
            started = time.perf_counter()
            OPENER.open(f"{url}/metrics").read()
            times.append((time.perf_counter() - started) * 1000)
            time.sleep(0.05)
    print(f"scrape of 256 partitions, catching up and then idle: median {sorted(times)[50]:.1f} ms, worst {max(times):.1f} ms")


def replays(folder: Path) -> None:
    topic = f"operations_{uuid.uuid4().hex[:8]}"
    client: dict[str, str | int | float | bool] = {"bootstrap.servers": BROKERS, "log_level": "3"}
    admin = AdminClient(client)
    admin.create_topics([NewTopic(topic, 4, 1)])[topic].result()
    history = b"\n".join(sale(n, n * 864000 // HISTORY) for n in range(HISTORY))
    timed(folder, "produce", topic, "--brokers", BROKERS, stdin=history)
    shop = (ROOT / "examples/shop.sql").read_text()
    (folder / "shop.sql").write_text(shop.replace("'sales'", f"'{topic}'").replace("PIPELINE shop", f"PIPELINE {topic}"))
    timed(folder, "run", "shop.sql", "--until-end", "--brokers", BROKERS)
    whole = min(timed(folder, "replay") for _ in range(2))
    day = min(timed(folder, "replay", "--from", "2024-03-05", "--to", "2024-03-06") for _ in range(2))
    print(f"replay of ten days: {whole:.2f} s; of one: {day:.2f} s, or {day / whole:.2f} of that")

    with worker(folder) as url:
        lags = lags_during_replay(folder, url, Producer({**client, "linger.ms": 5}), topic)
    print(f"live lag during a replay at {LIVE_RATE:,} events/s: median {lags[len(lags) // 2]:.2f} s, worst {lags[-1]:.2f} s")


def lags_during_replay(folder: Path, url: str, producer: Producer, topic: str) -> list[float]:
    """Sorted. Each is how long the oldest event that the worker had not read had been waiting."""
    per_tick = int(LIVE_RATE * TICK_S)
    sent_at: list[float] = []
    done, values = threading.Event(), [sale(n, 863_990) for n in range(per_tick)]

    def load() -> None:
        began = time.perf_counter()
        while not done.is_set():
            for number, value in enumerate(values):
                producer.produce(topic, value, partition=number % 4)
            sent_at.append(time.perf_counter())
            producer.poll(0)
            time.sleep(max(0, began + len(sent_at) * TICK_S - time.perf_counter()))

    loader, lags = threading.Thread(target=load), []
    loader.start()
    time.sleep(1)
    question = json.dumps({"sql": "SELECT 1"}).encode()
    replay, until = subprocess.Popen([REKAP, "replay"], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), None
    try:
        while until is None or time.perf_counter() < until:
            lines = OPENER.open(f"{url}/metrics").read().decode().splitlines()
            read = sum(int(line.split()[-1]) for line in lines if line.startswith("rekap_records_read_total"))
            # A query waits through the switch, so that wait counts too.
            OPENER.open(urllib.request.Request(f"{url}/v1/query", question, {"content-type": "application/json"})).read()
            waiting = sent_at[read // per_tick :]
            lags.append(time.perf_counter() - waiting[0] if waiting else 0)
            until = until or (None if replay.poll() is None else time.perf_counter() + 1)
            time.sleep(0.05)
    finally:
        done.set()
        loader.join()
    if replay.wait():
        raise SystemExit("the replay failed")
    return sorted(lags)


if __name__ == "__main__":
    for measure in (start_up, scrapes, replays):
        with tempfile.TemporaryDirectory() as name:
            measure(Path(name))
