"""One input's file of results. Its footer says what it was made from, so that one rename finishes both."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet

from edge.contracts.bundle import Bundle
from edge.contracts.errors import PolarpulseError
from edge.pulses.classifier import Classifier
from host.export.files import write_tables
from host.export.particle_tables import conformed, joined
from host.reprocess.inputs import Input
from host.reprocess.recipe import Recipe

_FINGERPRINT = b"polarpulse.fingerprint"

# An interpreter serves one thread, and a Dask worker may have several.
_this_thread = threading.local()
# Starting one redirects the standard error of the whole process for a moment.
_starting = threading.Lock()


@dataclass(frozen=True)
class Outcome:
    name: str
    state: Literal["processed", "up_to_date", "failed"]
    particles: int = 0
    # Why it failed, or else what may have cost accuracy.
    message: str | None = None


def failure(name: str, path: Path, error: BaseException) -> Outcome:
    if isinstance(error, PolarpulseError):
        # One about the model, say, would not tell which input it met.
        message = str(error) if str(path) in str(error) else f"{path}: {error}"
    elif isinstance(error, OSError) and error.strerror:
        message = f"{error.filename or path}: {error.strerror}"
    else:
        message = f"{path}: {type(error).__name__}: {' '.join(str(error).split())}"
    return Outcome(name, "failed", message=message)


def process(part: Input, recipe: Recipe, partition: Path) -> Outcome:
    """Bring one result up to date. This is what a worker runs."""
    try:
        return _process(part, recipe, partition / part.result_name)
    # The libraries behind the readers raise what they like on a damaged file.
    except Exception as error:
        return failure(part.name, part.path, error)


def _process(part: Input, recipe: Recipe, result: Path) -> Outcome:
    if not result.parent.is_dir():
        raise PolarpulseError(f"{result.parent}: is not there; a worker must see --out at this same path")
    state = part.state()
    fingerprint = recipe.fingerprint(part.content()).encode()
    if (particles := _rows_if_made_from(result, fingerprint)) is not None:
        return Outcome(part.name, "up_to_date", particles)
    # Should the rest fail, the rows of what the file used to hold must not pass for its own.
    result.unlink(missing_ok=True)
    schema = recipe.schema().with_metadata({_FINGERPRINT: fingerprint})
    caveats: list[str] = []

    def tables() -> Iterator[pa.Table]:
        yield schema.empty_table()
        for table in part.tables(recipe, _classifier(recipe.bundle), caveats.append):
            yield conformed(table, schema, {"source": pa.repeat(part.source, len(table))})
        if part.state() != state:
            raise PolarpulseError(f"{part.path}: changed while it was read; run again once it is complete")

    particles = write_tables(joined(tables()), result)
    return Outcome(part.name, "processed", particles, next(iter(caveats), None))


def _rows_if_made_from(result: Path, fingerprint: bytes) -> int | None:
    try:
        footer = pyarrow.parquet.read_metadata(result)
    except (OSError, pa.ArrowInvalid):
        return None
    return int(footer.num_rows) if (footer.metadata or {}).get(_FINGERPRINT) == fingerprint else None


def _classifier(bundle: Bundle) -> Classifier:
    classifier: Classifier | None = getattr(_this_thread, "classifier", None)
    if classifier is None or classifier.bundle.model_id != bundle.model_id:
        with _starting:
            classifier = _this_thread.classifier = Classifier(bundle)
    return classifier
