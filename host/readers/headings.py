"""The words in a lab's file: names with units in them, and settings that state a rate or a scale."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from host.readers.sheet import Rate

SECONDS = {"h": 3600.0, "min": 60.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "ps": 1e-12}
_SPELLINGS = {
    "V": "v|volts?",
    "mV": "mv|millivolts?",
    "uV": "uv|microvolts?",
    "count": "counts?|cts|lsb|adu|adc|adc counts?|codes?|raw|digits?",
    "s": "s|secs?|seconds?|sekunden?",
    "ms": "ms|msec|millis|milliseconds?",
    "us": "us|usec|micros|microseconds?",
    "ns": "ns|nsec|nanoseconds?",
}
# The micro sign, the Greek letter, and what another code page makes of them.
_MICRO = re.compile("^\xc2?[\xb5\u03bc\ufffd]")
_BRACKETED = re.compile(r"(.*?)\s*[(\[]([^()\[\]]*)[)\]]")
_SUFFIXED = re.compile(r"(.+?)(?:\s+in\s+|\s*[_/,]\s*|\s+|(?<=\d)(?=m?V$))([^\W\d_]+)")
_OTHER_UNITS = re.compile(r"[pnumkM]?(A|W|Pa|N|Hz|g|l|L|m)|dBm?|%|.?[CFK]|a\.? ?u\.?|m/s\^?2|bar|ps|min|h|-")

_RATE_KEY = re.compile(r"(fs|sr|srate|rate|(actual)?(samp(le|ling)?|scan|acquisition)(rate|freq(uency)?))")
_STEP_KEY = re.compile(
    r"(dt|delta[tx]|[tx]inc(r|rement)?|(wf)?increment|tinterval|timestep|sampl(e|ing)(interval|period))"
)
_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*(\S*)")
_FREQUENCY = re.compile(r"([kmg]?)(?:hz|sa?/s(?:ec)?|sps|samples/s(?:ec)?)")
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9}
_UNIT_KEYS = ("unit", "units", "unitstring", "niunitdescription", "yunit", "yunits", "verticalunits")
_GAIN_KEYS = ("unitspercount", "voltspercount", "scalefactor", "scale", "yinc", "yincrement", "ymult")


def squeezed(name: str) -> str:
    """Without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def unit_named(text: str) -> str | None:
    """The usual spelling of a unit, and any other as it is."""
    text = _MICRO.sub("u", text.strip().strip("()[]").strip())
    known = (unit for unit, pattern in _SPELLINGS.items() if re.fullmatch(pattern, text.lower()))
    return next(known, text[:40] if text not in ("", "-") else None)


def is_unit(text: str) -> bool:
    unit = unit_named(text) or ""
    return unit in _SPELLINGS or bool(_OTHER_UNITS.fullmatch(unit))


def split_unit(heading: str) -> tuple[str, str | None]:
    """`CH1 (mV)`, `CH1 in mV`, `CH1_mV` and `CH1/mV` are all CH1 in mV."""
    heading = " ".join(heading.split())[:200]
    if (found := _BRACKETED.fullmatch(heading)) and is_unit(found[2]):
        return found[1], unit_named(found[2])
    if (found := _SUFFIXED.fullmatch(heading)) and (unit := unit_named(found[2])) in _SPELLINGS:
        # In `stokes_v` and `pol_s` the letter is a polarisation.
        is_time = unit in SECONDS and re.search(r"^(t|x)$|time|zeit|temps", found[1].lower())
        if is_time or (unit not in SECONDS and found[2] != "v" and not found[1].lower().startswith("stokes")):
            return found[1], unit
    return heading, None


def stated_rate(settings: Mapping[str, Any]) -> Rate | None:
    """The first setting that gives a sample rate or interval."""
    for key, value in settings.items():
        if isinstance(value, str | int | float) and (rate := _rate_of(key, str(value))):
            return rate
    return None


def _rate_of(key: str, value: str) -> Rate | None:
    key = " ".join(key.strip("#%=: ").split())[:200]
    parts = _BRACKETED.fullmatch(key) or re.fullmatch(r"(?i)(.+?)[_ ]?([kmg]?hz|(?<=[_ ])[mun]?s)", key)
    name, unit = (parts[1], parts[2]) if parts else (key, "")
    is_rate, is_step = _RATE_KEY.fullmatch(squeezed(name)), _STEP_KEY.fullmatch(squeezed(name))
    if not (is_rate or is_step):
        return None
    # 200,000 and 200.000 are whole hertz, since nothing that flashes is sampled at 200 Hz to three places.
    value = value.strip()[:100]
    if (
        is_rate
        and re.fullmatch(r"(?i)[1-9]\d{0,2}([,' ]\d{3})+ *(hz)?", value)
        and unit.lower() in ("", "hz")
    ):
        value = re.sub(r"[,' ]", "", value)
    if not (found := _QUANTITY.fullmatch(value.replace(",", "."))) or not float(found[1]) > 0:
        return None
    unit = found[2] or unit
    if is_rate and (prefix := _FREQUENCY.fullmatch(unit.lower() or "hz")):
        rate = Rate(float(found[1]) * _PREFIXES[prefix[1]], f"its '{key}'")
    elif is_step and (seconds := SECONDS.get(unit_named(unit) or "s")):
        # LabVIEW writes 1/1024 s as 0.000977.
        digits = int("".join(map(str, Decimal(found[1]).as_tuple().digits)))
        tolerance = max(0.5 / digits, 1e-4) if digits >= 100 else 1e-4
        rate = Rate(float(f"{1 / float(found[1]) / seconds:.7g}"), f"its '{key}'", tolerance)
    else:
        return None
    return rate if math.isfinite(rate.hz) and rate.hz > 0 else None


def stated_scale(settings: Mapping[str, Any], channel: int = 0) -> tuple[str | None, float | None]:
    """A channel's unit, and its units per stored value. A list has an entry for each channel."""
    own: dict[str, Any] = {}
    for key, value in settings.items():
        is_list = isinstance(value, list)
        own.setdefault(squeezed(key), (value[channel:] or [None])[0] if is_list else value)
    units = (unit_named(own[key]) for key in _UNIT_KEYS if isinstance(own.get(key), str))
    unit = next(filter(None, units), "V" if "voltspercount" in own else None)
    gains = (own[key] for key in _GAIN_KEYS if isinstance(own.get(key), int | float))
    gain = next((float(gain) for gain in gains if math.isfinite(gain) and gain), None)
    return unit, gain if unit not in (None, "count") else None
