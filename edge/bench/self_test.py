"""What new software must show on the board before it is given the node. The node itself is only read."""

import hashlib
import importlib
import io
import pkgutil
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import edge
from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import DATABASE_FILE
from edge.pulses.classifier import Classifier
from edge.records.migrations import SCHEMA_VERSION
from edge.records.schema import DamagedRecords, open_database
from edge.updates import baseline_metrics, signing
from edge.updates.configuration import Configuration
from edge.updates.link_fallback import LINK_TIMEOUT_S
from edge.updates.probation import PROBATION_S
from edge.updates.software.builds import apply_patch, make_patch
from edge.updates.version_store import installed_model_id, read_installed_model

# Probation may take this many times as long as the schedule needs for it.
_PATIENCE = 3


def import_everything() -> None:
    """This also leaves the bytecode, which a service may not write."""
    modules = [module.name for module in pkgutil.walk_packages(edge.__path__, "edge.")]
    for name in ("gpiod", "spidev", *modules):
        if name != "edge.__main__":
            importlib.import_module(name)


def self_test(node: Path) -> dict[str, float]:
    """Returns what the ledger needs to know. A buoy's launcher reads these keys, so none may go."""
    import_everything()
    schedule = Configuration.of(node).parsed()[0].schedule
    if model_id := installed_model_id(node):
        Classifier(read_installed_model(node, model_id))
    # Damage is no reason to refuse what may be its cure, but a schema that is too new is.
    if (node / DATABASE_FILE).exists():
        with suppress(DamagedRecords), closing(open_database(node / DATABASE_FILE, writable=False)):
            pass
    with tempfile.TemporaryDirectory() as scratch:
        _rehearse_upgrade(Path(scratch))
    needed_s = schedule.every_s * (PROBATION_S / schedule.sample_s + 1) if schedule else PROBATION_S
    run_before, per_s_before = baseline_metrics.latest_run(node)
    return {
        "records_schema": SCHEMA_VERSION,
        "deadline_s": LINK_TIMEOUT_S + _PATIENCE * needed_s,
        "run_before": run_before,
        "per_s_before": per_s_before,
    }


def _rehearse_upgrade(folder: Path) -> None:
    """Software that cannot take a signed patch could never be replaced over the air."""
    key, patch = Ed25519PrivateKey.generate(), make_patch({"file": b"new"}, {})
    signing.trust_owner(folder, signing.as_pem(key.public_key()))
    update = signing.SignedUpdate(
        node="rehearsal",
        epoch="",
        counter=signing.read_counter(folder).counter + 1,
        kind="software",
        size=len(patch),
        sha256=hashlib.sha256(patch).hexdigest(),
    )
    verified = signing.verify_update(folder, update.node, signing.sign_update(update, key))
    signing.consume_update(folder, verified, patch)
    apply_patch(io.BytesIO(patch), folder, {}, folder / "build", 0)
    if (folder / "build/file").read_bytes() != b"new":
        raise PolarpulseError("it does not unpack an upgrade as it was sent")
