"""The Postgres protocol, with psql, psycopg, JDBC and Grafana's SQL."""

import json
import re
import socket
import struct
import subprocess
import threading
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import java
import psycopg
import pytest
from shop import CITIES, ENDLESS, PROJECT, SALES, START, TOKEN, Shop, eventually

SECOND_DAY = START + timedelta(days=1)
LATER_IN_OSLO = [sale["amount"] for sale in SALES if sale["city"] == "Oslo" and sale["ts"] >= SECOND_DAY]


def psql(shop: Shop, *commands: str) -> str:
    arguments = [argument for command in commands for argument in ["--command", command]]
    address = f"host=127.0.0.1 port={shop.port} user=anyone password={TOKEN}"
    done = subprocess.run(["psql", address, "-AtX", *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "ERROR" not in done.stderr, done.stderr
    return done.stdout + done.stderr


def test_psql_lists_tables_and_shows_notices(shop: Shop) -> None:
    assert [line.split("|")[1] for line in psql(shop, r"\dt public.*").splitlines()] == ["anything", "by_city", "sales"]
    assert "latency_ms|double precision" in psql(shop, r"\d sales")
    assert psql(shop, "SELECT count(*) FROM public.sales").startswith(f"{len(SALES)}\n")
    assert "NOTICE" in psql(shop, "SET rekap.snap = on; SELECT count(*) FROM sales WHERE ts > '2024-03-02 10:10'")
    assert "Rekap" in psql(shop, "SELECT version()")


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("mark", ["%s", "%t", "%b"])
def test_values_go_in_and_come_out_as_they_are(shop: Shop, binary: bool, mark: str) -> None:
    values = [-1, 2**62, -0.1, float("inf"), Decimal("-0.05"), Decimal("12345678901234567890.12"), True, None]
    values += [START, date(2024, 2, 29), timedelta(days=1, seconds=1.5), [1, 2], "a'); --\\' $1 '' é", b"\x00\xff"]
    with shop.connect() as connection:
        for value in values:
            assert connection.execute(f"SELECT {mark}", [value], binary=binary).fetchall() == [(value,)]
        sql = f"SELECT count(*), sum(amount) FROM sales WHERE city = {mark} AND ts >= {mark} LIMIT {mark}"
        for _ in range(8):
            rows = connection.execute(sql, ["Oslo", SECOND_DAY, 5], binary=binary).fetchall()
            assert rows == [(len(LATER_IN_OSLO), sum(LATER_IN_OSLO))]
        rows = connection.execute(f"SELECT count(*) FROM sales WHERE city = ANY({mark})", [CITIES[:2]], binary=binary).fetchall()
        assert rows == [(len(SALES) // 2,)]
        [(best,)] = connection.execute("SELECT approx_top_k(product, 1) FROM sales", binary=binary).fetchall()
        assert best == [{"value": "p0", "count": 4938, "lower": 4938, "upper": 4938}]


def test_times_and_texts_mean_the_same_in_any_form(tmp_path: Path) -> None:
    texts = ["", "a,b", 'q"\\', "it''s", " {x}\n", None]
    with Shop(tmp_path, None, zone="Asia/Tokyo") as shop, shop.connect() as connection:
        for mark in ["%t", "%b"]:
            sql = f"SELECT count(*) FROM sales WHERE city = 'Oslo' AND ts >= {mark}"
            for time in [SECOND_DAY, SECOND_DAY.replace(hour=9, tzinfo=None)]:
                assert connection.execute(sql, [time]).fetchall() == [(len(LATER_IN_OSLO),)]
            for text in texts[:-1]:
                assert connection.execute(f"SELECT {mark} = ANY({mark})", [text, texts]).fetchall() == [(True,)]


def test_a_statement_is_described_before_it_has_values(shop: Shop) -> None:
    with shop.connect() as connection:
        raw = connection.pgconn
        raw.prepare(b"s", b"SELECT count(*), sum(amount) FROM sales WHERE city = $1 AND ts >= $2 AND user_id >= $3")
        described = raw.describe_prepared(b"s")
        assert [described.param_type(at) for at in range(3)] == [25, 1184, 20]
        assert [described.ftype(at) for at in range(2)] == [20, 1700]
        assert raw.exec_prepared(b"s", [b"Oslo", b"2024-03-02", b"0"]).get_value(0, 0) == str(len(LATER_IN_OSLO)).encode()


def test_settings_belong_to_their_connection(shop: Shop) -> None:
    unplanned = "SELECT max(user_id) FROM sales"
    with shop.connect(options="-c rekap.scan_limit=0") as strict, shop.connect(autocommit=False) as usual:
        with pytest.raises(psycopg.Error, match="scan-limit"):
            strict.execute(unplanned)
        assert usual.execute(unplanned).fetchall() == [(max(sale["user_id"] for sale in SALES),)]
        with pytest.raises(psycopg.Error, match="no setting"):
            usual.execute("SET rekap.snp = true")
        usual.rollback()
        assert usual.execute("SHOW rekap.scan_limit").fetchall() == [("5000000",)]
        strict.execute("RESET rekap.scan_limit")
        assert strict.execute(unplanned).fetchall()


def test_nothing_is_written_and_the_catalog_has_no_rows_to_give(shop: Shop) -> None:
    with shop.connect() as connection:
        for sql in [
            f"COPY (SELECT * FROM pg_catalog.pg_class) TO '{shop.folder}/out.csv'",
            "SELECT * INTO copied FROM pg_catalog.pg_class",
            f"SELECT * FROM pg_catalog.pg_class, '{shop.folder}/log.txt'",
            "SELECT count(*) FROM pg_catalog.pg_namespace, sales",
            "SELECT repeat(relname, 2000000000) FROM pg_catalog.pg_class",
            "DELETE FROM sales",
        ]:
            with pytest.raises(psycopg.ProgrammingError):
                connection.execute(sql)
    assert not (shop.folder / "out.csv").exists()


def test_a_query_can_be_cancelled(shop: Shop) -> None:
    with shop.connect() as connection:
        threading.Timer(0.5, connection.cancel).start()
        with pytest.raises(psycopg.errors.QueryCanceled):
            connection.execute(ENDLESS)
        assert connection.execute("SELECT 1").fetchall() == [(1,)]
    eventually(lambda: shop.running_queries() == 0)


def test_the_token_is_the_password(shop: Shop) -> None:
    with pytest.raises(psycopg.OperationalError, match="authentication failed"):
        shop.connect(password="another")
    # A login that fails in an unusual way must end the connection too.
    with socket.create_connection(("127.0.0.1", shop.port)) as raw:
        raw.sendall(struct.pack("!ii", 16, 3 << 16) + b"user\0a\0\0")
        raw.recv(1000)
        raw.sendall(b"p" + struct.pack("!i", 13) + b"NONE\0" + struct.pack("!i", -1))
        reply = raw.makefile("rb").read()
        assert reply.startswith(b"E") and b"FATAL" in reply and b"Z\0\0\0\5" not in reply


def test_a_huge_message_is_refused(shop: Shop) -> None:
    with shop.connect() as connection, pytest.raises(psycopg.Error):
        connection.execute(f"SELECT '{'x' * 50_000_000}'")
    with shop.connect() as connection, pytest.raises(psycopg.Error, match="at most"):
        connection.execute(f"SELECT '{'x' * 1_500_000}'")


def test_tls_is_required_once_there_is_a_certificate(tmp_path: Path) -> None:
    request = "openssl req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=localhost"
    subprocess.run([*request.split(), "-keyout", "key.pem", "-out", "cert.pem"], cwd=tmp_path, capture_output=True, check=True)
    with Shop(tmp_path, TOKEN, "--tls-cert", "cert.pem", "--tls-key", "key.pem") as shop:
        with shop.connect(host="localhost", sslmode="verify-full", sslrootcert=str(tmp_path / "cert.pem")) as connection:
            assert connection.execute("SELECT count(*) FROM sales").fetchall() == [(len(SALES),)]
        with pytest.raises(psycopg.OperationalError, match="needs TLS"):
            shop.connect(sslmode="disable")


def test_jdbc(shop: Shop, tmp_path: Path) -> None:
    lines = java.run("Jdbc", tmp_path, f"jdbc:postgresql://127.0.0.1:{shop.port}/rekap", TOKEN)
    assert lines[:6] == ["anything", "by_city", "sales", "city text", "orders int8", "revenue numeric"]
    assert lines[-9:] == [f"{len(LATER_IN_OSLO)} {sum(LATER_IN_OSLO):.2f} 2024-03-02T00:00:00Z"] * 8 + ["true public 2"]


def test_the_dashboard_has_data_without_the_log(shop: Shop) -> None:
    dashboard = json.loads((PROJECT / "grafana/dashboards/history.json").read_text())
    macros = {
        r"\$__timeFilter\((\w+)\)": r"\1 BETWEEN '2024-03-01T10:17:03.2Z' AND '2024-03-04T10:17:03.2Z'",
        r"\$__timeGroupAlias\((\w+), '1d'\)": r'floor(extract(epoch from \1)/86400)*86400 AS "time"',
        r"\$city": "'Oslo','O''Fallon'",
    }
    queries = [target["rawSql"] for panel in dashboard["panels"] for target in panel["targets"]]
    with shop.connect(options="-c rekap.scan_limit=0") as connection:
        for sql in [*queries, dashboard["templating"]["list"][1]["query"]]:
            for macro, expansion in macros.items():
                sql = re.sub(macro, expansion, sql)
            assert connection.execute(sql).set_result(-1).fetchall(), sql
        assert connection.execute("SELECT current_setting('server_version_num')::int/100 as version").fetchall() == [(1600,)]
