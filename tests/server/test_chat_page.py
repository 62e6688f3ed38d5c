"""The page at /, in Chromium. The runner is a script, so that a reply can hold anything."""

import contextlib
import json
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
from devices import require, script, wait_until
from paths import GOLDEN
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select
from server_support import connect
from serving import serving

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> **a**\n  é😀'


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    require(chromium and driver, "chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in ("--headless", "--no-sandbox", "--no-proxy-server", "--disable-dev-shm-usage"):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


class Page:
    def __init__(self, browser, server):
        self.browser = browser
        browser.get(server.url.removesuffix("v1"))

    def __getitem__(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)[-1]

    def text(self, selector):
        return self[selector].get_property("textContent")

    def send(self, message):
        self["#text"].send_keys(message, Keys.ENTER)

    def wait_for_the_end(self):
        wait_until(lambda: self["#send"].is_displayed())


@contextlib.contextmanager
def scripted(folder):
    """Yields the server, which keeps each request in `folder`/requests."""
    runner = Path(__file__).parents[1] / "support/stand_ins/echo_runner.py"
    script(folder / "qnn_llama_runner", f'exec {sys.executable} -S "{runner}" "{folder}/requests"')
    start = f"import pathlib, llm.serve; llm.serve.main(bundle=pathlib.Path('{folder}'))"
    command = [sys.executable, "-c", start, GOLDEN / "format2.pte", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield types.SimpleNamespace(url=process.stdout.readline().strip())
        finally:
            process.terminate()


def requests_in(folder):
    return (folder / "requests").read_text().splitlines()


def test_a_chat_with_a_model_behind_a_key(browser):
    flags = ["--api-key", "clé", "--temperature", 0, "--max-tokens", 12]
    with serving(GOLDEN / "format2.pte", *flags) as server:
        page = Page(browser, server)
        wait_until(lambda: page["#key"].is_displayed())
        page.send("hello world")
        wait_until(lambda: page["#text"].get_property("value") == "hello world")
        assert "API key" in page.text("#error")
        page["#key"].send_keys("clé", Keys.ENTER)
        wait_until(lambda: not page["#key"].is_displayed())
        page.send("")
        page.wait_for_the_end()
        shown = page.text("details p"), page.text(".answer"), page.text("small")
        title = browser.title
    with serving(GOLDEN / "format2.pte", *flags[2:]) as server:
        (model,) = connect(server).models.list()
        reply = connect(server).chat.completions.create(
            model="m", messages=[{"role": "user", "content": "hello world"}]
        )
    message = reply.choices[0].message
    assert shown[:2] == (getattr(message, "reasoning_content", None) or "", message.content or "")
    assert shown[2].startswith("12 tokens, ") and title == model.id


def test_a_menu_chooses_the_adapter(browser):
    flags = ["--temperature", 0, "--max-tokens", 8, "--repetition-penalty", 1.5]
    with serving(
        GOLDEN / "format3-embedder.pte", GOLDEN / "format3-adapters.pte", *flags
    ) as server:
        page, client = Page(browser, server), connect(server)
        wait_until(lambda: page["#choice"].is_displayed())
        Select(page["#choice"]).select_by_value("wide")
        page.send("hello world")
        page.wait_for_the_end()
        messages = [{"role": "user", "content": "hello world"}]
        wide, narrow = (
            client.chat.completions.create(model=name, messages=messages).choices[0].message.content
            for name in ("wide", "narrow")
        )
        assert page.text(".answer") == wide != narrow
        assert len(Select(page["#choice"]).options) == 4  # with the default, and not the embedder


def test_replies_stay_text_and_reasoning_is_folded(browser, tmp_path):
    with scripted(tmp_path) as server:
        browser.get_log("browser")
        page = Page(browser, server)
        browser.execute_script("arguments[0].value = arguments[1]", page["#text"], MARKUP)
        page["#send"].click()
        page.wait_for_the_end()
        assert page.text(".user") == page.text(".answer") == page.text("details p") == MARKUP
        assert not browser.find_elements(By.CSS_SELECTOR, "main img, main script")
        assert page["summary"].is_displayed() and not page["details p"].is_displayed()
        page["summary"].click()
        assert page["details p"].is_displayed() and page.text("small") == "7 tokens, 12.3 tokens/s"
        fetched = browser.execute_script("return performance.getEntriesByType('resource')")
        assert {entry["name"].removeprefix(server.url) for entry in fetched} <= {
            "/models",
            "/chat/completions",
        }
        assert not browser.get_log("browser")  # such as a refusal by its own policy


def test_stop_keeps_what_has_come_and_a_refusal_loses_nothing(browser, tmp_path):
    with scripted(tmp_path) as server:
        page = Page(browser, server)
        page.send("endless")
        wait_until(lambda: "tokens/s" in page.text("small"))
        page["#stop"].click()
        page.wait_for_the_end()
        wait_until(lambda: "cancel" in requests_in(tmp_path))
        begun = page.text(".answer")
        assert begun.startswith("on and on") and page.text("small").endswith(", stopped")

        page.send("refuse")
        wait_until(lambda: page.text("#error") == "<b>no</b>")
        assert page["#text"].get_property("value") == "refuse"
        page.send(" not")
        page.wait_for_the_end()
        history = json.loads(requests_in(tmp_path)[-1])["messages"]
        assert [message["content"] for message in history] == ["endless", begun, "refuse not"]

        page["#clear"].click()
        page.send("anew")
        page.wait_for_the_end()
        assert len(json.loads(requests_in(tmp_path)[-1])["messages"]) == 1
        assert len(browser.find_elements(By.TAG_NAME, "article")) == 2


def test_it_fits_a_phone(browser, tmp_path):
    phone = {"width": 320, "height": 568, "deviceScaleFactor": 2, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    with scripted(tmp_path) as server:
        page = Page(browser, server)
        for message in ("x" * 400, "Why is the sky blue?"):
            page.send(message)
            page.wait_for_the_end()
        browser.save_screenshot(tmp_path / "phone.png")
        widths = "return [document.documentElement, arguments[0]].map((e) => e.scrollWidth)"
        assert browser.execute_script(widths, page["main"]) == [320, 320]
        for part in ("#clear", "#text", "#send", "small"):
            box = browser.execute_script("return arguments[0].getBoundingClientRect()", page[part])
            assert 0 <= box["left"] < box["right"] <= 320 and 0 <= box["top"] < box["bottom"] <= 568
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
