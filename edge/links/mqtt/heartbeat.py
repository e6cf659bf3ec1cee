import json  # SHIM
from pathlib import Path  # SHIM
from typing import Any  # SHIM

from edge.contracts.messages import to_json  # SHIM
from edge.links.context import read_health  # SHIM


def read_vitals(node: Path, running: bool) -> dict[str, Any]:  # SHIM
    return dict(json.loads(to_json(read_health(node, running))))  # SHIM
