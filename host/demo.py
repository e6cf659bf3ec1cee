"""The whole job on simulated harbour water, against the truth; or a simulated buoy that reports ashore."""

import io
import math
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomlkit
import vl_convert
from numpy.typing import NDArray
from PIL import Image

from edge.acquire.signals import stopping_on_signals
from edge.console import note
from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically
from edge.contracts.instrument import Flow, Instrument, load_instrument
from edge.contracts.manifest import Manifest
from edge.contracts.settings import INSTRUMENT_FILE, SETTINGS_FILE, NodeSettings
from edge.runtime.folder import create_node
from edge.updates.signing import owner_public_key, trust_owner
from host import api
from host.store.filters import ALL_TIME
from host.web.charts import confusion_chart, pulse_chart
from host.web.node_report import write_node_report
from host.web.vega import standalone
from hw_sim.testing import record, record_data, record_field, truth_path

INSTRUMENT = "seawater"
PULSES_PER_CLASS = 2500
# Cultures and field water are sampled more slowly than the node's, which saves disk and changes no pulse.
LAB_RATE_HZ = 25_000
HARBOUR: dict[str, Any] = {"scenario": "coastal", "site": 2}
FIELD_SAMPLES, FIELD_S = 10, 100
WATER_S, WATER_DAY = 120, 75
# It has no culture, so the model learns it from the microscope's counts alone.
BLOOM, BLOOM_PER_ML, ALERT_PER_ML = "karenia", [[20, 0], [80, 2000]], 500
# So that a run this short fills the report.
SETTINGS = {
    "intervals": {"length_s": 10},
    "storage": {"waveforms_per_minute": 60},
    "site": {"name": "Demo node"},
}
HEARTBEAT_S = 10
# The simulator has arrivals but no pump. Its particles pass within one radius of the beam's axis.
FLOW = {"focused": False, "ml_per_min": 0.3, "uncertainty": 0.05, "stream_radii": 1, "source": "assumed"}
# Marks a folder as the demo's own, and so as safe to replace.
MARKER = ".polarpulse-demo"


def run_demo(folder: Path, pulses_per_class: int = PULSES_PER_CLASS) -> dict[str, Any]:
    data, field, model, node = (
        folder / "cultures",
        folder / "field",
        folder / "demo.pulsemodel",
        folder / "node",
    )
    water, picture, page = folder / "water.npy", folder / "demo.png", folder / "report.html"
    _claim(folder, [data, field, node])
    instrument = load_instrument(INSTRUMENT).model_copy(update={"flow": Flow.model_validate(FLOW)})
    in_the_lab = instrument.model_copy(update={"sample_rate_hz": LAB_RATE_HZ})

    note(f"1/5 Simulating a culture of each class into {data}, and weekly harbour samples into {field}")
    record_data(data, in_the_lab, pulses_per_class, seed=1)
    record_field(field, in_the_lab, FIELD_SAMPLES, FIELD_S, seed=1, **HARBOUR)
    note(f"2/5 Training and quantising {model}")
    bundle = api.train(data, instrument, field=field)
    write_atomically(model, bundle.packed)
    manifest = bundle.manifest

    note(f"3/5 Deploying it to {node}")
    _make_node(node, model)
    _configure(
        node / SETTINGS_FILE, {"alerts": [{"watch": BLOOM, "above_per_ml": ALERT_PER_ML, "for_s": 20}]}
    )
    note(f"4/5 Running the node on {WATER_S} s of harbour water, in which {BLOOM} blooms")
    true = record(water, instrument, WATER_S, day=WATER_DAY, per_ml={BLOOM: BLOOM_PER_ML}, seed=2, **HARBOUR)
    subprocess.run(
        [sys.executable, "-m", "edge", "run", node, "--source", water], stdout=sys.stderr, check=True
    )

    note(f"5/5 Drawing {picture} and {page}")
    particles = api.read_particles(node)
    counted = particles["label"].fillna("no label").value_counts()
    corrected = _corrected_counts(node)
    true["unknown"] = sum(count for name, count in true.items() if name not in manifest.classes)
    _draw_overview(picture, "Simulated harbour water", manifest, _typical_pulses(water, instrument))
    write_node_report(node, ALL_TIME, page)
    return {
        "origin": manifest.origin,
        "model_id": bundle.model_id,
        "accuracy": manifest.results["accuracy"],
        "bloom": BLOOM,
        "classes": {
            name: {
                "true": true.get(name, 0),
                "counted": int(counted.get(name, 0)),
                "corrected": corrected.get(name),
            }
            for name in dict.fromkeys([*manifest.outputs, *counted.index])
        },
        "picture": str(picture),
        "report": str(page),
        "node": str(node),
    }


def run_buoy(folder: Path, broker: str) -> None:
    """Simulated water through a node and its link, until a signal. A second start carries on its records."""
    node, links = folder / "buoy", {"links": [{"to": broker, "heartbeat_s": HEARTBEAT_S}]}
    validate(NodeSettings, links, "--to")
    _claim(folder, [])
    if not (node / SETTINGS_FILE).exists():
        _make_node(node, INSTRUMENT)
        trust_owner(node, owner_public_key())
    _configure(node / SETTINGS_FILE, links)
    note(f"{node}: a simulated buoy, reporting to {broker}. Ctrl-C ends it.")
    stop, environment = threading.Event(), os.environ | {"POLARPULSE_ORIGIN": "simulated"}
    with stopping_on_signals(stop.set), ExitStack() as running:

        def start(package: str, *arguments: str | Path, **pipes: Any) -> subprocess.Popen[bytes]:
            # Its script may not be on the PATH.
            program = f"from {package}.cli.main import main; main()"
            process = subprocess.Popen([sys.executable, "-c", program, *arguments], env=environment, **pipes)
            running.enter_context(process)
            running.callback(process.terminate)
            return process

        link = start("edge", "link", node)
        water = start("hw_sim", "stream", "--real-time", stdout=subprocess.PIPE)
        run = start("edge", "run", node, "--source", "-", stdin=water.stdout)
        while not stop.wait(0.2):
            if any(part.poll() is not None for part in (link, water, run)) and not stop.is_set():
                raise PolarpulseError(f"{node}: a part of the buoy has ended, for the reason above")


def _make_node(node: Path, model: str | Path) -> None:
    create_node(node, INSTRUMENT)
    _configure(node / INSTRUMENT_FILE, {"flow": FLOW})
    _configure(node / SETTINGS_FILE, SETTINGS)
    api.deploy(model, node)


def _configure(path: Path, tables: Mapping[str, Any]) -> None:
    document = tomlkit.parse(path.read_text(encoding="utf-8"))
    for table, values in tables.items():
        if isinstance(values, list):
            document[table] = values
        else:
            document.setdefault(table, {}).update(values)
    write_atomically(path, tomlkit.dumps(document).encode())


def _corrected_counts(node: Path) -> dict[str, int]:
    """How many passed, allowing for the model's confusions and for particles that hid each other."""
    days = api.read_intervals(node, "day").query("kind != 'total'")
    passed = (days["rate_per_s"] * days["duration_s"]).groupby(days["class"]).sum()
    return {str(name): round(count) for name, count in passed.items()}


def _claim(folder: Path, rebuilt: list[Path]) -> None:
    if folder.exists() and any(folder.iterdir()) and not (folder / MARKER).exists():
        raise PolarpulseError(f"{folder}: holds other files; give --out a new or empty folder")
    write_atomically(folder / MARKER, b"")
    for part in filter(Path.exists, rebuilt):
        shutil.rmtree(part)


def _typical_pulses(recording: Path, instrument: Instrument) -> dict[str, NDArray[Any]]:
    """Of the commonest kinds, the particle of median height among those that crossed the beam alone."""
    samples, truth = np.load(recording, mmap_mode="r"), pd.read_csv(truth_path(recording))
    reach_s = 0.75 * (instrument.trigger.pulse_width_s or 0)
    room_s = np.diff(truth["time_s"], prepend=0, append=len(samples) / instrument.sample_rate_hz)
    alone = truth[np.minimum(room_s[:-1], room_s[1:]) > 2 * reach_s].sort_values("peak_sigma")
    pulses = {}
    for name in alone["class"].value_counts().index[:8]:
        rows = alone[alone["class"] == name]
        start, end = (
            rows["time_s"].iloc[len(rows) // 2] + np.array([-reach_s, reach_s])
        ) * instrument.sample_rate_hz
        pulses[str(name)] = np.array(samples[round(start) : round(end)])
    return pulses


def _draw_overview(path: Path, title: str, manifest: Manifest, pulses: dict[str, NDArray[Any]]) -> None:
    """A PNG of a pulse of each class, given as (frames, channels) counts, beside the confusion matrix."""
    instrument, classes, origin = manifest.instrument, manifest.outputs, manifest.origin
    axes = instrument.channels, 1 / instrument.sample_rate_hz, f"detector signal, {instrument.unit}", origin
    charts = [pulse_chart(name, one * instrument.units_per_count, *axes) for name, one in pulses.items()]
    small = {"width": 170, "height": 110, "legends": [{"fill": "key", "orient": "bottom", "offset": 2}]}
    specs = [standalone(chart) | small for chart in charts]
    heading = f"{title}: held-out recordings, int8"
    specs.append(
        standalone(confusion_chart(heading, classes, classes, manifest.results["confusion"], origin))
    )
    *tiles, matrix = (Image.open(io.BytesIO(vl_convert.vega_to_png(spec, scale=1.5))) for spec in specs)
    width, height = np.max([one.size for one in tiles], axis=0).tolist()
    columns = math.ceil(len(tiles) / 2)
    sheet = Image.new("RGB", (columns * width + matrix.width, max(2 * height, matrix.height)), "white")
    for at, one in enumerate(tiles):
        sheet.paste(one, (at % columns * width, at // columns * height))
    sheet.paste(matrix, (columns * width, 0))
    sheet.save(png := io.BytesIO(), "png")
    write_atomically(path, png.getvalue())
