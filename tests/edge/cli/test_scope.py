import io
import os
import pty
import signal
import subprocess
from contextlib import closing, suppress

import numpy as np
import pytest
from rich.console import Console

from edge.acquire.pipe import PipeSource
from edge.acquire.recording import open_recording
from edge.bench import scope
from edge.bench.scope import Screen
from edge.bench.session import BenchSession
from edge.contracts.bundle import read_bundle
from edge.contracts.settings import read_settings
from edge.contracts.sidecar import Sidecar, write_sidecar
from edge.updates.install import install_model
from tests.edge.attached import edge, edge_json, edit
from tests.support.bundles import SEAWATER_MODEL
from tests.support.commands import command, refusal
from tests.support.signals import gaussians, noise, rig

VOLTS_PER_COUNT = 10 / 2**16


def test_json_gives_the_levels_and_the_latest_labelled_pulses(node, water):
    bundle = read_bundle(SEAWATER_MODEL)
    install_model(node, bundle)
    whole = edge_json("scope", node, "--source", water, "--seconds", 1.5)
    assert (whole["end_s"], whole["particles"], whole["unit"]) == (1.5, 75, "V")
    assert whole["channels"]["p45"]["level"] == pytest.approx(200 * VOLTS_PER_COUNT, rel=0.01)
    assert whole["channels"]["p45"]["highest"] == np.load(water)[:300_000, 1].max() * VOLTS_PER_COUNT
    assert whole["pulses"][-1]["time_s"] == pytest.approx(1.49, abs=1e-4)
    assert {pulse["label"] for pulse in whole["pulses"]} <= {*bundle.manifest.classes, "unknown", "empty"}
    assert edge_json("status", node)["runs"] == 0


def test_off_a_terminal_each_second_is_one_plain_line(node, water):
    samples = np.load(water)
    samples[:200, 3] = 32767
    np.save(water, samples)
    write_sidecar(water, Sidecar(gaps=[(200_000, 300_000)]))
    output = edge("scope", node, "--source", water).stdout
    _, first, second, third, last = output.splitlines()
    assert "\x1b" not in output
    assert first.endswith("CLIPS 0.1%")
    assert second.split() == ["2.00", "s", "no", "samples"]
    assert "50% live  50 pulses/s" in third
    assert last.split()[0] == "3.50"


def test_levels_need_neither_a_trigger_nor_a_sound_model(node, water):
    install_model(node, read_bundle(SEAWATER_MODEL))
    next((node / "models").glob("*.pulsemodel")).write_bytes(b"")
    edit(node / "instrument.toml", "pulse_width_s = 0.002", "")
    done = edge("scope", node, "--source", water)
    assert "without labels" in done.stderr
    assert "no trigger  p0 0.03" in done.stdout


def test_no_signal_and_no_duration_are_refused(node):
    assert "gave no samples" in refusal("edge", "scope", node, "--source", "-", input="")
    assert edge("scope", node, "--seconds", "nan").exit_code == 2


def test_a_silent_pipe_is_said_to_be_and_gets_no_simulated_labels(node, monkeypatch, capsys):
    monkeypatch.setattr(scope, "SILENCE_S", 0)
    monkeypatch.delenv("POLARPULSE_ORIGIN", raising=False)
    bundle = read_bundle(SEAWATER_MODEL)
    install_model(node, bundle)
    reader, writer = os.pipe()
    with (
        os.fdopen(reader),
        os.fdopen(writer, "w"),
        closing(PipeSource(reader, bundle.manifest.instrument)) as pipe,
    ):
        watch = scope.labelling_session(node, read_settings(node), pipe, 1)
        screen = Screen(watch)
        screen.show(next(scope.readings(watch, None, 1)))
    assert "trained on simulation" in capsys.readouterr().err
    assert "No samples are coming" in draw(screen, 80, 24)


def draw(screen, width, height, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    Console(file=file, width=width, height=height).print(screen)
    file.seek(0)
    return file.read()


@pytest.mark.parametrize(
    ("channels", "width", "height", "encoding"),
    [(4, 80, 24, "ascii"), (17, 80, 24, "utf-8"), (4, 56, 12, "utf-8")],
)
def test_the_screen_fits_and_names_stay_text(tmp_path, channels, width, height, encoding):
    names = ("[/b]", *(f"c{index}" for index in range(1, channels)))
    instrument = rig(channels=channels, clip_counts=(-500, 500)).model_copy(update={"channels": names})
    samples = noise(50_000, channels) + gaussians(50_000, np.arange(500, 50_000, 1000), 700, 48)
    samples[:, 1] = 0
    np.save(tmp_path / "a.npy", samples.clip(-500, 500))
    with closing(open_recording(tmp_path / "a.npy", instrument)) as source:
        watch = BenchSession(source, 0.1)
        screen = Screen(watch)
        for reading in scope.readings(watch, None, 0.1):
            screen.show(reading)
    lines = draw(screen, width, height, encoding).splitlines()
    assert len(lines) <= height
    assert lines[4].startswith("[/b]")
    assert "%" in lines[4]
    assert "flat" in lines[5]
    assert lines[3 + channels].startswith(names[-1])


def test_on_a_terminal_it_redraws_until_ctrl_c(node, water):
    write_sidecar(water, Sidecar(gaps=[(400_000, 10**9)]))
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    with subprocess.Popen(
        command("edge", "scope", node, "--source", water), stdout=theirs, env=environment
    ) as child:
        os.close(theirs)
        shown = b""
        while shown.count(b"pulses/s") < 2:
            shown += os.read(ours, 65536)
        child.send_signal(signal.SIGINT)
        with suppress(OSError):
            while more := os.read(ours, 65536):
                shown += more
    os.close(ours)
    assert child.returncode == 0
    assert b"width, ms" in shown
    # The cursor is given back.
    assert shown.endswith(b"\x1b[?25h")
