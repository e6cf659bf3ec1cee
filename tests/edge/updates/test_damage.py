"""Power cuts, files cut short and a full disk: the node starts, on the old version or the new."""

import io
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from edge.contracts.errors import PolarpulseError
from edge.updates import rpc
from edge.updates import version_store as ledger
from edge.updates.configuration import Configuration
from edge.updates.install import apply_update, install_model
from edge.updates.ledger_file import COPIES
from edge.updates.probation import read_update_status
from edge.updates.rpc import serve_requests
from edge.updates.settings_supervisor import SettingsSupervisor
from edge.updates.version_store import installed_model_id, model_path, read_ledger
from tests.edge.updates.harness import LiveNode, configure
from tests.support.bundles import variant

OLD, NEW = variant(name="old"), variant(name="new")
BOTH_FILES = {"name": "new", "trigger.threshold_sigma": "7"}


class PowerCut(BaseException):
    pass


def versions_after_start(node):
    run = LiveNode(node).stop()
    return Configuration.of(node), run.model_id


@pytest.mark.parametrize(
    "update",
    [
        lambda node: install_model(node, variant(name="newer")),
        lambda node: configure(node, {"name": "newer", "trigger.threshold_sigma": "8"}),
        lambda node: apply_update(node, "rollback", b"model"),
        lambda node: apply_update(node, "rollback", b"configuration"),
    ],
    ids=["model", "settings", "model back", "settings back"],
)
def test_an_update_cut_at_any_step_is_made_whole_or_not_at_all(node, tmp_path, monkeypatch, update):
    install_model(node, OLD)
    install_model(node, NEW)
    configure(node, BOTH_FILES)
    before, found = versions_after_start(node), []
    for steps in itertools.count():
        copy, left = Path(shutil.copytree(node, tmp_path / str(steps))), iter(range(steps))

        def sync_or_cut(descriptor, left=left):
            """What was being synced when the power went is torn."""
            if next(left, None) is None:
                if not os.path.isdir(descriptor):  # noqa: PTH112 (a descriptor is no path)
                    os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
                raise PowerCut

        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "fsync", sync_or_cut)
                update(copy)
        except PowerCut:
            found.append(versions_after_start(copy))
        else:
            break
    after = versions_after_start(copy)
    assert before != after
    assert found == sorted(found, key=[before, after].index)
    assert (found[0], found[-1]) == (before, after)


def test_the_ledger_survives_either_copy_cut_at_every_byte(node):
    install_model(node, OLD)
    install_model(node, NEW)
    whole = read_ledger(node)
    for path in (node / "updates" / name for name in COPIES):
        content = path.read_bytes()
        for size in reversed(range(len(content))):
            os.truncate(path, size)
            assert read_ledger(node) == whole
        path.write_bytes(content)


def test_without_a_ledger_the_newest_bundle_is_used(node):
    install_model(node, OLD)
    install_model(node, NEW)
    configure(node, BOTH_FILES)
    os.utime(model_path(node, OLD.model_id), (0, 0))
    before = versions_after_start(node)
    for name in COPIES:
        os.truncate(node / "updates" / name, 100)
    assert versions_after_start(node) == before
    assert apply_update(node, "rollback", b"model").standing.id == OLD.model_id


def test_a_progress_file_cut_at_every_byte_at_worst_begins_again(node, start):
    install_model(node, OLD)
    start(node).sample(1).stop()
    path = node / "updates" / "model.trial"
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        assert read_update_status(node, "model").signal_s in (0, 1)
    assert start(node).sample(2).model_id == OLD.model_id
    assert read_update_status(node, "model").signal_s == 2


@pytest.mark.parametrize("name", ["node.toml", "instrument.toml"])
def test_settings_cut_at_every_byte_still_start_the_node(node, monkeypatch, name):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    instrument = (
        'name = "rig"\nsample_rate_hz = 200000\nchannels = ["a"]\n[trigger]\npulse_width_s = 0.0025\n'
    )
    configure(
        node, {"flow": None}, settings='name = "north"\n[intervals]\nlength_s = 300\n', instrument=instrument
    )
    whole, content = Configuration.of(node), (node / name).read_bytes()
    for size in range(len(content)):
        (node / name).write_bytes(content[:size])
        process = SettingsSupervisor(node, lambda *_: None)
        process.load()
        if Configuration.of(node) != whole:
            assert b"\n" in content[size - 1 : size + 1]
            assert process.failed(PolarpulseError("what was lost was needed"))
        assert Configuration.of(node) == whole


def test_settings_damaged_together_with_their_stored_copy_give_way_to_the_previous(node):
    before = Configuration.of(node)
    configure(node, BOTH_FILES)
    for folder in (node / "updates" / "configurations" / Configuration.of(node).id, node):
        (folder / "instrument.toml").write_bytes(bytes(100))
    assert versions_after_start(node)[0] == before


def test_a_transfer_cut_at_any_byte_changes_nothing(node):
    install_model(node, OLD)
    rpc.send(request := io.BytesIO(), {"ask": "update", "kind": "model", "node": str(node)}, NEW.packed)
    whole, greeting = request.getvalue(), b"\n" + rpc.GREETING

    def reply_to(sent):
        serve_requests(io.BytesIO(sent), replies := io.BytesIO(), lambda _: None)
        return replies.getvalue().removeprefix(greeting)

    assert not any(reply_to(whole[:size]) for size in range(len(whole)))
    assert b"damaged on its way" in reply_to(whole[:-1] + b"?")
    assert b"not one of polarpulse's" in reply_to(b"hello\n")
    assert b"knows no request" in reply_to(whole.replace(b'"update"', b'"secrets"', 1))
    assert installed_model_id(node) == OLD.model_id
    assert NEW.model_id.encode() in reply_to(whole)


def fill_and_roll_back(disk):
    from edge.runtime.folder import create_node

    create_node(node := disk / "node", "seawater")
    install_model(node, OLD)
    before = versions_after_start(node)
    install_model(node, NEW)
    configure(node, BOTH_FILES)
    updated = versions_after_start(node)

    def fill():
        with pytest.raises(OSError, match="No space"), (disk / "ballast").open("ab", buffering=0) as file:  # noqa: PT012
            while True:
                file.write(bytes(4096))

    fill()
    for update in (lambda: install_model(node, variant()), lambda: configure(node, {"name": "newer"})):
        with pytest.raises(PolarpulseError, match="cannot store the update: No space"):
            update()
    assert versions_after_start(node) == updated
    process = SettingsSupervisor(node, lambda *_: None)
    process.load()
    assert process.failed(PolarpulseError("bad settings"))
    fill()
    apply_update(node, "rollback", b"model")
    fill()
    assert versions_after_start(node) == before
    assert not ledger.read_ledger(node).switching


def mounted(folder):
    """The start of a command that runs with a 2 MB disk at this folder."""
    return ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=2m none "$0" && exec "$@"', folder]


def can_mount():
    with suppress(FileNotFoundError), tempfile.TemporaryDirectory() as folder:
        return subprocess.run([*mounted(folder), "true"], capture_output=True).returncode == 0
    return False


@pytest.mark.skipif("not can_mount()", reason="a small file system cannot be mounted here")
def test_a_full_disk_refuses_updates_but_not_the_way_back(tmp_path):
    script = (
        "import pathlib, sys; from tests.edge.updates.test_damage import fill_and_roll_back as test; "
        "test(pathlib.Path(sys.argv[1]))"
    )
    subprocess.run(
        [*mounted(tmp_path), sys.executable, "-c", script, tmp_path],
        check=True,
        cwd=Path(__file__).parents[3],
    )


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"?" * 8192)])
def test_damaged_records_refuse_no_update(node, damage):
    damage(node / "records.sqlite")
    assert install_model(node, NEW).standing.id == NEW.model_id
    assert configure(node, BOTH_FILES).standing.state == "probation"
