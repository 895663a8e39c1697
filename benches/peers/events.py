"""Generated events, as a Kafka topic and as a file. Both are kept for the next run."""

import os
import zlib
from pathlib import Path

import duckdb
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from workloads import Workload, totals_sql

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "rekap" / "bench"
PARTITIONS = 8


class Events:
    def __init__(self, generator: Path, count: int, seed: int, brokers: str) -> None:
        sql = generator.read_text()
        self.count, self.brokers = count, brokers
        self.name = f"sales-{count}-{seed}-{zlib.crc32(sql.encode()):x}"
        self.parquet = self._copy(sql.replace("$count", str(count)).replace("$seed", str(seed)), "parquet")

    def _copy(self, sql: str, kind: str) -> Path:
        path = CACHE / f"{self.name}.{kind}"
        if not path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            duckdb.execute(f"COPY ({sql}) TO '{path}.part' (FORMAT {kind})")
            Path(f"{path}.part").rename(path)
        return path

    def file(self) -> Path:
        return self._copy(f"FROM '{self.parquet}'", "json")

    def topic(self) -> str:
        client: dict[str, str | int | float | bool] = {"bootstrap.servers": self.brokers, "log_level": "3"}
        admin = AdminClient(client)
        if self.name not in admin.list_topics(timeout=30).topics:
            topic = NewTopic(self.name, PARTITIONS, 1, config={"retention.ms": "-1"})
            admin.create_topics([topic])[self.name].result()
            batching = {"compression.type": "lz4", "batch.size": 131072, "linger.ms": 1000}
            producer = Producer({**client, **batching, "enable.idempotence": True, "partitioner": "murmur2"})
            rows = duckdb.cursor().execute(f"SELECT user_id::TEXT, to_json(e)::TEXT FROM '{self.parquet}' e")
            while chunk := rows.fetchmany(10_000):
                for key, value in chunk:
                    producer.produce(self.name, value, key)
                while len(producer) > 80_000:
                    producer.poll(0.01)
            producer.flush()
        return self.name

    def totals(self, work: Workload) -> str:
        table = f"(SELECT * REPLACE (ts::TIMESTAMP AS ts) FROM '{self.parquet}')"
        return ",".join(map(str, duckdb.execute(totals_sql(work, table)).fetchall()[0]))
