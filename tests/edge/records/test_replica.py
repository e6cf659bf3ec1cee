import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from edge.contracts.errors import PolarpulseError
from edge.records import replica
from edge.records.schema import create_database
from edge.runtime import run
from edge.updates.install import install_model
from tests.support.bundles import variant
from tests.support.signals import seawater_counts
from tests.support.simulated_water import run_node

WATER = seawater_counts(25)


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(replica, "PAGE_BYTES", 20_000)
    monkeypatch.setattr(run, "COMMIT_BYTES", 10_000)


@pytest.fixture
def recorded(node):
    install_model(node, variant())
    run_node(node, [WATER] * 4)
    return node


def copy(node, before_request=lambda _: None):
    """Returns the bytes that crossed the link."""
    sizes, shares = [], []

    def ask(what, **details):
        before_request(what)
        header, blobs = getattr(replica, what)(node, **json.loads(json.dumps(details)))
        sizes.append(len(json.dumps(header)) + len(blobs))
        return json.loads(json.dumps(header)), blobs

    replica.update_copy(node.parent / "copy" / "records.sqlite", replica.identity(node), ask, shares.append)
    assert not shares or sum(shares) == pytest.approx(1)
    return sum(sizes)


def sql(folder, statement):
    with closing(sqlite3.connect(folder / "records.sqlite")) as database, database:
        return database.execute(statement).fetchall()


def contents(folder):
    tables = sql(folder, "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'")
    return {name: sorted(sql(folder, f"SELECT * FROM {name}"), key=repr) for (name,) in tables}


def test_a_copy_equals_the_node_and_only_news_is_sent_again(recorded, tmp_path):
    everything = copy(recorded)
    assert contents(tmp_path / "copy") == contents(recorded)
    assert copy(recorded) < 1000 < everything / 50
    sql(recorded, "UPDATE intervals SET end_frame = end_frame + 1")
    sql(recorded, "UPDATE runs SET ending = 'later'")
    run_node(recorded, [WATER[:20_000]])
    assert copy(recorded) < everything / 2
    assert contents(tmp_path / "copy") == contents(recorded)


def test_a_copy_stands_for_one_moment_and_never_holds_the_log_back(recorded, tmp_path):
    moment, pages = contents(recorded), []

    def go_on_recording(request):
        if request == "page":
            run_node(recorded, [WATER[:20_000]])
            is_busy, *_ = sql(recorded, "PRAGMA wal_checkpoint(TRUNCATE)")[0]
            pages.append(is_busy)

    copy(recorded, go_on_recording)
    assert len(pages) > 5
    assert not any(pages)
    assert contents(tmp_path / "copy") == moment


def test_a_copy_that_was_cut_off_goes_on_from_there(recorded, tmp_path):
    for allowed in range(100):
        requests = iter(range(allowed))
        try:
            copy(recorded, lambda _, requests=requests: next(requests))
            break
        except StopIteration:
            assert sql(tmp_path / "copy", "SELECT * FROM runs") == []
    assert allowed > 2
    assert contents(tmp_path / "copy") == contents(recorded)


def test_what_the_node_drops_stays_in_the_copy(recorded, tmp_path):
    copy(recorded)
    kept = contents(tmp_path / "copy")
    run_node(recorded, [WATER])
    for statement in (
        "DELETE FROM blocks",
        "DELETE FROM waveforms",
        "UPDATE runs SET particles_dropped = particles",
    ):
        sql(recorded, statement)
    copy(recorded)
    now = contents(tmp_path / "copy")
    assert (now["blocks"], now["waveforms"]) == (kept["blocks"], kept["waveforms"])
    assert sql(tmp_path / "copy", "SELECT particles, particles_dropped FROM runs") == [(100, 0), (25, 25)]


@pytest.mark.parametrize("runs_since", [0, 2])
def test_records_restored_from_a_backup_are_not_mixed_with_the_copy(recorded, tmp_path, runs_since):
    backup = (recorded / "records.sqlite").read_bytes()
    run_node(recorded, [WATER])
    copy(recorded)
    kept = contents(tmp_path / "copy")
    for path in recorded.glob("records.sqlite*"):
        path.unlink()
    (recorded / "records.sqlite").write_bytes(backup)
    for _ in range(runs_since):
        run_node(recorded, [WATER])
    with pytest.raises(replica.DivergedError):
        copy(recorded)
    assert contents(tmp_path / "copy") == kept


@pytest.mark.parametrize("runs_since", [0, 1])
def test_nor_is_a_backup_that_ends_within_the_copys_last_interval(recorded, runs_since):
    copy(recorded)
    sql(recorded, "UPDATE intervals SET end_frame = end_frame / 2, closed = 0")
    for _ in range(runs_since):
        run_node(recorded, [WATER])
    with pytest.raises(replica.DivergedError):
        copy(recorded)


def test_a_copy_goes_on_through_its_nodes_migration(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "fixtures/node-schema-1.tar.xz", tmp_path)
    copy(tmp_path / "north")
    run_node(tmp_path / "north", [WATER])
    copy(tmp_path / "north")
    assert contents(tmp_path / "copy") == contents(tmp_path / "north")


def test_another_schema_or_a_database_replaced_meanwhile_is_refused(recorded):
    with pytest.raises(PolarpulseError, match="has no log"):
        replica.page(recorded, replica.identity(recorded)["uuid"], "missing", [0, 1], [])

    def replace(_):
        for path in recorded.glob("records.sqlite*"):
            path.unlink()
        create_database(recorded / "records.sqlite")

    with pytest.raises(PolarpulseError, match="replaced while"):
        copy(recorded, replace)
    sql(recorded, "ALTER TABLE runs ADD COLUMN novelty")
    with pytest.raises(PolarpulseError, match="another schema"):
        copy(recorded)
