"""The console, in Chromium."""

import json
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.remote.webelement import WebElement
from shop import ENDLESS, MARKUP, TOKEN, Shop, eventually


class Page:
    def __init__(self) -> None:
        options = webdriver.ChromeOptions()
        for argument in ["--headless", "--no-sandbox", "--no-proxy-server", "--disable-background-networking"]:
            options.add_argument(argument)
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        self.browser = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))

    def all(self, selector: str) -> list[WebElement]:
        return self.browser.find_elements("css selector", selector)

    def text(self, selector: str) -> str:
        read = "const found = document.querySelector(arguments[0]); return found?.checkVisibility() ? found.innerText : ''"
        return str(self.browser.execute_script(read, selector))

    def shows(self, selector: str, text: str) -> None:
        eventually(lambda: text in self.text(selector))

    def ask(self, sql: str) -> None:
        self.all("#sql")[0].clear()
        self.all("#sql")[0].send_keys(sql, Keys.CONTROL, Keys.ENTER)


@pytest.fixture
def page() -> Iterator[Page]:
    opened = Page()
    yield opened
    opened.browser.quit()


def test_a_visit(shop: Shop, page: Page) -> None:
    page.browser.get(shop.url)
    page.shows("#login", "needs its token")
    page.all("#token")[0].send_keys("another", Keys.ENTER)
    page.shows("#login", "not the token")
    page.all("#token")[0].clear()
    page.all("#token")[0].send_keys(TOKEN, Keys.ENTER)
    page.shows("#tables", "by_city")
    page.shows("#health", "Up to date")
    page.shows("#lag", "sales")
    page.shows("#rejects", MARKUP)
    page.all("#run")[0].click()
    page.shows("#answer", "best_sellers")

    page.ask("SELECT window_start, city, buyers, revenue FROM by_city('1 day')")
    page.shows("#timing", "16 rows")
    page.shows("#answer table", MARKUP)
    assert [len(page.all(part)) for part in ["figure", ".series", ".band", "img"]] == [2, 8, 4, 0]
    page.ask("SELECT 9007199254740993, 1.10, max(user_id) FROM sales")
    page.shows("#answer", "9007199254740993\t1.10")
    page.shows(".notice", "from the log")

    page.ask(ENDLESS)
    eventually(lambda: shop.running_queries() == 1)
    page.all("#stop")[0].click()
    page.shows("#answer", "Stopped")
    eventually(lambda: shop.running_queries() == 0)
    page.ask("SELECT nothing FROM sales")
    page.shows("#answer", "nothing")

    loaded = page.browser.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert page.browser.title == "Rekap" and all(url.startswith(shop.url) for url in loaded)
    assert [line for line in page.browser.get_log("browser") if line["source"] != "network"] == []


def test_it_follows_a_replay_and_notices_a_worker_gone(tmp_path: Path, page: Page) -> None:
    with Shop(tmp_path, None, "--memory", "16MiB") as shop:
        sales = (json.dumps({"ts": f"2024-04-{n % 28 + 1:02}", "city": str(n)}) for n in range(600_000))
        page.browser.get(shop.url)
        page.shows("#replay", "None is running")
        shop.call("produce", "sales", stdin="\n".join(sales).encode())
        # One replay may begin and end between two of the page's looks.
        with ThreadPoolExecutor() as background:
            replay, deadline = background.submit(shop.call, "replay"), time.monotonic() + 120
            while " of " not in page.text("#replay:has(progress)"):
                assert time.monotonic() < deadline
                if replay.done():
                    assert replay.result().returncode in (0, 3)
                    replay = background.submit(shop.call, "replay")
                time.sleep(0.02)
    page.shows("#health", "does not answer")
