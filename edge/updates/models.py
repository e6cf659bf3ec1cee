"""The bundles that a node holds."""

from pathlib import Path

from edge.contracts.bundle import SUFFIX, Bundle, read_bundle
from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import MODELS_FOLDER
from edge.updates.version_store import STORED_NAME, Ledger, read_ledger, write_ledger


def model_path(node: Path, model_id: str) -> Path:
    return node / MODELS_FOLDER / f"{model_id}{SUFFIX}"


def installed_model_id(node: Path) -> str | None:
    return read_ledger(node).model.current_id


def read_installed_model(node: Path, model_id: str) -> Bundle:
    bundle = read_bundle(model_path(node, model_id))
    if bundle.model_id != model_id:
        raise PolarpulseError(
            f"{bundle.source}: holds model {bundle.model_id}, not this one; deploy it again"
        )
    return bundle


def commit_models(node: Path, ledger: Ledger) -> None:
    """Write the ledger, then delete the bundles that it does not name, and any that a power cut left half."""
    write_ledger(node, ledger)
    kept = {model_path(node, version.id) for version in ledger.model.versions}
    for path in set((node / MODELS_FOLDER).glob(f"*{SUFFIX}")) - kept:
        if STORED_NAME.match(path.name) or (path.name.startswith(".") and STORED_NAME.search(path.name)):
            path.unlink(missing_ok=True)
