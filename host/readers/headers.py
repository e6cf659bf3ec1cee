"""Parsing a file's headers: column names with units in them, and settings that give a rate or a scale."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from host.readers.table import SampleRate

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
_GROUPED_HERTZ = re.compile(r"(?i)[1-9]\d{0,2}([,' ]\d{3})+ *(hz)?")
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9}
_UNIT_KEYS = ("unit", "units", "unitstring", "niunitdescription", "yunit", "yunits", "verticalunits")
_GAIN_KEYS = ("unitspercount", "voltspercount", "scalefactor", "scale", "yinc", "yincrement", "ymult")


def normalise_name(name: str) -> str:
    """Without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def parse_unit(text: str) -> str | None:
    """The standard spelling of a known unit. An unknown unit is returned as it is."""
    text = _MICRO.sub("u", text.strip().strip("()[]").strip())
    known = (unit for unit, pattern in _SPELLINGS.items() if re.fullmatch(pattern, text.lower()))
    return next(known, text[:40] if text not in ("", "-") else None)


def is_unit(text: str) -> bool:
    unit = parse_unit(text) or ""
    return unit in _SPELLINGS or bool(_OTHER_UNITS.fullmatch(unit))


def split_unit(heading: str) -> tuple[str, str | None]:
    """`CH1 (mV)`, `CH1 in mV`, `CH1_mV` and `CH1/mV` are all CH1 in mV."""
    heading = " ".join(heading.split())[:200]
    if (found := _BRACKETED.fullmatch(heading)) and is_unit(found[2]):
        return found[1], parse_unit(found[2])
    if (found := _SUFFIXED.fullmatch(heading)) and (unit := parse_unit(found[2])) in _SPELLINGS:
        # In `stokes_v` and `pol_s` the letter is a polarisation.
        is_time = unit in SECONDS and re.search(r"^(t|x)$|time|zeit|temps", found[1].lower())
        if is_time or (unit not in SECONDS and found[2] != "v" and not found[1].lower().startswith("stokes")):
            return found[1], unit
    return heading, None


def bare_name(heading: str) -> str:
    """Normalised, and without its unit."""
    return normalise_name(split_unit(heading)[0])


def rate_from_settings(settings: Mapping[str, Any]) -> SampleRate | None:
    """The first setting that gives a sample rate or interval."""
    for key, value in settings.items():
        if isinstance(value, str | int | float) and (rate := _rate_of(key, str(value))):
            return rate
    return None


def _rate_of(key: str, value: str) -> SampleRate | None:
    key = " ".join(key.strip("#%=: ").split())[:200]
    parts = _BRACKETED.fullmatch(key) or re.fullmatch(r"(?i)(.+?)[_ ]?([kmg]?hz|(?<=[_ ])[mun]?s)", key)
    name, unit = (parts[1], parts[2]) if parts else (key, "")
    is_rate, is_step = _RATE_KEY.fullmatch(normalise_name(name)), _STEP_KEY.fullmatch(normalise_name(name))
    if not (is_rate or is_step):
        return None
    # The separator in 200,000 groups thousands: nobody samples pulses at 200 Hz stated to three places.
    value = value.strip()[:100]
    if is_rate and _GROUPED_HERTZ.fullmatch(value) and unit.lower() in ("", "hz"):
        value = re.sub(r"[,' ]", "", value)
    if not (found := _QUANTITY.fullmatch(value.replace(",", "."))) or not float(found[1]) > 0:
        return None
    unit = found[2] or unit
    if is_rate and (prefix := _FREQUENCY.fullmatch(unit.lower() or "hz")):
        rate = SampleRate(float(found[1]) * _PREFIXES[prefix[1]], f"its '{key}'")
    elif is_step and (seconds := SECONDS.get(parse_unit(unit) or "s")):
        # LabVIEW writes 1/1024 s as 0.000977.
        digits = int("".join(map(str, Decimal(found[1]).as_tuple().digits)))
        tolerance = max(0.5 / digits, 1e-4) if digits >= 100 else 1e-4
        rate = SampleRate(float(f"{1 / float(found[1]) / seconds:.7g}"), f"its '{key}'", tolerance)
    else:
        return None
    return rate if math.isfinite(rate.hz) and rate.hz > 0 else None


def scale_from_settings(settings: Mapping[str, Any], channel: int = 0) -> tuple[str | None, float | None]:
    """A channel's unit, and its units per stored value. A list has an entry for each channel."""
    own: dict[str, Any] = {}
    for key, value in settings.items():
        is_list = isinstance(value, list)
        own.setdefault(normalise_name(key), (value[channel:] or [None])[0] if is_list else value)
    units = (parse_unit(own[key]) for key in _UNIT_KEYS if isinstance(own.get(key), str))
    unit = next(filter(None, units), "V" if "voltspercount" in own else None)
    gains = (own[key] for key in _GAIN_KEYS if isinstance(own.get(key), int | float))
    gain = next((float(gain) for gain in gains if math.isfinite(gain) and gain), None)
    return unit, gain if unit not in (None, "count") else None


def natural_sort_key(name: str) -> tuple[str, str]:
    """Sorts `run-10` after `run-9`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip()


def _without_punctuation(name: str) -> str:
    """R writes `FL Red` as `FL.Red`. A sign before a number is kept, since -45 is not +45."""
    return re.sub(r"[\s._/:]|-(?!\d)", "", _folded(name))


def columns_named(name: str, headings: Sequence[str]) -> list[int]:
    """The closest matches: exact, else ignoring case, else ignoring punctuation too."""
    for form in (str, _folded, _without_punctuation):
        for candidates in (headings, [split_unit(heading)[0] for heading in headings]):
            if found := [k for k, each in enumerate(candidates) if each and _matches(form(each), form(name))]:
                return found
    return []


def has_columns(names: Sequence[str], headings: Sequence[str]) -> bool:
    """Whether there are names, and each matches a heading."""
    return bool(names) and all(columns_named(name, headings) for name in names)


def _matches(heading: str, name: str) -> bool:
    """A character that was lost in decoding matches any that is not ASCII."""
    return len(heading) == len(name) and all(
        own == other or (own == "\ufffd" and not other.isascii())
        for own, other in zip(heading, name, strict=True)
    )
