"""Times an event's way to a filter's committed output, at 50,000 events/s."""

import json
import multiprocessing
import tempfile
import time
import uuid
from pathlib import Path

from confluent_kafka import Consumer, Producer, TopicPartition
from operations import BROKERS, LIVE_RATE, TICK_S, sale, timed, worker

PARTITIONS = 8
WARM_UP_S, MEASURED_S = 10, 40
NAME = f"latency_{uuid.uuid4().hex[:8]}"
PIPELINE = f"""
CREATE PIPELINE {NAME};
CREATE SOURCE sales (ts TIMESTAMP, city TEXT, amount DECIMAL(12, 2), sent DOUBLE) WITH (topic = '{NAME}', event_time = 'ts');
CREATE SUMMARY cells AS SELECT city, count(*), sum(amount) FROM sales GROUP BY city;
CREATE STREAM large AS SELECT ts, city, amount, sent FROM sales WHERE amount > 180;"""


def feed(topic: str) -> None:
    producer = Producer({"bootstrap.servers": BROKERS, "linger.ms": 5, "compression.type": "lz4"})
    per_tick, started = int(LIVE_RATE * TICK_S), time.time()
    sales = [sale(number, 0)[:-1] for number in range(100 * per_tick)]
    for tick in range(int((WARM_UP_S + MEASURED_S) / TICK_S)):
        due = started + tick * TICK_S
        time.sleep(max(0, due - time.time()))
        # The time that it was due, so that a slow producer cannot hide a delay.
        ending = b',"sent":%f}' % due
        for number, event in enumerate(sales[tick % 100 * per_tick :][:per_tick]):
            producer.produce(topic, event + ending, partition=number % PARTITIONS)
        producer.poll(0)
    producer.flush()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pipeline.sql").write_text(PIPELINE)
        timed(folder, "produce", NAME, "--partitions", str(PARTITIONS), "--brokers", BROKERS, stdin=sale(0, 0))
        with worker(folder, "pipeline.sql", "--brokers", BROKERS):
            feeder = multiprocessing.get_context("spawn").Process(target=feed, args=[NAME])
            consumer = Consumer({"bootstrap.servers": BROKERS, "group.id": f"{NAME}-reader", "isolation.level": "read_committed"})
            consumer.assign([TopicPartition(f"{NAME}-large", partition, 0) for partition in range(PARTITIONS)])
            feeder.start()
            delays, measured_from = [], time.time() + WARM_UP_S
            while (records := consumer.consume(1000, 0.005)) or feeder.is_alive():
                now, times = time.time(), (json.loads(record.value() or b"")["sent"] for record in records)
                delays += [1000 * (now - sent) for sent in times if sent >= measured_from]
    delays.sort()
    median, p99 = delays[len(delays) // 2], delays[len(delays) * 99 // 100]
    print(f"{len(delays)} rows: median {median:.0f} ms, p99 {p99:.0f} ms, worst {delays[-1]:.0f} ms")


if __name__ == "__main__":
    main()
