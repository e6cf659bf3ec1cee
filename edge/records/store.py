from edge.records.database import NodeDatabase as Store  # noqa  # SHIM
from edge.records.database import DAMAGED_FOLDER as DAMAGED_FOLDER  # noqa  # SHIM

__all__ = ["DAMAGED_FOLDER", "Store"]  # SHIM
