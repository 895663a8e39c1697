"""`rekap query` at a terminal, and the files that it writes."""

import io

import pexpect
import pyarrow.parquet
from shop import CITIES, ENDLESS, REKAP, SALES, Shop, eventually


def at_terminal(shop: Shop, *arguments: str) -> "pexpect.spawn[str]":
    return pexpect.spawn(REKAP, ["query", *arguments], cwd=shop.folder, env=shop.environment, encoding="utf-8", dimensions=(50, 200))


def test_the_shell_completes_remembers_and_shows_bounds(shop: Shop) -> None:
    shell = at_terminal(shop)
    for keys, expected in [
        ("SELECT approx_dist\t(user_\t)\rFROM sal\t;\r", r"95% bounds.*\d+ to \d+"),
        ("\\d sales\r", r"latency_ms +\| DOUBLE"),
        ("SET rekap.scan_limit = 0; SELECT max(user_id) FROM sales;\r", "error: .*scan-limit"),
    ]:
        shell.expect("rekap> ")
        shell.send(keys)
        shell.expect(expected)
    shell.send(f"{ENDLESS};\r")
    eventually(lambda: shop.running_queries() == 1)
    shell.sendintr()
    shell.expect("error: it was interrupted")
    eventually(lambda: shop.running_queries() == 0)
    shell.send("SELECT count(*) FROM sales;\r")
    shell.expect(f"{len(SALES)}.*rekap> ")
    shell.sendeof()
    assert shell.wait() == 0

    shell = at_terminal(shop)
    shell.expect("rekap> ")
    shell.send("\x1b[A\r")
    shell.expect(str(len(SALES)))
    assert (shop.folder / ".rekap_history").stat().st_mode & 0o077 == 0


def test_control_characters_do_not_reach_the_terminal(shop: Shop) -> None:
    for form in ["table", "csv", "json"]:
        shown = at_terminal(shop, "SELECT DISTINCT city FROM sales", "--format", form).read()
        assert "[31m" in shown and "\x1b" not in shown and "\x9b" not in shown
    assert "Parquet is for a file" in at_terminal(shop, "SELECT 1", "--format", "parquet").read()


def test_parquet_keeps_values_and_types(shop: Shop) -> None:
    sql = "SELECT city, sum(amount) AS total, approx_top_k(product, 2) AS best FROM sales GROUP BY city"
    rows = pyarrow.parquet.read_table(io.BytesIO(shop.call("query", sql, "--format", "parquet").stdout)).to_pylist()
    totals = {city: sum(sale["amount"] for sale in SALES if sale["city"] == city) for city in CITIES}
    assert {row["city"]: row["total"] for row in rows} == totals and len(rows[0]["best"]) == 2
