"""Keeping the board's ring of light ahead of the clock, and putting the truth on that clock."""

import threading
import time
from typing import Any, Protocol

import numpy as np
from numpy.lib.recfunctions import append_fields
from numpy.typing import NDArray

from edge.contracts.instrument import Instrument
from hw_sim.devices.state import SharedBoard

# The ring holds this much light ahead of the clock, to ride out a busy machine, and as much behind.
LEAD_S = 1.0

_TOP_UP_S = 0.05
_SAMPLES_PER_PULSE = 400
_HIGHEST_RATE_HZ = 1e6


class LightSource(Protocol):
    """What a board needs of a `Simulation`."""

    instrument: Instrument

    def light(self, frames: int) -> NDArray[np.float32]: ...

    def take_truth(self) -> NDArray[Any]: ...


def finely_sampled(instrument: Instrument) -> Instrument:
    """The instrument at a rate that stands in for continuous light, whenever the chip converts."""
    width_s = instrument.trigger.pulse_width_s
    rate_hz = min(_SAMPLES_PER_PULSE / width_s, _HIGHEST_RATE_HZ) if width_s else 0
    return instrument.model_copy(update={"sample_rate_hz": max(rate_hz, instrument.sample_rate_hz)})


class LightSupply:
    def __init__(self, source: LightSource, board: SharedBoard) -> None:
        self._source, self._board = source, board
        self._truth = [source.take_truth()]
        self._truth_lock = threading.Lock()
        self._stopping = threading.Event()
        self._stopped_ns: int | None = None
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="light", daemon=True)
        self._top_up()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Raises whatever stopped the simulation early."""
        self._stopped_ns = self._stopped_ns or self._board.now_ns
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        error, self._error = self._error, None
        if error:
            raise error

    def elapsed_s(self) -> float:
        """Time since a device was first opened."""
        epoch_ns = self._board.epoch_ns
        return ((self._stopped_ns or self._board.now_ns) - epoch_ns) / 1e9 if epoch_ns else 0.0

    def take_truth(self) -> NDArray[Any]:
        with self._truth_lock:
            waiting = np.concatenate(self._truth)
            is_due = waiting["time_s"] < self.elapsed_s()
            self._truth = [waiting[~is_due]]
        due = waiting[is_due]
        monotonic_ns = self._board.epoch_ns + np.rint(due["time_s"] * 1e9).astype(np.int64)
        unix_s = (monotonic_ns + (time.time_ns() - time.monotonic_ns())) / 1e9
        return np.asarray(
            append_fields(due, ("monotonic_ns", "unix_s"), (monotonic_ns, unix_s), usemask=False)
        )

    def _run(self) -> None:
        try:
            while not self._stopping.wait(_TOP_UP_S):
                self._top_up()
        except Exception as error:
            self._error = error

    def _top_up(self) -> None:
        rate_hz = self._source.instrument.sample_rate_hz
        wanted = int((self.elapsed_s() + LEAD_S) * rate_hz)
        while (missing := wanted - self._board.light_frames) > 0 and not self._stopping.is_set():
            self._board.add_light(self._source.light(min(missing, 1 + int(_TOP_UP_S * rate_hz))))
            with self._truth_lock:
                self._truth.append(self._source.take_truth())
