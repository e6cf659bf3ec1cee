"""What a heartbeat says of the node. It beats whatever state the node or its database is in."""

import json
import time
from pathlib import Path
from typing import Any

from edge import __version__
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import require_lasting
from edge.contracts.settings import read_settings
from edge.records.clock import anchor_at, utc_from_microseconds
from edge.records.reader import Records
from edge.records.retention import storage_outlook
from edge.updates.install import installed_model_id
from edge.updates.standing import read_standing

_TOTALS = ("particles", "samples_read", "samples_lost", "health")


def read_vitals(node: Path, running: bool) -> dict[str, Any]:
    now = anchor_at(0, time.monotonic_ns(), live=True)
    vitals: dict[str, Any] = {
        "time_utc": utc_from_microseconds(now.utc_ns // 1000).isoformat(timespec="seconds"),
        "clock": now.quality,
        "software": __version__,
        "running": running,
        **dict.fromkeys(("model_id", "days_left", "ending", "updates", "problem", *_TOTALS)),
    }
    try:
        vitals["model_id"] = installed_model_id(node)
        vitals["updates"] = {
            subject: read_standing(node, subject).model_dump(exclude={"subject"}, exclude_defaults=True)
            for subject in ("model", "configuration")
        }
        with Records(node) as records:
            totals = records.totals()
            vitals |= {key: totals[key] for key in _TOTALS}
            vitals["ending"] = totals["last_run"] and totals["last_run"]["ending"]
            vitals["days_left"] = storage_outlook(records, read_settings(node)).days_left
        require_lasting(node)
    except (PolarpulseError, OSError) as error:
        vitals["problem"] = str(error)
    # JSON has no NaN.
    return dict(json.loads(json.dumps(vitals), parse_constant=lambda _: None))
