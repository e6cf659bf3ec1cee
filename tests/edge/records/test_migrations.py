"""Databases of older schemas, and cards that cannot be written to."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from edge.records import migrations
from edge.records.schema import create_database, open_database
from tests.support.disks import Card, fill, needs_card, needs_small_disk, small_disk
from tests.support.fleet import sql
from tests.support.simulated_water import intervals_of, run_node, water

FIXTURES = Path(__file__).parents[2] / "fixtures"
FOLDERS = ["north", "fleet/north"]
# Migrates, and stops dead before the statement of this number, with what it has written so far on the disk.
INTERRUPTED = """
import itertools, os, sqlite3, sys
from edge.records.migrations import migrate
database, numbers = sqlite3.connect(sys.argv[1]), itertools.count()
database.execute("PRAGMA cache_size = 1")
database.set_trace_callback(lambda _: next(numbers) == int(sys.argv[2]) and os._exit(9))
migrate(database)
os._exit(0)
"""


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(FIXTURES / "node-schema-1.tar.xz", tmp_path / "released")
    return tmp_path / "released"


def layout(folder):
    names = sql(folder, "SELECT type, name FROM sqlite_master ORDER BY name")
    columns = [sql(folder, f"PRAGMA {kind}_info({name})") for kind, name in names]
    return sql(folder, "PRAGMA user_version"), names, columns


def migrate(folder):
    open_database(folder / "records.sqlite", writable=True).close()


def interrupt(folder, statement):
    """Whether the migration ended before that statement."""
    command = [sys.executable, "-c", INTERRUPTED, folder / "records.sqlite", str(statement)]
    code = subprocess.run(command).returncode
    assert code in (0, 9)
    return not code


@pytest.mark.parametrize("name", FOLDERS)
def test_a_reader_leaves_an_old_schema_alone_and_a_writer_makes_it_the_new(released, tmp_path, name):
    folder = released / name
    content, intervals = (folder / "records.sqlite").read_bytes(), intervals_of(folder)
    with closing(open_database(folder / "records.sqlite", writable=False)) as database:
        assert database.execute("SELECT token FROM runs").fetchone()[0] is None
    assert (folder / "records.sqlite").read_bytes() == content
    migrate(folder)
    create_database(tmp_path / "records.sqlite", ashore=name != "north")
    assert layout(folder) == layout(tmp_path)
    assert intervals_of(folder) == intervals != []


@pytest.mark.parametrize("name", FOLDERS)
def test_a_migration_that_is_killed_at_any_statement_changes_nothing(released, name):
    folder = released / name
    before, intervals = layout(folder), intervals_of(folder)
    for statement in range(100):
        if interrupt(folder, statement):
            break
        assert layout(folder) == before
    assert statement > 5
    assert sql(folder, "PRAGMA user_version") == [(migrations.SCHEMA_VERSION,)]
    assert intervals_of(folder) == intervals


@needs_card()
def test_a_migration_survives_a_power_cut(released, tmp_path):
    intervals = intervals_of(released / "north")
    with Card(tmp_path / "card") as card:
        node = shutil.copytree(released / "north", card.folder / "north")
        os.sync()
        for statement, version in ((5, 1), (1000, migrations.SCHEMA_VERSION)):
            interrupt(node, statement)
            card.cut_power()
            card.restore_power()
            assert sql(node, "PRAGMA user_version") == [(version,)]
        run_node(node, [water(0.2).samples])
        assert intervals_of(node)[:-1] == intervals
        assert not (node / "damaged").exists()


@pytest.mark.parametrize("trouble", ["read-only", "full"])
@pytest.mark.parametrize("beside", [(), ("-wal",), ("-wal", "-shm")])
@needs_small_disk()
def test_a_card_that_cannot_be_written_is_read_whole_with_its_log(released, tmp_path, trouble, beside):
    node = released / "north"
    with small_disk(tmp_path / "card", 8) as card:
        shutil.copytree(node, card / "north")
        with closing(sqlite3.connect(node / "records.sqlite")) as writer:
            with writer:
                writer.execute("DELETE FROM intervals WHERE id = 1 AND ?", (bool(beside),))
            for suffix in beside:
                shutil.copy(node / f"records.sqlite{suffix}", card / "north")
        if trouble == "full":
            fill(card)
        else:
            subprocess.run(["mount", "-o", "remount,ro", card], check=True)
        for _ in range(2):
            assert intervals_of(card / "north") == intervals_of(node)
