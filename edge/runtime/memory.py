"""How much memory this process has needed."""

import re
from pathlib import Path

# getrusage would also count what the parent held when it started this process.
_STATUS = Path("/proc/self/status")


def peak_memory_mb() -> float | None:
    found = re.search(rb"VmHWM:\s*(\d+) kB", _STATUS.read_bytes()) if _STATUS.exists() else None
    return round(int(found[1]) * 1024 / 1e6, 1) if found else None
