"""A recording as a node, so that whatever reads a node's sample reads it too."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from edge.contracts.bundle import Bundle
from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.settings import DATABASE_FILE, INSTRUMENT_FILE, SETTINGS_FILE, NodeSettings
from edge.contracts.sidecar import read_sidecar
from edge.pulses.sampler import MOST_PER_INTERVAL
from edge.records.schema import create_database
from edge.records.shore.folder import write_toml
from edge.runtime.run import AcquisitionRun
from edge.updates.install import install_model
from host.readers.recordings import open_lab_recording

_INTERVAL_S = 5.0


@contextmanager
def as_node(path: Path, instrument: Instrument, model: Bundle | None = None) -> Iterator[Path]:
    """A temporary folder into which the stream has been replayed, with every pulse in the sample."""
    tables = {
        "name": "recording",
        "model": {"allow_simulated": True},
        "intervals": {"length_s": _INTERVAL_S},
        "storage": {"sample_per_minute": MOST_PER_INTERVAL * 60 / _INTERVAL_S},
    }
    with TemporaryDirectory() as folder, closing(open_lab_recording(path, instrument)) as source:
        if source.segmented:
            raise PolarpulseError(
                f"{path}: holds segmented pulses, which have no time; give a stream or a node"
            )
        # Pages name a node by its folder.
        node = Path(folder) / path.name
        write_toml(node / SETTINGS_FILE, tables)
        write_toml(node / INSTRUMENT_FILE, source.instrument.model_dump(exclude_none=True))
        create_database(node / DATABASE_FILE)
        if model:
            install_model(node, model)
        AcquisitionRun(node, validate(NodeSettings, tables, path), source).run(
            None, read_sidecar(path).start_utc
        )
        yield node
