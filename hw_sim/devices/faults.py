"""Faults as they are typed: KIND[=VALUE][@START][+DURATION], with times in seconds."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from edge.contracts.errors import PolarpulseError
from hw_sim.devices.state import FAULT_LIMIT, FaultKind, SharedBoard

FOREVER_S = 1e9

KINDS = {kind.name.lower().replace("_", "-"): kind for kind in FaultKind}
# Default, lowest and highest value of the kinds that take one.
_VALUES = {
    "bit-errors": (1e-4, 1e-12, 0.5),
    "timeout": (0.01, 0.0, 60.0),
    "slow-sclk": (2.0, 1.0, 1000.0),
    "slow-bus": (1.1, 1.0, 1000.0),
    "slow-clkin": (1.1, 1.0, 1000.0),
}
_CHIP_FAMILY = {"stuck-busy": "ad7606", "stuck-drdy": "ads131", "slow-clkin": "ads131"}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_SYNTAX = re.compile(rf"([a-z-]+)(?:=({_NUMBER}))?(?:@({_NUMBER})s?)?(?:\+({_NUMBER})s?)?")


@dataclass(frozen=True)
class InjectedFault:
    kind: str
    value: float
    start_s: float
    duration_s: float

    def add_to(self, board: SharedBoard, offset_s: float = 0.0) -> None:
        if board.fault_count == FAULT_LIMIT:
            raise PolarpulseError(f"a board takes at most {FAULT_LIMIT} faults; use fewer and longer ones")
        start_ns = round((offset_s + self.start_s) * 1e9)
        board.add_fault(KINDS[self.kind], self.value, start_ns, start_ns + round(self.duration_s * 1e9))


def parse_timed_fault(text: str, kinds: Collection[str]) -> InjectedFault:
    match = _SYNTAX.fullmatch(text.strip().lower())
    if not match:
        raise _refusal(text, f"write KIND[=VALUE][@START][+DURATION] in seconds, such as {[*kinds][1]}@2+0.5")
    kind, value, start, duration = match.groups()
    if kind not in kinds:
        raise _refusal(text, f"no such kind; choose from {', '.join(kinds)}")
    if value and kind not in _VALUES:
        raise _refusal(text, f"{kind} takes no value; for a length of time write {kind}@START+DURATION")
    if kind == "stall" and not duration:
        raise _refusal(text, "a stall needs a duration, such as stall@2+0.1")
    if kind == "reset" and duration:
        raise _refusal(text, "a reset is over at once; leave out its duration")
    default, lowest, highest = _VALUES.get(kind, (0.0, 0.0, 0.0))
    fault = InjectedFault(kind, float(value or default), float(start or 0), float(duration or FOREVER_S))
    if not lowest <= fault.value <= highest:
        raise _refusal(text, f"the value must be from {lowest:g} to {highest:g}")
    if max(fault.start_s, fault.duration_s) > FOREVER_S or not fault.duration_s:
        raise _refusal(text, f"the duration must be above 0, and no time above {FOREVER_S:g} s")
    return fault


def parse_fault(text: str, chip: str) -> InjectedFault:
    kind = (fault := parse_timed_fault(text, KINDS)).kind
    if not chip.startswith(_CHIP_FAMILY.get(kind, "")) or (kind == "reset" and chip.startswith("mcp")):
        raise _refusal(text, f"the {chip} has no such pin; choose another fault")
    return fault


def _refusal(text: str, cause: str) -> PolarpulseError:
    return PolarpulseError(f"fault '{text}': {cause}")
