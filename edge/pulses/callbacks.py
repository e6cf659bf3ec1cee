"""SHIM: the callback interface, until its last user has moved to `scan`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from edge.contracts.instrument import Instrument

if TYPE_CHECKING:
    from edge.pulses.front_end import Pulses


class FrontEnd:
    frames_read: int
    frames_blind: int

    def __init__(
        self, instrument: Instrument, name: str, cut: bool, deliver: "Callable[[Pulses], None]"
    ) -> None:
        from edge.pulses.front_end import StreamFrontEnd, WindowFrontEnd

        self._inner = (WindowFrontEnd if cut else StreamFrontEnd)(instrument, name)
        self._cut, self._deliver = cut, deliver
        self._on_waveform: Callable[[float, Any], None] = print

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def keep_waveforms(self, on_waveform: Callable[[float, Any], None], per_s: float, burst: float) -> None:
        self._on_waveform = on_waveform
        self._inner.capture_sample((per_s, burst), (0, 0))

    def push(self, item: Any) -> None:
        self._inner.push(item)
        self._drain()

    def flush(self) -> None:
        self._inner.flush()
        self._drain()

    def finish(self) -> None:
        self._inner.finish()
        self._drain()

    def _drain(self) -> None:
        from edge.pulses.front_end import Pulses

        while self._inner.output:
            pulses = self._inner.pop()
            if isinstance(pulses, Pulses):
                self.thresholds = pulses.thresholds
                for each in pulses.waveforms:
                    self._on_waveform(*each)
                self._deliver(pulses)
