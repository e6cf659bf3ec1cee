"""A simulated ADC on a simulated computer, for commands that run in its environment."""

import mmap
import os
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import load_instrument
from edge.contracts.settings import INSTRUMENT_FILE, SETTINGS_FILE, read_settings
from edge.contracts.sidecar import ORIGIN_VARIABLE
from hw_sim.devices.computer import PI_5_LABEL, BusName, Computer
from hw_sim.signal.light_states import Layers

LIGHT_PATIENCE_NS = 10 * 10**9

_FLOAT32_BYTES = 4


class Board(AbstractContextManager["Board"]):
    """The ADC and wet end of a node folder, as its node.toml wires them. Close it, or use it in `with`.

    Time zero, for the light and for `faults`, is when a command first opens the SPI or GPIO device.
    Further keywords go to `Simulation`; `light` replaces the simulation with an object of the same shape.
    With `precomputed`, the chip serves a loop of ready-made frames and the bus takes no time.
    With `virtual_time`, the command's monotonic clock stands still while the machine stalls it.
    """

    def __init__(
        self,
        node: str | Path,
        *,
        faults: Iterable[str] = (),
        gpiochip: int = 0,
        gpio_label: str | None = None,
        bufsiz: int = 4096,
        bus: BusName = "pi4",
        precomputed: bool = False,
        virtual_time: bool = False,
        seed: int = 0,
        light: Any = None,
        **simulation: Any,
    ) -> None:
        library = find_spec("hw_sim.devices.preload")
        if library is None or library.origin is None:
            raise PolarpulseError(
                "simulated devices need Linux on x86-64 or aarch64; pipe in `hw-sim stream`"
            )
        # These load compiled code that exists only where the library does.
        from hw_sim.devices.faults import parse_fault
        from hw_sim.devices.light import LEAD_S, LightSupply, finely_sampled
        from hw_sim.devices.state import BOARD_BYTES, SharedBoard
        from hw_sim.devices.wiring import SimulatedWetEnd, native_wiring

        node = Path(node)
        settings = read_settings(node)
        adc, wet_end = settings.adc, settings.wet_end
        if adc is None:
            raise PolarpulseError(
                f"{node / SETTINGS_FILE}: has no [adc] table; make the node with `edge init --adc`"
            )
        instrument = load_instrument(node / INSTRUMENT_FILE)
        label = gpio_label or adc.gpio.chip_label or (wet_end and wet_end.chip_label) or PI_5_LABEL
        computer = Computer(gpiochip, label, bufsiz, bus)
        self._wet_end = SimulatedWetEnd(wet_end, computer.lines, seed, node / SETTINGS_FILE)
        wiring = native_wiring(adc, instrument.channels, computer.lines, node / SETTINGS_FILE)
        self._chip = adc.chip
        planned = [parse_fault(text, adc.chip) for text in faults]
        layers = 1
        if light is None:
            light = Layers(finely_sampled(instrument), wet_end, seed=seed, **simulation)
            layers = light.count
        rate_hz = light.instrument.sample_rate_hz
        capacity = 1 + int(2 * LEAD_S * rate_hz)
        step = max(1, round(rate_hz / instrument.sample_rate_hz)) if precomputed else 0

        with ExitStack() as cleanup:
            root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hw-sim-"))).resolve()
            # A file on disk would stall the command whenever its pages were written back.
            descriptor = os.memfd_create("board")
            cleanup.callback(os.close, descriptor)
            os.ftruncate(
                descriptor, BOARD_BYTES + capacity * layers * len(instrument.channels) * _FLOAT32_BYTES
            )
            (root / "board").symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
            # LD_PRELOAD cannot hold a path with a space in it, as that of the package may have.
            (root / "preload.so").symlink_to(library.origin)
            computer.lay_out(root, adc.device)

            ring = {
                "rate_hz": rate_hz,
                "layers": layers,
                "capacity": capacity,
                "patience_ns": LIGHT_PATIENCE_NS,
                "precomputed_step": step,
            }
            self._shared = SharedBoard(
                mmap.mmap(descriptor, 0),
                wiring,
                self._wet_end.native(),
                computer.native(),
                ring,
                computer.labels,
                seed % 2**64,
                virtual_time,
            )
            for fault in planned:
                fault.add_to(self._shared)
            self._supply = LightSupply(light, self._shared)
            cleanup.callback(self._supply.stop)
            if not precomputed:
                self._supply.start()
            self._cleanup = cleanup.pop_all()

        self._variables = computer.environment() | {
            "LD_PRELOAD": f"{root / 'preload.so'} {os.environ.get('LD_PRELOAD', '')}".strip(),
            "POLARPULSE_BOARD": str(root),
            ORIGIN_VARIABLE: "simulated",
        }
        if virtual_time:
            self._variables["POLARPULSE_VIRTUAL_TIME"] = "1"

    @property
    def environment(self) -> dict[str, str]:
        """The environment in which a process, and those it starts, find the simulated devices."""
        return os.environ | self._variables

    def run(self, command: Sequence[str | Path], **options: Any) -> "subprocess.CompletedProcess[Any]":
        """`subprocess.run` on this board, capturing the output as text unless told otherwise."""
        defaults: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.run(command, env=self.environment, **defaults | options)

    def inject(self, fault: str) -> None:
        """Add a fault whose start counts from now."""
        from hw_sim.devices.faults import parse_fault

        parse_fault(fault, self._chip).add_to(self._shared, self._supply.elapsed_s())

    def counters(self) -> dict[str, int]:
        """What the chip and the bus have done so far, and time zero as `epoch_ns`."""
        return self._shared.counters() | {"epoch_ns": self._shared.epoch_ns}

    def take_truth(self) -> NDArray[Any]:
        """`Simulation.take_truth` up to the present, with `monotonic_ns` and `unix_s` added."""
        truth = self._supply.take_truth()
        return truth[self._wet_end.was_sampling(self.switchings(), truth["monotonic_ns"])]

    def switchings(self) -> list[tuple[int, str, bool]]:
        """Each change of the laser or a pump: `monotonic_ns`, its key in `[wet_end]`, and whether on."""
        return self._wet_end.named(self._shared.switchings())

    def close(self) -> None:
        self._cleanup.close()

    def __exit__(self, *_error: object) -> None:
        self.close()
