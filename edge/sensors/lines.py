"""From one line of a sensor to its readings: NMEA 0183, `name=value` pairs, or columns of numbers."""

import re
from collections.abc import Iterator
from typing import Any

import pynmea2

from edge.contracts.readings import QUANTITIES, Readings, SensorSettings, standard_name

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# A number that runs on into anything but its unit is damaged, or has a decimal comma.
_PAIR = re.compile(rf'([A-Za-z]\w*)"?\s*[=:]\s*({_NUMBER})C?(?![\w.]|,\d)')
_SENTENCE = re.compile(r"\$[A-Z]{2}(?:GGA|RMC|GLL|MTW|MDA|XDR),[^$*]*\*[0-9A-Fa-f]{2}")
# Of GGA: satellites alone, differential, precise and RTK. The others are guesses, or simulated.
_MEASURED_FIXES = (1, 2, 3, 4, 5)
_GUESSING_MODES = ("E", "M", "N", "S")
# Of XDR, by the transducer's type and unit: what its name must hold, the quantity, and a factor.
_TRANSDUCERS = {
    ("C", "C"): (("water", "sea_water_temperature", 1), ("air", "air_temperature", 1)),
    ("P", "B"): (("baro", "air_pressure", 1000),),
    ("P", "P"): (("baro", "air_pressure", 0.01),),
    ("H", "P"): (("", "relative_humidity", 1),),
    ("L", "S"): (("", "sea_water_practical_salinity", 1),),
}

_Pairs = Iterator[tuple[str, float]]


class LineParser:
    def __init__(self, sensor: SensorSettings, in_air: bool) -> None:
        self._in_air = in_air
        self._columns = [standard_name(name, in_air) for name in sensor.columns]
        self._names = {own.lower(): standard_name(name, in_air) for own, name in sensor.names.items()}
        self._scales = {standard_name(name, in_air): factor for name, factor in sensor.scale.items()}

    def parse(self, raw: bytes) -> Readings:
        """Empty for a line that is damaged or holds nothing known. No value outside its range is given."""
        line = re.sub(rb"\xc2?\xb0|\t", b" ", raw).decode("latin-1")
        try:
            # A sentence has its checksum, so noise before it does no harm.
            if sentence := _SENTENCE.search(line):
                found = dict(self._from_sentence(pynmea2.parse(sentence[0], check=True)))
            elif line.isascii() and line.isprintable() and (self._columns or "$" not in line):
                pairs = self._from_columns(line) if self._columns else self._from_names(line)
                found = {name: value * self._scales.get(name, 1) for name, value in pairs}
            else:
                return {}
        except (ValueError, TypeError, ArithmeticError):
            return {}
        found = {
            name: value
            for name, value in found.items()
            if QUANTITIES[name].lowest <= value <= QUANTITIES[name].highest
        }
        position = found.pop("latitude", None), found.pop("longitude", None)
        # Some receivers give two zeros until they have a fix.
        if position[0] is not None and position[1] is not None and any(position):
            found["latitude"], found["longitude"] = position[0], position[1]
        return found

    def _from_columns(self, line: str) -> _Pairs:
        # Sea-Bird's instruments mark a line that they send unasked.
        line = line.strip("# ")
        cells = line.replace(",", ".").split(";") if ";" in line else line.split("," if "," in line else None)
        for name, cell in zip(self._columns, cells, strict=True):
            if name and re.fullmatch(_NUMBER, cell.strip()):
                yield name, float(cell)

    def _from_names(self, line: str) -> _Pairs:
        for own, value in _PAIR.findall(line):
            if name := self._names.get(own.lower(), standard_name(own, self._in_air)):
                yield name, float(value)

    def _from_sentence(self, sentence: Any) -> _Pairs:
        match sentence.sentence_type:
            case "GGA" if sentence.gps_qual in _MEASURED_FIXES:
                yield from _position(sentence)
            case "RMC" | "GLL" if sentence.status == "A" and not _is_guessed(sentence):
                yield from _position(sentence)
            case "MTW" if sentence.units == "C":
                yield "sea_water_temperature", float(sentence.temperature)
            case "MDA":
                for name, value, factor in (
                    ("air_pressure", sentence.b_pressure_bar, 1000),
                    ("air_temperature", sentence.air_temp, 1),
                    ("sea_water_temperature", sentence.water_temp, 1),
                    ("relative_humidity", sentence.rel_humidity, 1),
                    ("wind_speed", sentence.wind_speed_meters, 1),
                ):
                    if value not in (None, ""):
                        yield name, float(value) * factor
            case "XDR":
                for one in map(sentence.get_transducer, range(sentence.num_transducers)):
                    yield from self._from_transducer(one) if one.value else ()

    def _from_transducer(self, one: Any) -> _Pairs:
        if (own := one.id.lower()) in self._names:
            if name := self._names[own]:
                yield name, float(one.value) * self._scales.get(name, 1)
            return
        for word, name, factor in _TRANSDUCERS.get((one.type, one.units), ()):
            if word in own:
                yield name, float(one.value) * factor


def _is_guessed(sentence: Any) -> bool:
    """Receivers from before NMEA 2.3 give no mode."""
    return (
        sentence.mode_indicator if sentence.sentence_type == "RMC" else sentence.faa_mode
    ) in _GUESSING_MODES


def _position(sentence: Any) -> _Pairs:
    # The library would take a missing half for zero.
    if sentence.lat and sentence.lon and sentence.lat_dir in ("N", "S") and sentence.lon_dir in ("E", "W"):
        yield from (("latitude", sentence.latitude), ("longitude", sentence.longitude))
