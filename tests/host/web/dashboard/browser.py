"""The real command, and headless Chromium to look at it with."""

import os
import subprocess
from contextlib import contextmanager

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


def chromium(width=1280, height=900):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = need("chromium", "chromedriver")
    for flag in (*_FLAGS.split(), *["no-sandbox"] * (os.geteuid() == 0), f"window-size={width},{height}"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # With the driver's path given, selenium downloads nothing.
    return webdriver.Chrome(options, webdriver.ChromeService(need("chromedriver")))
