"""The dashboard, as the real command or in this process, and headless Chromium to look at it with."""

import os
import subprocess
import threading
from contextlib import contextmanager

from werkzeug.serving import make_server

from host.web.dashboard.app import create_app
from tests.support.commands import command
from tests.support.programs import need

_FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking "
    "disable-component-update disable-sync disable-dev-shm-usage"
)


@contextmanager
def served(folder):
    """Yields the page's address."""
    arguments = command("host", "dashboard", folder, "--port", 0)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


@contextmanager
def hosting():
    """Yields a function that serves a folder's pages in this process, and gives their address."""
    server = make_server("127.0.0.1", 0, None, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def show(folder, **options):
        server.app = create_app(folder, **options)
        return f"http://127.0.0.1:{server.port}/"

    try:
        yield show
    finally:
        server.shutdown()
        server.server_close()


def chromium(width=1280, height=900):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = need("chromium", "chromedriver")
    for flag in (*_FLAGS.split(), *["no-sandbox"] * (os.geteuid() == 0), f"window-size={width},{height}"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # With the driver's path given, selenium downloads nothing.
    return webdriver.Chrome(options, webdriver.ChromeService(need("chromedriver")))


def resize(browser, width, height=900):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def settle(browser):
    """Wait until no request is under way, and every chart in sight is drawn."""
    script = """return (async () => {
        while (asked !== null || all(".plot").some((plot) => plot.wanted !== plot.drawn))
            await new Promise((resolve) => setTimeout(resolve, 5));
    })()"""
    browser.execute_script(script)


def visit(browser, address):
    browser.get(address)
    settle(browser)


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
    return browser.execute_script(script, selector)


def drag(browser, plot, points, kind="mouse", lift=True):
    """Press and move through these (x, y) shares of the area within the axes of that chart of the page."""
    from selenium.webdriver.common.actions.action_builder import ActionBuilder
    from selenium.webdriver.common.actions.pointer_input import PointerInput

    script = """const plot = all(".plot")[arguments[0]];
        plot.scrollIntoView({block: "center"});
        return drawAll().then(() => [plot.getBoundingClientRect(), plot.parentElement.chart.spec.padding])"""
    box, pad = browser.execute_script(script, plot)
    settle(browser)
    width, height = box["width"] - pad["left"] - pad["right"], box["height"] - pad["top"] - pad["bottom"]
    actions = ActionBuilder(browser, mouse=PointerInput(kind, kind), duration=0)
    for at, (x, y) in enumerate(points):
        place = box["x"] + pad["left"] + x * width, box["y"] + pad["top"] + y * height
        actions.pointer_action.move_to_location(*place)
        if not at:
            actions.pointer_action.pointer_down()
    if lift:
        actions.pointer_action.pointer_up()
    actions.perform()
    settle(browser)
