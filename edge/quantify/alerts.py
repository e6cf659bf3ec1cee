"""Alerts with hysteresis: raised while the lower confidence limit is high, cleared by a low upper one."""

from dataclasses import dataclass

from edge.contracts.intervals import WARNINGS, Estimate, QcFlag, format_estimate, format_number
from edge.contracts.particles import RESERVED_LABELS, UNKNOWN
from edge.contracts.settings import RISING, TOTAL, Alert
from edge.quantify.abundance import Abundances
from edge.quantify.monitor import HARMLESS
from edge.quantify.rising import Population

# With any other, a low count is no evidence that a bloom has gone.
_CLEARING_DESPITE = HARMLESS | QcFlag.STRAY_LIGHT


@dataclass
class AlertState:
    raised: bool = False
    # Seconds for which the evidence has been for the other state, without a break.
    contrary_s: float = 0.0


def follow_alert(
    alert: Alert,
    state: AlertState,
    abundances: Abundances,
    faults: QcFlag,
    duration_s: float,
    rising: Population | None = None,
) -> str | None:
    """Take in one interval. Returns a message if that raises or clears the alert."""
    watched, estimate = _watched(alert, abundances, rising)
    if estimate is None:
        return None
    if state.raised:
        below = estimate.high is not None and estimate.high < alert.clear_below * alert.level
        is_contrary = below and not faults & ~_CLEARING_DESPITE
    else:
        # Beyond the instrument's range no lower limit can reach a high level, yet that is the worst bloom.
        is_contrary = estimate.low > alert.level or abundances.arrivals.beyond_range
    state.contrary_s = state.contrary_s + duration_s if is_contrary else 0
    # Intervals are whole frames, so their lengths may add up to a hair less than the round number.
    if not is_contrary or state.contrary_s < alert.for_s * (1 - 1e-4):
        return None
    state.raised, state.contrary_s = not state.raised, 0
    bound = (
        f"at least {format_number(estimate.low)}"
        if state.raised
        else f"at most {format_number(estimate.high or 0)}"
    )
    change = f"{alert.name}: alert {'raised' if state.raised else 'cleared'}"
    # By satellite this message may be all that arrives for an hour.
    limits = "" if estimate.high is None else f", estimate {format_estimate(estimate)}"
    caveats = ", ".join(name.replace("_", " ") for name in WARNINGS if QcFlag[name.upper()] & faults)
    quality = f"warns of {caveats}" if caveats else "passed"
    return f"{change}; {watched} {bound} {alert.unit}{limits}; QC {quality}"


def is_undecided(alert: Alert, abundances: Abundances) -> bool:
    """Whether a class seems to be above its level, but untrained particles could explain that."""
    _, estimate = _watched(alert, abundances)
    is_open = abundances.misfit and alert.watch in abundances.classes
    return bool(is_open and estimate and estimate.low <= alert.level < estimate.value)


def _watched(
    alert: Alert, abundances: Abundances, rising: Population | None = None
) -> tuple[str, Estimate | None]:
    """What cannot be told apart from the watched class stands in for it, so that a bloom is never missed."""
    if alert.watch == TOTAL:
        watched, abundance = "all particles", abundances.total
    elif abundances.arrivals.merged:
        watched, abundance = "pulses merge and cannot be told apart; all particles", abundances.total
    elif alert.watch == RISING and RISING not in abundances.classes:
        total = _watched(alert.model_copy(update={"watch": TOTAL}), abundances)[1]
        if not (rising and total):
            return "rising populations", total and Estimate(0, 0, 0)
        return "a rising population", Estimate(rising.share * total.value, rising.share_low * total.low, None)
    elif abundances.unknown is None:
        watched, abundance = "no model is labelling; all particles", abundances.total
    elif alert.watch in abundances.classes:
        watched, abundance = alert.watch, abundances.classes[alert.watch]
    elif alert.watch == RESERVED_LABELS[UNKNOWN]:
        watched, abundance = "unknown particles", abundances.unknown
    else:
        watched, abundance = "the model has no such class; unknown particles", abundances.unknown
    estimate = abundance.rate_per_s if alert.is_rate else abundance.concentration_per_ml
    return watched, estimate and estimate.times(alert.scale)
