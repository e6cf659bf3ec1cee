import io
import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
from contextlib import closing, redirect_stdout
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import tomli_w
from distributed import LocalCluster

from edge.contracts.bundle import read_bundle
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import load_instrument
from edge.contracts.sidecar import Sidecar, write_sidecar
from edge.records.shore.folder import write_toml
from host import api
from host.cli.main import app
from host.reprocess import archive as inputs
from host.reprocess.job import InputResult, Job
from host.reprocess.run import process
from host.reprocess.workers import on_this_machine
from tests.support.bundles import SEAWATER_MODEL, variant
from tests.support.calibrations import with_correction
from tests.support.commands import command
from tests.support.signals import seawater_counts
from tests.support.simulated_water import new_node, run_node, seawater, water
from tests.support.waiting import wait_for

RECORDINGS = {"a.npy": 12, "june/a.npy": 7, "june/_deep/=cut 藻.npy": 5}


def reprocess(archive, *options, model=SEAWATER_MODEL, workers=("--workers", 1)):
    arguments = ["reprocess", model, archive, "--out", archive.parent / "out", *workers, *options, "--json"]
    with redirect_stdout(io.StringIO()) as output:
        status = app([*map(str, arguments)], standalone_mode=False)
    result = json.loads(output.getvalue())
    assert bool(status) == bool(result["failed"])
    return result


def tally(result):
    return result["processed"], result["up_to_date"], len(result["failed"])


def assert_as_classified(archive, names=RECORDINGS, instrument=None):
    table = pd.read_parquet(archive.parent / "out")
    assert set(table["source"]) == set(names)
    for name in names:
        expected = api.classify(SEAWATER_MODEL, archive / name, instrument)
        found = table.loc[table["source"] == name, expected.columns].reset_index(drop=True)
        pd.testing.assert_frame_equal(found.astype(expected.dtypes), expected, check_exact=True)


@pytest.fixture
def archive(tmp_path):
    for seed, (name, pulses) in enumerate(RECORDINGS.items()):
        (path := tmp_path / "archive" / name).parent.mkdir(parents=True, exist_ok=True)
        counts = seawater_counts(pulses, seed)
        np.save(path, counts.reshape(pulses, -1, 4)[:, 1500:2500] if "cut" in name else counts)
    return tmp_path / "archive"


def test_streams_and_cut_windows_give_the_rows_of_classify_in_one_table(archive):
    (archive / "photo.jpg").write_bytes(b"")
    shutil.copytree(archive / "june", archive / ".snapshot")
    (archive / "june" / "loop").symlink_to(archive)
    result = reprocess(archive)
    assert (tally(result), result["particles"], result["ignored"]) == ((3, 0, 0), 24, ["photo.jpg"])
    assert_as_classified(archive)
    assert tally(reprocess(archive)) == (0, 3, 0)
    moved = shutil.copytree(archive, archive.with_name("moved"), ignore=shutil.ignore_patterns("loop"))
    assert tally(reprocess(moved)) == (0, 3, 0)


def test_an_edit_that_keeps_size_and_time_is_noticed(archive):
    reprocess(archive)
    before = (path := archive / "a.npy").stat()
    np.save(path, seawater_counts(12, seed=9))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert tally(reprocess(archive)) == (1, 2, 0)
    write_sidecar(path, Sidecar(origin="measured"))
    assert tally(reprocess(archive)) == (1, 2, 0)
    assert_as_classified(archive)


def test_another_instrument_or_reading_replaces_and_another_model_goes_beside(archive, tmp_path):
    reprocess(archive)
    described = load_instrument("seawater").model_dump(exclude_none=True)
    described["trigger"]["threshold_sigma"] = 9
    (stricter := tmp_path / "stricter.toml").write_text(tomli_w.dumps(described))
    assert tally(reprocess(archive, "--instrument", stricter)) == (3, 0, 0)
    assert_as_classified(archive, instrument=stricter)
    assert tally(reprocess(archive, "--instrument", stricter, "--rate", 150_000)) == (3, 0, 0)
    (other := tmp_path / "other.pulsemodel").write_bytes(variant(name="other").packed)
    assert tally(reprocess(archive, model=other)) == (3, 0, 0)
    table = pd.read_parquet(tmp_path / "out")
    assert table.groupby("model", observed=True).size().tolist() == [24, 24]
    assert (table["model"] == table["model_id"]).all()


def test_a_new_calibration_replaces_a_recordings_own(archive, tmp_path, capsys):
    old, new = (with_correction(load_instrument("seawater"), np.eye(4) * gain) for gain in (1, 2))
    write_sidecar(archive / "a.npy", Sidecar(calibration=old.calibration))
    (file := tmp_path / "new.toml").write_text(tomli_w.dumps(new.model_dump(exclude_none=True)))
    before = pd.read_parquet(reprocess(archive)["out"])
    capsys.readouterr()
    after = pd.read_parquet(reprocess(archive, "--calibration", file)["out"])
    assert set(before["calibration_id"].dropna()) == {old.calibration_id}
    assert set(after["calibration_id"]) == {new.calibration_id}
    assert after["area_p0"].to_numpy() == pytest.approx(2 * before["area_p0"].to_numpy(), rel=1e-4)
    assert capsys.readouterr().err.count("trained without a calibration") == 1


def test_a_bad_file_is_reported_leaves_no_stale_rows_and_stops_nothing(archive, tmp_path):
    reprocess(archive)
    samples = seawater_counts(12).astype(np.float32)
    samples[-1, 0] = np.nan
    np.save(archive / "a.npy", samples)
    (archive / "junk.wav").write_bytes(b"RIFF")
    (new_node(archive / "buoy") / "records.sqlite").write_bytes(b"no database" * 100)
    result = reprocess(archive)
    assert tally(result) == (0, 2, 3)
    assert "is NaN" in result["failed"]["a.npy"]
    assert "junk.wav" in result["failed"]["junk.wav"]
    assert "records.sqlite" in result["failed"]["buoy"]
    assert_as_classified(archive, list(RECORDINGS)[1:])
    assert len(list(Path(result["out"]).iterdir())) == 2


def test_a_damaged_result_is_made_again(archive):
    first = min(Path(reprocess(archive)["out"]).iterdir())
    first.write_bytes(first.read_bytes()[:-20])
    assert tally(reprocess(archive)) == (1, 2, 0)
    assert_as_classified(archive)


@pytest.mark.parametrize(("mishap", "message"), [("edit", "changed while it was read"), ("bug", "KeyError")])
def test_a_mishap_in_mid_file_leaves_no_result(archive, monkeypatch, mishap, message):
    tables = inputs.recording_tables

    def disturbed(source, *arguments, **options):
        yield from tables(source, *arguments, **options)
        if mishap == "bug":
            raise KeyError("oops")
        write_sidecar(Path(source.name), Sidecar())

    monkeypatch.setattr(inputs, "recording_tables", disturbed)
    result = reprocess(archive / "a.npy")
    assert message in result["failed"]["a.npy"]
    assert not list(Path(result["out"]).iterdir())


def test_results_outlive_their_input_until_pruned(archive):
    reprocess(archive)
    (archive / "a.npy").unlink()
    assert len(reprocess(archive)["orphans"]) == 1
    (new_node(archive / "buoy") / "records.sqlite").unlink()
    assert len(reprocess(archive, "--prune")["orphans"]) == 1
    shutil.rmtree(archive / "buoy")
    assert reprocess(archive, "--prune")["orphans"] == []
    assert_as_classified(archive, list(RECORDINGS)[1:])


def test_kept_waveforms_are_labelled_again_and_join_the_nodes_particles(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "RUNS_PER_FILE", 2)
    settings = "[storage]\nwaveforms_per_minute = 600"
    node = new_node(tmp_path / "archive" / "buoy", read_bundle(SEAWATER_MODEL), settings)
    samples = water(2, rate_per_s=30).samples
    for _ in range(3):
        run_node(node, [samples])
    assert tally(reprocess(node.parent)) == (2, 0, 0)
    table = pd.read_parquet(tmp_path / "out")
    both = table.merge(api.read_particles(node), on=["run", "time_s", "time_utc", "clock", "origin"])
    assert len(both) == len(table) > 100
    assert set(both["source"]) == {"buoy"}
    alone = both[both["flags_y"] == ""]
    assert (alone["top_class_x"] == alone["top_class_y"]).mean() > 0.85

    assert tally(reprocess(node, "--out", tmp_path / "out")) == (0, 2, 0)
    intervals = pd.read_parquet(tmp_path / "out" / "_intervals").sort_values("run", kind="stable")
    assert (
        intervals["concentration_per_ml"].tolist()
        == api.read_intervals(node)["concentration_per_ml"].tolist()
    )
    run_node(node, [samples])
    assert tally(reprocess(node, "--out", tmp_path / "out")) == (1, 1, 0)
    with closing(sqlite3.connect(node / "records.sqlite")) as database, database:
        database.execute("UPDATE anchors SET utc_ns = utc_ns + 1000000000 WHERE run = 1")
    assert tally(reprocess(node, "--out", tmp_path / "out")) == (1, 1, 0)


def test_a_recording_gives_the_concentrations_that_a_node_would(tmp_path):
    (archive := tmp_path / "archive").mkdir()
    np.save(archive / "a.npy", samples := water(3, rate_per_s=40).samples)
    (archive / "a.json").write_text('{"start_utc": "2026-06-01T12:00:00Z"}')
    write_toml(tmp_path / "flow.toml", seawater().model_dump(exclude_none=True))
    options = "--instrument", tmp_path / "flow.toml"
    folder = Path(reprocess(archive, *options)["intervals"])
    table = pd.read_parquet(folder).set_index("class")
    [live] = run_node(new_node(tmp_path / "node", read_bundle(SEAWATER_MODEL)), [samples])
    assert (str(table.end_utc["total"]), table.source["total"]) == ("2026-06-01 12:00:03+00:00", "a.npy")
    for name, each in (live.classes | {"total": live.total}).items():
        assert table.concentration_per_ml_high[name] == pytest.approx(each.concentration_per_ml.high)
    shutil.rmtree(folder)
    assert tally(reprocess(archive, *options)) == (1, 0, 0)
    (archive / "a.npy").rename(archive / "b.npy")
    reprocess(archive, *options, "--prune")
    assert set(pd.read_parquet(folder).source) == {"b.npy"}


def test_mistakes_are_refused_before_any_work(archive, tmp_path):
    (tmp_path / "empty").mkdir()
    for path, options, message in [
        (tmp_path / "absent", [], "no such folder"),
        (tmp_path / "empty", [], "holds no recording"),
        (archive, ["--calibration", "seawater"], r"has no \[calibration\]"),
        (archive, ["--scheduler", "tcp://127.0.0.1:1"], "leave one out"),
        (archive, ["--out", archive / "a.npy"], "is a file"),
        (archive, ["--out", tmp_path], "holds the archive"),
    ]:
        with pytest.raises(PolarpulseError, match=message):
            reprocess(path, *options)
    assert not (tmp_path / "out").exists()


def test_a_worker_that_cannot_see_the_folders_says_so(archive, tmp_path):
    job = Job(read_bundle(SEAWATER_MODEL), load_instrument("seawater"))
    here, elsewhere = (inputs.RecordingInput(folder / "a.npy", "a.npy") for folder in (archive, tmp_path))
    assert "must see --out" in process(here, job, tmp_path / "unmounted").message
    assert "must see the archive" in process(elsewhere, job, tmp_path).message


def test_a_kill_leaves_whole_results_and_no_worker_and_the_next_run_resumes(archive, tmp_path):
    out = tmp_path / "out"
    for number in range(40):
        os.link(archive / "a.npy", archive / f"{number}.npy")
    arguments = command("host", "reprocess", SEAWATER_MODEL, archive, "--out", out, "--workers", 2)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as running:
        wait_for(lambda: list(out.glob("*/*/[!.]*.parquet")))
        running.kill()
        # The workers hold this pipe too.
        running.communicate(timeout=120)
    done = pd.read_parquet(out).groupby("source").size()
    assert all(count == RECORDINGS.get(name, 12) for name, count in done.items())
    (partition,) = out.glob("model=*/*")
    (partition / ".1234abcd.half.parquet").write_bytes(b"PAR1")
    assert tally(reprocess(archive)) == (43 - len(done), len(done), 0)
    assert len(list(partition.iterdir())) == 43


class Fatal(inputs.RecordingInput):
    """Kills the process that unpickles it."""

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


def test_a_worker_that_dies_fails_only_its_input():
    parts = [Fatal(Path("big.wav"), "big.wav"), *"abc"]
    outcomes = list(on_this_machine(str.upper, parts, workers=2))
    (died,) = (one for one in outcomes if isinstance(one, InputResult))
    assert "big.wav: its worker died" in died.message
    assert set(outcomes) == {died, *"ABC"}


def test_a_two_worker_cluster_gives_the_rows_of_classify(archive):
    (archive / "junk.wav").write_bytes(b"RIFF")
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "scheduler_kwargs": {"dashboard": False}}
    # With a limit, a worker would pause for the memory that earlier tests left in this process.
    workers = {"n_workers": 2, "threads_per_worker": 2, "processes": False, "memory_limit": 0}
    with LocalCluster(dashboard_address="127.0.0.1:0", **workers, **loopback) as cluster:
        options = ["--scheduler", cluster.scheduler_address]
        assert tally(reprocess(archive, *options, workers=())) == (3, 0, 1)
        assert_as_classified(archive)
        np.save(archive / "a.npy", seawater_counts(3))
        assert tally(reprocess(archive, *options, workers=())) == (1, 2, 1)
        assert_as_classified(archive)


def test_a_scheduler_that_does_not_answer_is_named(archive):
    with socket.socket() as held, dask.config.set({"distributed.comm.timeouts.connect": "0.1s"}):
        held.bind(("127.0.0.1", 0))
        with pytest.raises(PolarpulseError, match="no Dask scheduler answers"):
            reprocess(archive, "--scheduler", f"tcp://127.0.0.1:{held.getsockname()[1]}", workers=())
