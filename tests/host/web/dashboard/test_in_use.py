"""The real command, with the other three commands of docs/dashboard.md."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from host.store.folders import last_listened
from tests.support.mosquitto import DOCS
from tests.support.programs import needs
from tests.support.waiting import wait_for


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
