"""A node's `[adc]` and `[wet_end]` tables, checked as a circuit and converted for the native models."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.contracts.errors import PolarpulseError
from edge.contracts.wet_end import WavePlate, WetEndSettings
from edge.contracts.wiring import AdcSettings
from hw_sim.devices.state import ChipKind, Role

_INPUTS = 8
_NOT_WIRED = -1
_LOWEST_CLKIN_HZ, _HIGHEST_CLKIN_HZ = 10_000, 10_000_000
_MAX_LINES = 256
_ROLES = {"laser": Role.LASER, "pumps": Role.PUMP, "flush_pumps": Role.FLUSH_PUMP}
_NO_PLATE = dict.fromkeys(
    ("step_line", "home_line", "wake_line", "steps_per_turn", "home_rad", "position"), 0
)


def native_wiring(adc: AdcSettings, channels: Sequence[str], lines: int, source: object) -> dict[str, object]:
    """The fields of `Wiring` in state.pxd. `source` names the settings in errors."""

    def refusal(cause: str) -> PolarpulseError:
        return PolarpulseError(f"{source}: adc.{cause}")

    if not re.fullmatch(r"/dev/spidev\d+\.\d+", adc.device):
        raise refusal(f"device is '{adc.device}'; to simulate it, give a name such as /dev/spidev0.0")
    if adc.range_v[1] <= max(adc.range_v[0], 0):
        raise refusal("range_v must be [lowest, highest], with the highest above 0 V")
    if not _LOWEST_CLKIN_HZ <= adc.clkin_hz <= _HIGHEST_CLKIN_HZ:
        raise refusal(f"clkin_hz must be from {_LOWEST_CLKIN_HZ} to {_HIGHEST_CLKIN_HZ}")

    is_ad7606 = adc.chip.startswith("ad7606")
    first = 1 if is_ad7606 else 0
    last = first + (4 if adc.chip == "ads131m04" else _INPUTS) - 1
    channel_of_input = [_NOT_WIRED] * _INPUTS
    for name, number in adc.inputs.items():
        if name not in channels:
            raise refusal(f"inputs names '{name}'; the instrument's channels are {', '.join(channels)}")
        if not first <= number <= last:
            raise refusal(f"inputs.{name} is {number}; the {adc.chip} has inputs {first} to {last}")
        if channel_of_input[number - first] != _NOT_WIRED:
            raise refusal(f"inputs gives input {number} to two channels; give each its own")
        channel_of_input[number - first] = channels.index(name)

    gpio = adc.gpio
    pins = {"reset_line": gpio.reset, "convst_line": gpio.convst}
    pins["ready_line"] = gpio.busy if is_ad7606 else gpio.drdy
    wired = [line for line in pins.values() if line is not None]
    if len(set(wired)) < len(wired) or max(wired, default=0) >= lines:
        raise refusal(f"gpio must give each pin a line of its own, from 0 to {lines - 1}")
    return {
        "chip": ChipKind[adc.chip.upper()],
        "channels": len(channels),
        "channel_of_input": channel_of_input,
        "full_scale_v": adc.range_v[1],
        "clkin_hz": adc.clkin_hz,
    } | {pin: _NOT_WIRED if line is None else line for pin, line in pins.items()}


class SimulatedWetEnd:
    def __init__(self, settings: WetEndSettings | None, lines: int, seed: int, source: object) -> None:
        self._settings, self._seed = settings, seed
        wired = settings.outputs | settings.inputs if settings else {}
        for key, line in wired.items():
            if line >= lines:
                raise PolarpulseError(f"{source}: wet_end.{key} is {line}; lines are from 0 to {lines - 1}")
        self._keys = {line: key for key, line in wired.items()}
        self._roles = {line: _ROLES.get(key.partition(".")[0]) for key, line in wired.items()}

    def native(self) -> dict[str, object]:
        """The fields of `WetEnd` in state.pxd. Plates start anywhere, as after a power cut."""
        settings = self._settings
        plates = [
            _native_plate(plate, np.random.default_rng([self._seed, 3, index]))
            for index, plate in enumerate(settings.plates.values() if settings else ())
        ]
        return {
            "roles": [self._roles.get(line) or Role.NO_ROLE for line in range(_MAX_LINES)],
            "plate_count": len(plates),
            "plates": plates or [_NO_PLATE, _NO_PLATE],
            "polariser_rad": math.radians(settings.polariser_deg if settings else 0),
        }

    def named(self, switchings: Iterable[Mapping[str, int]]) -> list[tuple[int, str, bool]]:
        return [(each["time_ns"], self._keys[each["line"]], bool(each["level"])) for each in switchings]

    def was_sampling(
        self, switchings: Sequence[tuple[int, str, bool]], times_ns: NDArray[Any]
    ) -> NDArray[np.bool_]:
        """Whether the laser and every pump of the sample were on at each of these times."""
        sampling = np.ones(len(times_ns), bool)
        for line, role in self._roles.items():
            if role in (Role.LASER, Role.PUMP):
                own = [(time_ns, on) for time_ns, key, on in switchings if key == self._keys[line]]
                levels = np.array([False, *(on for _, on in own)])
                sampling &= levels[np.searchsorted([time_ns for time_ns, _ in own], times_ns)]
        return sampling


def _native_plate(plate: WavePlate, rng: np.random.Generator) -> dict[str, Any]:
    return {
        "step_line": plate.step,
        "home_line": plate.home,
        "wake_line": -1 if plate.wake is None else plate.wake,
        "steps_per_turn": plate.steps_per_turn,
        "home_rad": math.radians(plate.home_deg),
        "position": int(rng.integers(plate.steps_per_turn)),
    }
