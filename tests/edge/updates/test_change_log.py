"""The change log, on the node and ashore."""

import json
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import tomli_w
from typer.testing import CliRunner

from edge.cli.main import app as edge_app
from edge.contracts.settings import read_node_instrument
from edge.pulses.classifier import Classifier
from edge.records.changes import read_changes
from edge.records.database import NodeDatabase
from edge.records.reader import Records
from edge.records.salvage import SALVAGED_FOLDER, salvage
from edge.updates import change_log, settings_supervisor
from edge.updates.install import apply_update, install_model
from host.cli.main import app as host_app
from tests.edge.updates.harness import configure
from tests.support.bundles import variant
from tests.support.calibrations import table
from tests.support.fleet import deliver, messages_of, sql

SPRING, SUMMER = variant(name="spring"), variant(name="summer")
OLD, NEW = f"spring ({SPRING.model_id})", f"summer ({SUMMER.model_id})"
ALERT = '{{watch="total", above_per_s={}}}'


def changes_of(node):
    with Records(node) as records:
        return read_changes(records)


def log_of(node):
    return [(one.subject, one.route, one.rollback, *one.lines) for one in changes_of(node)]


def test_each_update_is_logged_with_its_route_and_values_and_goes_ashore(node, tmp_path):
    install_model(node, SPRING)
    apply_update(node, "model", SUMMER.packed, route="mqtt")
    install_model(node, SUMMER)
    apply_update(node, "rollback", b"model", route="ssh")
    configure(node, {"intervals.length_s": "300", "alerts": f"[{ALERT.format(5)}, {ALERT.format(7)}]"})
    settings = node / "node.toml"
    settings.write_text(f"# A comment is no change.\n{settings.read_text()}".replace("s = 7", "s = 8"))
    configure(node, {"alerts": f"[{ALERT.format(8)}]", "site.name": "Nord\x1b\nbøye"})
    rest = "for_s = 300, clear_below = 0.5"
    five, seven = (f'watch = "total", above_per_s = {level}, {rest}' for level in (5, 7))
    assert log_of(node) == [
        ("beginning", "unknown", None),
        ("model", "folder", None, f"model: none -> {OLD}"),
        ("model", "mqtt", None, f"model: {OLD} -> {NEW}"),
        ("model", "ssh", "on request", f"model: {NEW} -> {OLD}"),
        (
            *("settings", "folder", None, "intervals.length_s: 60 -> 300"),
            *(f"alerts[1]: none -> {five}", f"alerts[2]: none -> {seven}"),
        ),
        ("settings", "hand", None, "alerts[2].above_per_s: 7 -> 8"),
        ("settings", "folder", None, f"alerts[1]: {five} -> none", r'site.name: none -> "Nord\u001b\nbøye"'),
    ]
    for _ in range(2):
        deliver(tmp_path / "store", messages_of(node))
    assert changes_of(tmp_path / "store/north") == changes_of(node)
    text = CliRunner().invoke(edge_app, ["changes", str(node)]).stdout
    assert f"model rolled back by SSH: on request\n    model: {NEW} -> {OLD}\n" in text
    ashore = json.loads(CliRunner().invoke(host_app, ["changes", str(tmp_path / "store"), "--json"]).stdout)
    assert ashore["changes"][2]["differences"] == [{"key": "model", "old": OLD, "new": NEW}]
    assert ashore["changes"][2]["node"] == "north"
    aside = NodeDatabase(node).set_aside()
    salvage(aside, node, may_wait=False)
    assert changes_of(aside / SALVAGED_FOLDER) == changes_of(tmp_path / "store/north")


def test_a_calibration_is_logged_with_its_id(node):
    plain = read_node_instrument(node)
    described = plain.model_dump(exclude_none=True) | {"calibration": table(plain.channels, np.eye(4))}
    configure(node, instrument=tomli_w.dumps(described))
    subject, _, _, first, *_ = log_of(node)[-1]
    assert (subject, first) == (
        "calibration",
        f"calibration id: none -> {read_node_instrument(node).calibration_id}",
    )


def test_a_running_node_logs_an_edit_and_its_own_rollback_once_the_database_is_free(node, start, monkeypatch):
    def failing(self, *given, decide=Classifier.decide):
        return (
            1 / 0 if self.bundle.manifest.name == "summer" and len(given[0]) == 50 else decide(self, *given)
        )

    install_model(node, SPRING)
    install_model(node, SUMMER)
    (node / "node.toml").write_text("[intervals]\nlength_s = 30")
    monkeypatch.setattr(settings_supervisor, "_LOG_RETRY_S", 0)
    live = start(node)
    assert log_of(node)[-1] == ("settings", "hand", None, "intervals.length_s: 60 -> 30")
    monkeypatch.setattr(Classifier, "decide", failing)
    with monkeypatch.context() as patch:
        patch.setattr(change_log, "open_database", lambda *_, **__: sqlite3.connect(node))
        assert "model rolled back" in live.sample(3).kinds
        assert log_of(node)[-1][0] == "settings"
    live.poll()
    subject, route, reason, line = log_of(node)[-1]
    assert (subject, route, line) == ("model", "node", f"model: {NEW} -> {OLD}")
    assert "failed on a batch" in reason


def test_a_damaged_database_fails_no_update_and_a_wrong_clock_is_corrected(node):
    install_model(node, SPRING)
    sql(node, "UPDATE changes SET quality = 'unsynchronised', boot_id = 'b', monotonic_ns = 5e9, utc_ns = 0")
    assert "(clock not synchronised)" in CliRunner().invoke(edge_app, ["changes", str(node)]).stdout
    sql(node, "INSERT INTO clock_fixes VALUES (1, 'b', 9e9, 1e18)")
    assert {(one.clock, one.time_utc.timestamp()) for one in changes_of(node)} == {("corrected", 1e9 + 5)}
    sql(node, "UPDATE changes SET differences = '[[1'")
    assert log_of(node)[-1][-1] == "values: damaged -> damaged"
    (node / "records.sqlite").write_bytes(b"damaged" * 1000)
    assert install_model(node, SUMMER).standing.id == SUMMER.model_id


def test_a_released_nodes_history_is_worked_out_from_its_runs(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "fixtures/node-schema-1.tar.xz", tmp_path)
    node = tmp_path / "north"
    sql(node, "UPDATE runs SET settings = json_set(settings, '$.model.cpu_share', 0.5) WHERE id = 2")
    before = log_of(node)
    assert [entry[:2] for entry in before] == [("model", "unknown"), ("settings", "unknown")]
    assert "model.cpu_share: 0.8 -> 0.5" in before[1]
    sql(node, "UPDATE anchors SET quality = 'synchronised', utc_ns = 1e18 + run * 1e12")
    install_model(node, SUMMER)
    assert [entry[0] for entry in log_of(node)] == ["model", "settings", "beginning", "model"]
