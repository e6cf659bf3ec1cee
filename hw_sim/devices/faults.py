"""Faults as they are typed: KIND[=VALUE][@START][+DURATION], with times in seconds."""

import re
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


def parse_fault(text: str, chip: str) -> InjectedFault:
    def refusal(cause: str) -> PolarpulseError:
        return PolarpulseError(f"fault '{text}': {cause}")

    match = _SYNTAX.fullmatch(text.strip().lower())
    if not match:
        raise refusal("write KIND[=VALUE][@START][+DURATION] in seconds, such as miso-low@2+0.5")
    kind, value, start, duration = match.groups()
    if kind not in KINDS:
        raise refusal(f"no such kind; choose from {', '.join(KINDS)}")
    if not chip.startswith(_CHIP_FAMILY.get(kind, "")) or (kind == "reset" and chip.startswith("mcp")):
        raise refusal(f"the {chip} has no such pin; choose another fault")
    if value and kind not in _VALUES:
        raise refusal(f"{kind} takes no value; for a length of time write {kind}@START+DURATION")
    if kind == "stall" and not duration:
        raise refusal("a stall needs a duration, such as stall@2+0.1")
    if kind == "reset" and duration:
        raise refusal("a reset is over at once; leave out its duration")
    default, lowest, highest = _VALUES.get(kind, (0.0, 0.0, 0.0))
    fault = InjectedFault(kind, float(value or default), float(start or 0), float(duration or FOREVER_S))
    if not lowest <= fault.value <= highest:
        raise refusal(f"the value must be from {lowest:g} to {highest:g}")
    if max(fault.start_s, fault.duration_s) > FOREVER_S or not fault.duration_s:
        raise refusal(f"the duration must be above 0, and no time above {FOREVER_S:g} s")
    return fault
