"""The real command: in a browser, and with the other three commands of docs/dashboard.md."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

from host.store.folders import last_listened
from tests.host.export.nodes import MARKUP
from tests.host.web.dashboard.browser import chromium, served
from tests.host.web.dashboard.seasons import add_minutes, restart_at
from tests.support.mosquitto import DOCS
from tests.support.programs import needs
from tests.support.waiting import wait_for


@needs("chromium", "chromedriver")
def test_a_browser_reads_zooms_and_keeps_up(node):
    from selenium.common import WebDriverException
    from selenium.webdriver import ActionChains

    rows = restart_at(node)
    add_minutes(node, range(10), lambda at: rows[at % len(rows)])
    with chromium() as browser:

        def shown(selector):
            script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
            return browser.execute_script(script, selector)

        def hurry():
            browser.execute_script("return refresh()")

        def has_zoomed():
            # A script that meets the change of page fails.
            with suppress(WebDriverException):
                script = "return document.readyState === 'complete' && location.search"
                return "start=2026-04-01T00%3A05" in str(browser.execute_script(script))

        with served(node) as address:
            browser.get(address)
            assert MARKUP in shown("figcaption b")
            assert shown("h1 small") == ["<img src=x> it's"]
            assert shown("img, b b") == []
            loaded = browser.execute_script(
                "return performance.getEntriesByType('resource').map(r => r.name)"
            )
            assert loaded
            assert all(name.startswith(address) for name in loaded)

            add_minutes(node, range(10, 20), lambda at: rows[0])
            hurry()
            wait_for(lambda: "00:19:00 to 00:20:00" in shown(".controls output")[0])

            # The page renews itself, so the pointer goes by position rather than by element.
            script = "return document.querySelector('.wide .plot').getBoundingClientRect()"
            box, mouse = browser.execute_script(script), ActionChains(browser, duration=0)
            pointer, y = mouse.w3c_actions.pointer_action, box["y"] + 20
            pointer.move_to_location(box["x"] + 0.26 * box["width"], y)
            mouse.perform()
            wait_for(lambda: "00:05:00 to 00:06:00" in shown(".controls output")[0])
            pointer.pointer_down().move_to_location(box["x"] + 0.5 * box["width"], y).pointer_up()
            mouse.perform()
            wait_for(has_zoomed)
            assert browser.execute_script("return JSON.parse(timeline.dataset.spans).length") == 5

            browser.get(f"{address}buoy/north/pulses")
            assert len(shown("path.dots")) > 3
            assert browser.get_log("browser") == []
        wait_for(lambda: "No answer since" in shown("#freshness")[0])
        browser.execute_script("getSelection().selectAllChildren(document.querySelector('h1'))")
        hurry()
        assert "No answer since" in shown(".stale #freshness")[0]

        # A server that takes the request and never answers.
        with socket.create_server(("127.0.0.1", urlsplit(address).port)):
            browser.execute_script("hasFailed = false; updated = new Date(); refresh(); showFreshness()")
            assert shown(".stale") == []
            wait_for(lambda: shown(".stale #freshness"), 30)


def free_ports():
    """Below the range that the kernel hands out, and above that of the other tests' brokers."""
    for port in range(32_000 + os.getpid() % 70 * 10, 32_768):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            yield port


@needs("mosquitto")
def test_the_four_commands_of_the_manual(tmp_path):
    manual = DOCS.with_name("dashboard.md").read_text()
    lines = re.search(r"```sh\n(mosquitto.*?)```", manual, re.DOTALL)[1].splitlines()
    with closing(free_ports()) as free:
        ports = {"1883": next(free), "8050": next(free)}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    assert len(lines) == 4

    def page(address):
        with (
            suppress(OSError),
            build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{ports['8050']}{address}") as reply,
        ):
            return reply.read().decode()
        return ""

    def end(terminal):
        with suppress(ProcessLookupError):
            os.killpg(terminal.pid, signal.SIGKILL)
        terminal.wait()

    def shows(words, address):
        assert all(terminal.poll() is None for terminal in terminals)
        time.sleep(0.3)
        return words in page(address)

    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "start_new_session": True}
    terminals = []
    with ExitStack() as running:
        for line in lines:
            if "dashboard" in line:
                wait_for((tmp_path / "fleet").is_dir, 300)
            typed = re.sub("|".join(ports), lambda found: str(ports[found[0]]), line)
            terminals.append(subprocess.Popen(typed.split(), stdin=subprocess.DEVNULL, **options))
            running.callback(end, terminals[-1])
        wait_for(lambda: shows(">online", "/"), 600)
        wait_for(lambda: shows("dunaliella", "/buoy/buoy"), 600)
        assert "Simulated data" in page("/buoy/buoy")
        assert "per mL" in page("/")
        assert "broker" in last_listened(tmp_path / "fleet")
        for terminal in reversed(terminals):
            os.killpg(terminal.pid, signal.SIGINT if terminal is terminals[-1] else signal.SIGTERM)
            terminal.wait()
    assert (terminals[1].returncode, terminals[3].returncode) == (0, 0)
