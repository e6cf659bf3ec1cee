from pathlib import Path

import pytest
from matplotlib.image import imread

from host.demo import MARKER, run_demo


def test_the_demo_counts_what_was_simulated_and_replaces_an_earlier_one(tmp_path):
    (tmp_path / MARKER).touch()
    (tmp_path / "node").mkdir()
    (tmp_path / "node" / "node.toml").touch()
    result = run_demo(tmp_path, pulses_per_class=400)
    rows = result["classes"].values()
    total = sum(row["true"] for row in rows)
    # About a tenth of the harbour's particles are too dim to trigger.
    assert 0.75 * total < sum(row["counted"] for row in rows) <= total
    bloom = result["classes"][result["bloom"]]
    assert bloom["corrected"] == pytest.approx(bloom["true"], rel=0.25)
    cultured = [row for name, row in result["classes"].items() if name not in ("unknown", "no label")]
    assert sum(abs(row["corrected"] - row["true"]) for row in cultured) < 0.06 * total
    assert (result["origin"], result["accuracy"] > 0.7) == ("simulated", True)
    assert imread(result["picture"]).std() > 0.1
    # From the simulator's classes.toml, by way of the bundle and the node's records.
    page = Path(result["report"]).read_text(encoding="utf-8")
    assert ("Conticribra weissflogii" in page, "Particles per mL" in page) == (True, True)
    assert "karenia above 500 per mL" in page
