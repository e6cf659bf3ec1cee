import inspect
import sys
import textwrap

import numpy as np
import pytest
import tomli_w

from edge.contracts.instrument import instrument_file, load_instrument
from hw_sim.devices.fixture import attach  # noqa: F401

if sys.platform != "linux":
    collect_ignore_glob = ["*"]

CHANNELS = ("p0", "p45", "lcp", "rcp")


class KnownLight:
    """Steady levels, each rising by so many volts a second, and no particles."""

    instrument = load_instrument("seawater")

    def __init__(self, volts, volts_per_s=0.0):
        self.volts, self.volts_per_s, self.frames = np.array(volts), volts_per_s, 0

    def light(self, frames):
        times_s = np.arange(self.frames, self.frames + frames) / self.instrument.sample_rate_hz
        self.frames += frames
        return (self.volts + self.volts_per_s * times_s[:, None]).astype(np.float32)

    def take_truth(self):
        return np.empty(0, [("time_s", "f8")])


@pytest.fixture
def make_node(tmp_path):
    def make(chip="ad7606c", **changes):
        is_ad7606 = chip.startswith("ad7606")
        adc = {
            "chip": chip,
            "spi_hz": 1_000_000,
            "range_v": [0, 3.3] if chip.startswith("mcp") else [-5, 5],
            "inputs": {name: number + is_ad7606 for number, name in enumerate(CHANNELS)},
            "gpio": {"reset": 22, "busy" if is_ad7606 else "drdy": 24},
        }
        node = tmp_path / "node"
        node.mkdir(exist_ok=True)
        (node / "node.toml").write_text(tomli_w.dumps({"adc": adc | changes}))
        (node / "instrument.toml").write_bytes(instrument_file("seawater").read_bytes())
        return node

    return make


@pytest.fixture
def on_board(make_node, attach, request, tmp_path):  # noqa: F811
    """A decorator that runs a function at once, in a process on a new board, and gives the board.

    The function sees the module `wires` and its keyword arguments, and nothing else of the test.
    Time is virtual unless the test says otherwise, as it must to wait for an edge by `select` or `epoll`.
    """

    def decorator(
        chip, volts=(1.0, -2.0, 0.5, 7.0), volts_per_s=0.0, adc=None, given=None, on_attach=id, **options
    ):
        def run(function):
            options.setdefault("light", KnownLight(volts, volts_per_s))
            options.setdefault("virtual_time", True)
            board = attach(make_node(chip, **adc or {}), **options)
            on_attach(board)
            source = textwrap.dedent(inspect.getsource(function))
            script = tmp_path / "on_board.py"
            script.write_text(
                f"import sys; sys.path.insert(0, {str(request.path.parent)!r})\n"
                "import errno, glob, os, pathlib, select, threading, time, wires, gpiod, spidev\n"
                f"{source[source.index('def ') :]}\n{function.__name__}(**{given or {}!r})\n"
            )
            done = board.run([sys.executable, script], timeout=300, cwd=tmp_path)
            assert done.returncode == 0, done.stderr
            return board

        return run

    return decorator
