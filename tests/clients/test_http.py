"""The HTTP API."""

import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow
import pytest
from shop import ENDLESS, SALES, TOKEN, Shop, eventually

BUYERS = "SELECT count(*) AS n, approx_distinct(user_id) AS buyers, sum(amount) AS total FROM sales"


def post(shop: Shop, body: object, wait: float = 60, **headers: str) -> tuple[int, bytes]:
    headers = {"content-type": "application/json", "authorization": f"Bearer {TOKEN}"} | headers
    request = urllib.request.Request(f"{shop.url}/v1/query", json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=wait) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read()


def ask(shop: Shop, sql: str, **options: object) -> Any:
    return json.loads(post(shop, {"sql": sql} | options)[1])


def records_read(shop: Shop) -> int:
    return sum(partition["next_offset"] for partition in json.loads(shop.call("status", "--json").stdout)["partitions"])


def test_json_and_arrow_have_rows_types_bounds_and_notices(shop: Shop) -> None:
    answer = ask(shop, BUYERS)
    assert [column["type"] for column in answer["columns"]] == ["BIGINT", "BIGINT", "DECIMAL(38, 2)"]
    [[count, buyers, total]], [[lower, upper]] = answer["rows"], answer["bounds"]["buyers"]
    assert (count, total) == (len(SALES), float(sum(sale["amount"] for sale in SALES)))
    assert lower < len({sale["user_id"] for sale in SALES}) < upper and list(answer["bounds"]) == ["buyers"]
    assert ask(shop, BUYERS, bounds=False)["bounds"] == {}

    ragged = f"{BUYERS} WHERE ts > '2024-02-29 10:10'"
    table = pyarrow.ipc.open_stream(post(shop, {"sql": ragged}, accept="application/vnd.apache.arrow.stream")[1]).read_all()
    assert table.column_names == ["n", "buyers", "total", "lower_bound(buyers)", "upper_bound(buyers)"]
    assert [table[at][0].as_py() for at in (1, 3, 4)] == [buyers, lower, upper]
    assert json.loads(table.schema.metadata[b"rekap.notices"]) == ask(shop, ragged)["notices"]
    assert "from the log" in ask(shop, "SELECT max(user_id) FROM sales")["notices"][0]


def test_refusals_say_why(shop: Shop) -> None:
    assert post(shop, {"sql": "SELECT 1"}, authorization="Bearer another")[0] == 401
    assert "scan-limit" in ask(shop, "SELECT max(user_id) FROM sales", scan_limit=0)["error"]
    assert "unknown field `snapp`" in ask(shop, "SELECT 1", snapp=True)["error"]
    assert "only SELECT" in ask(shop, "DROP TABLE sales")["error"]


def test_a_query_ends_with_its_caller(shop: Shop) -> None:
    with pytest.raises(TimeoutError):
        post(shop, {"sql": ENDLESS}, wait=0.5)
    eventually(lambda: shop.running_queries() == 0)


def test_bad_queries_meet_limits_and_do_not_stall_ingestion(tmp_path: Path) -> None:
    with Shop(tmp_path, TOKEN, "--query-timeout", "2s", "--memory", "256MiB") as shop:
        assert "--memory" in ask(shop, "SELECT * FROM sales a, sales b ORDER BY a.ts")["error"]
        doubled = "SELECT repeat('x', 1000000) AS s"
        for _ in range(12):
            doubled = f"SELECT s || s AS s FROM ({doubled})"
        slow = "SELECT levenshtein(repeat('a', 200000), repeat('b', 200000))"
        for huge in ["SELECT repeat('x', 2000000000)", "SELECT range(2000000000)", f"SELECT length(s) FROM ({doubled})", slow]:
            assert "too large" in ask(shop, huge)["error"]
        peak = int(Path(f"/proc/{shop.process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
        assert peak < (256 + 150) << 10
        assert "--query-timeout" in ask(shop, ENDLESS)["error"]

        with ThreadPoolExecutor(140) as callers:
            replies = [callers.submit(post, shop, {"sql": ENDLESS}) for _ in range(140)]
            eventually(lambda: any(reply.done() and reply.result()[0] == 429 for reply in replies))
            shop.call("produce", "sales", stdin=b'{"ts": "2024-03-05"}')
            eventually(lambda: records_read(shop) == len(SALES) + 2)
            assert shop.running_queries() <= 9 and not all(reply.done() for reply in replies)
            shop.process.terminate()
            shop.process.wait()
