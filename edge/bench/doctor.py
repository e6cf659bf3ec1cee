"""Checking and timing one unit. Nothing here writes to the node's records."""

import os
import platform
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from edge import __version__
from edge.acquire.source import Source
from edge.bench.findings import Finding, from_message
from edge.bench.session import Watch, installed_classifier, opened_stream
from edge.bench.signal_checks import ENOUGH_PULSES, check_signal
from edge.bench.throughput import measure_headroom
from edge.bench.wet_end_checks import check_dark, describe_wet_end
from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import DATABASE_FILE, read_node_instrument, read_settings
from edge.pulses.classifier import Classifier
from edge.records.reader import Records
from edge.runtime.cycle import DarkReading, wet_end_for
from edge.runtime.folder import is_running
from edge.updates.model_supervisor import is_withheld
from edge.updates.watched import describe_lack, lacking_classes
from edge.wet_end.lines import WetEndFault

# How much longer than the signal asked for a pipe may take to deliver it.
PIPE_PATIENCE_S = 5.0
_PIPE_RATE_TOLERANCE = 0.05
_LEAST_FREE_MB = 500
_MOST_CORE_SHARE = 0.5
_BOARD_MODEL = Path("/proc/device-tree/model")
_TIMING = ("achieved_rate_hz", "jitter_us", "longest_interval_us", "read_us", "bad_frames")
_DEPLOY = "train a model on this instrument, and install it with `host deploy-model`"


class Doctor:
    """`examine` yields findings as they are made, and fills in `figures`. One not measured stays None."""

    def __init__(self, node: Path, source_name: str | None, seconds: float) -> None:
        self._node, self._source_name, self._seconds = node, source_name, seconds
        self._settings, self._instrument = read_settings(node), read_node_instrument(node)
        self._adc = self._settings.adc if source_name is None else None
        self._wet_end = wet_end_for(self._settings, source_name)
        self._classifier: Classifier | None = None
        self.figures: dict[str, Any] = {
            "version": __version__,
            "board": _BOARD_MODEL.read_text().strip("\0\n") if _BOARD_MODEL.exists() else None,
            "machine": platform.machine(),
            "kernel": platform.release(),
            "python": platform.python_version(),
            "running": is_running(node),
            "source": self._adc.chip if self._adc else {None: None, "-": "pipe"}.get(source_name, "file"),
            "spi_hz": self._adc.spi_hz if self._adc else None,
            "sample_rate_hz": self._instrument.sample_rate_hz,
            **dict.fromkeys(("origin", *_TIMING, "samples_read", "samples_lost", "particles", "channels")),
            **dict.fromkeys(("model_id", "headroom_particles_per_s", "core_share", "dark")),
        }

    def examine(self) -> Iterator[Finding]:
        yield from self._check_storage()
        yield self._check_model()
        if self.figures["running"]:
            found = f"a node is running in {self._node}, so its ADC is left alone and nothing is timed"
            yield Finding("node", "failed" if self._adc else "warning", found, "stop it, and run this again")
            if self._adc:
                return
        yield from self._check_source()
        if not self.figures["running"]:
            yield self._check_headroom()

    def _check_storage(self) -> Iterator[Finding]:
        database = self._node / DATABASE_FILE
        free_mb = shutil.disk_usage(self._node).free / 1e6
        barred = [path for path in (self._node, database) if path.exists() and not os.access(path, os.W_OK)]
        if barred:
            fix = "run as its owner, or check that the disk has not been remounted read-only"
            yield Finding("storage", "failed", f"this user cannot write to {barred[0]}", fix)
            return
        try:
            if database.exists():
                with Records(self._node) as records:
                    records.totals()
        except PolarpulseError as error:
            yield from_message("storage", error, "move the file away, and `edge run` starts a new one")
            return
        if free_mb < _LEAST_FREE_MB:
            yield Finding("storage", "warning", f"only {free_mb:,.0f} MB are free", "free some space")
        else:
            yield Finding("storage", "ok", f"writable, with {free_mb / 1e3:,.1f} GB free")

    def _check_model(self) -> Finding:
        try:
            classifier = installed_classifier(self._node)
        except PolarpulseError as error:
            return from_message("model", error, "deploy it again with `host deploy-model`")
        if classifier is None:
            return Finding("model", "warning", "none is installed, so particles get no labels", _DEPLOY)
        self._classifier, bundle = classifier, classifier.bundle
        self.figures["model_id"] = bundle.model_id
        if lacking := lacking_classes(self._settings.alerts, bundle.manifest.classes):
            found = f"{bundle.model_id} {describe_lack(lacking[0], bundle.manifest.classes)}"
            return Finding("model", "failed", found, "correct or remove that alert in node.toml")
        return Finding(
            "model", "ok", f"{bundle.model_id} (origin {bundle.manifest.origin}) passes its self-test"
        )

    def _check_source(self) -> Iterator[Finding]:
        if self._adc:
            from edge.bench import adc_checks

            wiring = list(adc_checks.check_wiring(self._adc, self._instrument))
            yield from wiring
            if any(finding.status == "failed" for finding in wiring):
                yield from self._check_fit(None)
                return
        elif self._source_name is None:
            yield Finding("signal", "skipped", "node.toml has no [adc], and no --source was given")
            yield from self._check_fit(None)
            return
        with ExitStack() as cleanup:
            try:
                source, dark = cleanup.enter_context(
                    opened_stream(self._node, self._settings, self._source_name)
                )
            except PolarpulseError as error:
                check = "wet end" if isinstance(error, WetEndFault) else "chip" if self._adc else "source"
                yield from_message(check, error, "correct that, and run this again")
                yield from self._check_fit(None)
                return
            if self._adc:
                yield adc_checks.describe_chip(self._adc, self._instrument)
            if self._wet_end:
                yield describe_wet_end(self._wet_end, source.instrument)
            self._instrument = source.instrument
            self.figures |= {"origin": source.origin, "sample_rate_hz": source.instrument.sample_rate_hz}
            yield from self._check_fit(source)
            yield from self._check_stream(source, dark)

    def _check_fit(self, source: Source | None) -> Iterator[Finding]:
        if self._classifier is None:
            return
        # An ADC delivers volts, whatever the instrument's own file says.
        if source is None and self._adc:
            self._instrument = self._instrument.model_copy(update={"unit": "V"})
        try:
            self._classifier.bundle.require_fit(self._instrument)
        except PolarpulseError as error:
            self._classifier = None
            yield from_message("fit", error, _DEPLOY)
            return
        if source and is_withheld(self._classifier, source, self._settings):
            found = "the model was trained on simulation, so it will label nothing from this source"
            fix = "train on what `edge record` captures, or set allow_simulated under [model] in node.toml"
            yield Finding("fit", "warning", found, fix)
        else:
            yield Finding("fit", "ok", "the model was trained on these channels, optics and units")

    def _check_stream(self, source: Source, dark: DarkReading | None) -> Iterator[Finding]:
        watch = Watch(source, self._seconds, self._classifier)
        try:
            delivered_hz = self._listen(watch)
        except PolarpulseError as error:
            yield from_message("signal", error, "correct that, and run this again")
            return
        finally:
            health = source.health()
            source.stop()
        levels = watch.meter.take()
        if not levels:
            yield Finding("signal", "failed", f"{source.name} gave no samples", "check what feeds it")
            return
        self.figures |= {key: health.get(key) for key in _TIMING} | {
            "samples_read": watch.frames_read,
            "samples_lost": watch.frames_lost,
            "particles": watch.particles if watch.triggers else None,
            "channels": {name: asdict(level) for name, level in levels.items()},
        }
        if self._adc:
            from edge.bench.adc_checks import check_timing

            yield from check_timing(watch, health)
        elif source.live and delivered_hz:
            yield self._check_pipe_rate(delivered_hz)
        else:
            yield Finding("rate", "skipped", "only an ADC, or a pipe that keeps flowing, can be timed")
        yield from check_signal(watch, levels)
        if dark:
            self.figures["dark"] = dark._asdict()
            yield check_dark(dark, source.instrument)
        if watch.labelled >= ENOUGH_PULSES and watch.unknown > watch.labelled / 2:
            found = f"{watch.unknown:,} of {watch.labelled:,} pulses are unlike any the model was trained on"
            yield Finding("fit", "warning", found, f"check the gain and units_per_count, or {_DEPLOY}")

    def _listen(self, watch: Watch) -> float | None:
        """Take in the signal, and time its second half: the first holds what piled up during start-up."""
        deadline, halfway = time.monotonic() + self._seconds + PIPE_PATIENCE_S, None
        for _ in watch.follow(self._seconds):
            now = time.monotonic()
            if halfway is None and watch.elapsed_s >= self._seconds / 2:
                halfway = now, watch.frames_read
            if watch.source.live and now > deadline and not watch.source.health()["backlog_s"]:
                if watch.frames_read:
                    raise PolarpulseError(
                        f"{watch.source.name}: gave only {watch.live_s:.3g} s of signal in "
                        f"{self._seconds + PIPE_PATIENCE_S:g} s; check what feeds it, and sample_rate_hz"
                    )
                break
        if halfway is None or watch.ending != "time was up":
            return None
        return (watch.frames_read - halfway[1]) / (time.monotonic() - halfway[0])

    def _check_pipe_rate(self, delivered_hz: float) -> Finding:
        rate_hz = self._instrument.sample_rate_hz
        self.figures["achieved_rate_hz"] = delivered_hz
        found = (
            f"the pipe delivers about {delivered_hz:,.0f} samples/s, and the instrument says {rate_hz:,.0f}"
        )
        if abs(delivered_hz / rate_hz - 1) <= _PIPE_RATE_TOLERANCE:
            return Finding("rate", "ok", found)
        fix = "unless it is a replay, match sample_rate_hz, the channels and sample_format to the DAQ"
        return Finding("rate", "warning", found, fix)

    def _check_headroom(self) -> Finding:
        if self._instrument.pulse_samples is None:
            fix = "add [trigger] with pulse_width_s, a typical pulse from foot to foot, to instrument.toml"
            return Finding("trigger", "failed", "the instrument has none, so no pulse can be found", fix)
        room = measure_headroom(self._instrument, self._classifier, self._settings.model.max_latency_s / 2)
        self.figures |= {"headroom_particles_per_s": room.particles_per_s, "core_share": room.core_share}
        if not room.particles_per_s:
            found = "the trigger finds nothing in a train of strong pulses"
            return Finding("headroom", "failed", found, "lower trigger.threshold_sigma in instrument.toml")
        labels = "" if self._classifier else ", unlabelled"
        found = (
            f"{room.particles_per_s:,.0f} particles/s on one core{labels}; "
            f"a dense {room.train_per_s:,.0f}/s takes {room.core_share:.1%} of it"
        )
        if room.core_share <= _MOST_CORE_SHARE:
            return Finding("headroom", "ok", found)
        fix = "check the cooling and the supply, lower sample_rate_hz, or raise max_latency_s in node.toml"
        return Finding("headroom", "failed" if room.core_share > 1 else "warning", found, fix)
