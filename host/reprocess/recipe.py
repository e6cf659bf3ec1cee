"""What is run over an archive, and where its results go."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from edge import __version__
from edge.acquire.effective_instrument import amend
from edge.contracts.bundle import Bundle
from edge.contracts.calibration import Calibration
from edge.contracts.instrument import Instrument
from edge.contracts.sidecar import Sidecar
from edge.records.reader import ModelEntry
from host.export.particle_tables import NODE_COLUMNS, TableMaker

OWN_CALIBRATION = "own"


@dataclass(frozen=True)
class Recipe:
    bundle: Bundle
    # What recordings are read with. A node's waveforms come with the instrument of their run.
    instrument: Instrument
    # In place of the one that each recording or run carries.
    calibration: Calibration | None = None
    # Overrides every recording's sidecar.
    reading: Sidecar | None = None

    def partition(self, out: Path) -> Path:
        """The keys differ from every column's name, as readers of such folders make columns of them."""
        calibration = self.calibration.id if self.calibration else OWN_CALIBRATION
        return out / f"model={self.bundle.model_id}" / f"calibration={calibration}"

    def calibrated(self, instrument: Instrument, source: str) -> Instrument:
        return amend(instrument, source, calibration=self.calibration) if self.calibration else instrument

    def fingerprint(self, content: str) -> str:
        """Of all that decides the rows of an input whose own hash is `content`."""
        parts = (
            __version__,
            self.bundle.model_id,
            self.instrument.model_dump_json(),
            self.calibration and self.calibration.id,
            self.reading and self.reading.model_dump_json(exclude_unset=True),
            content,
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def schema(self) -> pa.Schema:
        """One for streams, cut windows and waveforms, so that the files read as a single table."""
        manifest = self.bundle.manifest
        model = ModelEntry(self.bundle.model_id, manifest.origin, manifest.classes)
        own = pa.schema({"source": pa.string(), "sample": pa.string(), **NODE_COLUMNS})
        tables = (TableMaker(self.instrument, cut, "unknown").empty(model) for cut in (False, True))
        return pa.unify_schemas([*(table.schema for table in tables), own])
