"""Print the tables of docs/figures.md: `python -m tests.benchmarks [all | NAME ...]`. By default, speed."""

import subprocess
import sys
import tempfile

SPEED = (
    "node",
    "interfaces",
    "polling",
    "latency",
    "simulator",
    "reading",
    "collect",
    "dashboard",
    "fleet",
    "reprocess",
)
OTHERS = (
    *("trigger", "photometer", "shapes", "accuracy", "calibration", "quantification", "concentrations"),
    *("natural_water", "sample", "sizes"),
    *("faults", "swaps", "power_cuts", "soak", "mixtures", "schedule", "taos", "defocus"),
    *("notifications", "sensors", "daq"),
)

failed = []
for name in SPEED + OTHERS if sys.argv[1:] == ["all"] else sys.argv[1:] or SPEED:
    print(f"\n{name}", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        arguments = [cache] if name in ("quantification", "natural_water") else []
        if subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}", *arguments]).returncode:
            failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
