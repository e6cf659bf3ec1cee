"""A node's particles as FCS 3.1, for cytometry software. Rows wait on disk until their number is known."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from edge import __version__
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import replacing
from edge.contracts.particles import Flag
from edge.contracts.settings import Site
from edge.records.clock import utc_from_microseconds
from host.export.arrays import from_values, to_floats
from host.export.particle_tables import FLAG_NAMES, dropped_particles, node_tables
from host.store.filters import RecordFilter, iso
from host.store.intervals import IntervalStore

_HEADER_BYTES = 58
_LARGEST_HEADER_OFFSET = 99_999_999
# No name has it. Readers disagree on a doubled delimiter at either end of a value.
_DELIMITER = "\f"
_NO_CHECKSUM = b"00000000"
_ROWS_PER_COPY = 1 << 15
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
# FCS holds only numbers. These columns of text become numbers from 1, which keywords such as LABEL1 explain.
_NUMBERED = {"label": "Label", "top_class": "TopClass", "model_id": "Model", "calibration_id": "Calibration"}
_STATED = ("origin", "model_origin", "clock", "unit")


class _Parameter(NamedTuple):
    column: str
    name: str
    description: str
    # Cytometry software expects values well above 1, so seconds become microseconds.
    scale: float = 1


def write_fcs(store: IntervalStore, wanted: RecordFilter, site: Site, path: Path) -> int:
    """Returns the number of particles."""
    records, tables = store.records, node_tables(store, wanted)
    schema = next(tables).schema
    classes = [name for model in records.models().values() for name in model.classes]
    with replacing(path) as scratch, tempfile.TemporaryFile(dir=scratch.parent) as spool:
        events = _EventSpool(schema, classes, spool)
        for table in filter(len, tables):
            events.add(table)
        if not events.count:
            raise store.empty_error(wanted, "particles")
        if len(events.texts["unit"]) > 1:
            raise PolarpulseError(
                f"{records.node}: its runs are in {' and '.join(events.texts['unit'])}, and an FCS file has "
                "one unit; choose a --run or a time range"
            )
        instruments = dict.fromkeys(run.instrument.name for run in store.runs(wanted).values())
        keywords = events.keywords() | _site_keywords(site, ", ".join(instruments), records.uuid())
        keywords["DROPPED"] = dropped_particles(records, wanted)
        with scratch.open("wb") as file:
            file.write(segments_before_data(keywords, events.data_bytes))
            for rows in events.rows():
                file.write(rows.data)
            file.write(_NO_CHECKSUM)
    return events.count


def _parameters(schema: pa.Schema) -> Iterator[_Parameter]:
    for column in schema.names:
        kind, _, rest = column.partition("_")
        if kind == "height":
            yield _Parameter(column, f"{rest}-H", f"{rest} height ({{unit}})")
        elif kind == "area":
            yield _Parameter(column, f"{rest}-A", f"{rest} area ({{unit}} us)", 1e6)
        elif kind == "i":
            yield _Parameter(column, column, "Stokes intensity ({unit} us)", 1e6)
        elif kind in ("q", "u", "v"):
            yield _Parameter(column, column, f"Stokes {kind.upper()} over I")
        elif kind == "dop":
            yield _Parameter(column, column, "degree of polarisation")
        elif column in _NUMBERED:
            name = _NUMBERED[column]
            yield _Parameter(column, name, f"{column}: n is keyword {_keyword(column)}n, 0 is none")
    yield _Parameter("width_s", "Width", "width (us)", 1e6)
    if "score" in schema.names:
        yield _Parameter("score", "Score", "score of the top class")
    bits = " + ".join(f"{flag.value} {name.lower()}" for name, flag in Flag.__members__.items())
    yield _Parameter("flags", "Flags", f"sum of {bits}")
    yield _Parameter("run", "Run", "run of the node")


def _keyword(column: str) -> str:
    return "LABEL" if column == "top_class" else _NUMBERED[column].upper()


class _EventSpool:
    def __init__(self, schema: pa.Schema, classes: list[str], spool: IO[bytes]) -> None:
        self._parameters, self._spool = list(_parameters(schema)), spool
        self._row = np.dtype([("utc_us", "<f8"), ("values", "<f4", len(self._parameters))])
        # NaN until a parameter has had a value. One that never has, such as an unseen `v`, is left out.
        self._highest = np.full(len(self._parameters), np.nan, np.float32)
        self._first_us, self._last_us = math.inf, -math.inf
        self.count = 0
        # The values met so far, in order. Labels start with the models' classes, so files number them alike.
        self.texts: dict[str, dict[str, None]] = {name: {} for name in (*_NUMBERED, *_STATED)}
        self.texts["label"] = self.texts["top_class"] = dict.fromkeys(classes)

    def add(self, table: pa.Table) -> None:
        for column in self.texts.keys() & table.column_names:
            self.texts[column].update(dict.fromkeys(table[column].unique().drop_null().to_pylist()))
        rows = np.empty(len(table), self._row)
        rows["utc_us"] = to_floats(table["time_utc"].cast(pa.int64()))
        for at, parameter in enumerate(self._parameters):
            rows["values"][:, at] = self._numbers(table, parameter.column) * parameter.scale
        self._highest = np.fmax(self._highest, np.fmax.reduce(rows["values"]))
        self._first_us = np.fmin.reduce(rows["utc_us"], initial=self._first_us)
        self._last_us = np.fmax.reduce(rows["utc_us"], initial=self._last_us)
        self._spool.write(rows.tobytes())
        self.count += len(rows)

    def _numbers(self, table: pa.Table, column: str) -> NDArray[np.float64]:
        if column == "flags":
            return to_floats(pc.index_in(table[column], from_values(FLAG_NAMES, pa.string())))
        if column in _NUMBERED:
            known = from_values(self.texts[column], pa.string())
            return np.nan_to_num(to_floats(pc.index_in(table[column], known)) + 1)
        return to_floats(table[column])

    @property
    def data_bytes(self) -> int:
        return 4 * self.count * (1 + int(np.count_nonzero(~np.isnan(self._highest))))

    @property
    def _began_us(self) -> int:
        """The whole second that $BTIM states, from which Time counts."""
        return int(self._first_us // 1e6) * 1_000_000

    def rows(self) -> Iterator[NDArray[np.float32]]:
        self._spool.seek(0)
        while chunk := self._spool.read(_ROWS_PER_COPY * self._row.itemsize):
            rows = np.frombuffer(chunk, self._row)
            time_s = (rows["utc_us"] - self._began_us) / 1e6
            values = rows["values"][:, ~np.isnan(self._highest)]
            yield np.ascontiguousarray(np.column_stack([time_s, values]), "<f4")

    def keywords(self) -> dict[str, object]:
        began, ended = map(utc_from_microseconds, (self._began_us, int(self._last_us)))
        time = _Parameter("time_utc", "Time", "seconds since START_UTC"), (ended - began).total_seconds()
        others = zip(self._parameters, self._highest.tolist(), strict=True)
        parameters = [time, *(pair for pair in others if not math.isnan(pair[1]))]
        stated = {name.upper(): ", ".join(self.texts[name]) for name in _STATED}
        keywords: dict[str, object] = {
            "$BYTEORD": "1,2,3,4",
            "$DATATYPE": "F",
            "$MODE": "L",
            "$PAR": len(parameters),
            "$TOT": self.count,
            "$TIMESTEP": 1,
            "$DATE": f"{began.day:02}-{_MONTHS[began.month - 1]}-{began.year}",
            "$BTIM": f"{began:%H:%M:%S}",
            "$ETIM": f"{ended:%H:%M:%S}",
            "$COM": f"Origin: {stated['ORIGIN']}. Times are UTC. Labels are raw, not corrected counts.",
            "START_UTC": iso(began),
            "END_UTC": iso(ended),
            **stated,
        }
        for number, (parameter, highest) in enumerate(parameters, start=1):
            keywords |= {
                # The standard forbids commas in a short name.
                f"$P{number}N": parameter.name.replace(",", ";"),
                f"$P{number}S": parameter.description.replace("{unit}", stated["UNIT"]),
                f"$P{number}B": 32,
                f"$P{number}E": "0,0",
                f"$P{number}R": max(math.floor(highest), 0) + 1,
            }
        for column in _NUMBERED:
            keywords |= {f"{_keyword(column)}{at}": text for at, text in enumerate(self.texts[column], 1)}
        return keywords


def _site_keywords(site: Site, instrument: str, uuid: str) -> dict[str, object]:
    standard = {"institution": "$INST", "project": "$PROJ", "creator_name": "$EXP", "name": "$SRC"}
    declared = {standard.get(key, key.upper()): value for key, value in site.model_dump().items()}
    return {"$CYT": instrument, "$SYS": f"polarpulse {__version__}", "NODE_UUID": uuid, **declared}


def segments_before_data(keywords: dict[str, object], data_bytes: int) -> bytes:
    """HEADER and TEXT. The standard allows no empty value, so such a keyword is left out."""

    def text(first: int) -> bytes:
        # Padded, so that the offsets do not depend on their own length.
        layout = {"$BEGINDATA": f"{first:020}", "$ENDDATA": f"{first + data_bytes - 1:020}"}
        absent = dict.fromkeys(("$BEGINANALYSIS", "$ENDANALYSIS", "$BEGINSTEXT", "$ENDSTEXT", "$NEXTDATA"), 0)
        pairs = (pair for pair in {**layout, **absent, **keywords}.items() if pair[1] not in (None, ""))
        words = (str(word).replace(_DELIMITER, " ") for pair in pairs for word in pair)
        return _DELIMITER.join(["", *words, ""]).encode()

    first = _HEADER_BYTES + len(text(0))
    last = first + data_bytes - 1
    data = (first, last) if last <= _LARGEST_HEADER_OFFSET else (0, 0)
    offsets = "".join(f"{offset:>8}" for offset in (_HEADER_BYTES, first - 1, *data, 0, 0))
    return f"FCS3.1    {offsets}".encode() + text(first)
