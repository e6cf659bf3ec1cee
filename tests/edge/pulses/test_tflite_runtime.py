"""The node on tflite-runtime with NumPy 1, which is all that some boards have."""

import os
import subprocess
import sys

import numpy as np
import pytest

from edge.contracts.particles import concatenate
from edge.records.reader import Records
from edge.updates.install import install_model
from tests.support.bundles import variant
from tests.support.commands import run
from tests.support.signals import seawater_counts

# A folder that holds `pip install --target FOLDER "numpy<2" tflite-runtime`.
SITE = os.environ.get("POLARPULSE_TFLITE_SITE")
WITHOUT_LITERT = """
import sys
sys.modules["ai_edge_litert"] = None
import numpy
assert numpy.__version__.startswith("1.")
from edge.cli.main import main
main()
"""


@pytest.mark.skipif(not SITE, reason="POLARPULSE_TFLITE_SITE is not set")
def test_it_labels_as_litert_does_but_for_rounding(node, tmp_path):
    install_model(node, variant())
    np.save(tmp_path / "water.npy", seawater_counts(500))
    arguments = ["run", node, "--source", tmp_path / "water.npy"]
    run("edge", *arguments)
    subprocess.run(
        [sys.executable, "-c", WITHOUT_LITERT, *arguments], env=os.environ | {"PYTHONPATH": SITE}, check=True
    )
    with Records(node) as records:
        ours, theirs = (
            concatenate([block[2] for block in records.blocks(records.block_ids(run))]) for run in (1, 2)
        )
    assert np.array_equal(ours.heights, theirs.heights)
    assert np.mean(ours.top_class == theirs.top_class) >= 0.98
    assert np.abs(ours.score - theirs.score).mean() < 0.01
