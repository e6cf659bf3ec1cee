"""Which model a run uses as deployments come and go, and the policy for a model on probation."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge.acquire.source import Source
from edge.contracts.calibration import transfer_caveat
from edge.contracts.errors import PolarpulseError
from edge.contracts.particles import UNLABELLED
from edge.contracts.settings import NodeSettings
from edge.pulses.classifier import Classifier
from edge.pulses.labelling import Load
from edge.pulses.scan import Scan
from edge.updates.baseline_metrics import MIN_PULSES
from edge.updates.ledger_file import MAX_CRASHES, StoredVersion, VersionHistory
from edge.updates.probation import Announce, Input, Probation, ProbationState, describe_error
from edge.updates.validation import describe_missing, missing_classes
from edge.updates.version_store import Ledger, Subject, commit_models, peek_ledger, read_installed_model

# Batches in a row on which a proven model, or the only one, may fail before this run does without it.
_MAX_ERRORS = 3
# With no model to go back to, blaming it for chance crashes costs more.
_MAX_CRASHES_OF_ONLY_MODEL = 10
_MAX_OVERLOAD_S = 10.0
# Below this ratio, two models' timings may differ by chance.
_CLEARLY_COSTLIER = 1.5
# Fractions of pulses that get a class.
_USUALLY_CLASSIFIED, _HARDLY_CLASSIFIED = 0.5, 0.01


class ModelPolicy:
    subject: Subject = "model"
    noun = "model"

    def fault(self, probation: Probation) -> str | None:
        progress, version = probation.progress, probation.version
        if progress.crashes >= (MAX_CRASHES if probation.has_fallback else _MAX_CRASHES_OF_ONLY_MODEL):
            return f"the node died {progress.crashes} times in a row while running its network"
        if not probation.has_fallback:
            return None
        if progress.strained_s >= _MAX_OVERLOAD_S:
            return f"it cannot keep up, as a pulse costs it {version.relative_cost:.1f} times as much"
        is_silent = self._is_complete(probation) and progress.named < _HARDLY_CLASSIFIED * progress.pulses
        if is_silent and version.named_before >= _USUALLY_CLASSIFIED:
            return (
                f"it gave a class to {progress.named:,} of {progress.pulses:,} pulses, and the model "
                f"before it to {version.named_before:.0%}"
            )
        return None

    def observe(self, probation: Probation, ledger: Ledger) -> Iterator[Input]:
        if self._is_complete(probation):
            yield Input.COMPLETE

    def roll_back(self, probation: Probation, ledger: Ledger) -> str:
        ledger.model.go_back(probation.steps, probation.reason)
        commit_models(probation.node, ledger)
        now = f"back on {ledger.model.current_id}" if ledger.model.current else "with no model"
        return f"model {probation.version.id} was rolled back; {now}"

    def _is_complete(self, probation: Probation) -> bool:
        """A model that has seen only clear water has shown nothing."""
        return probation.has_enough_signal and probation.progress.pulses >= MIN_PULSES


def is_withheld(classifier: Classifier, source: Source, settings: NodeSettings) -> bool:
    """Whether this is a model trained on simulation, facing a signal that may be real."""
    may_be_real = source.live and source.origin != "simulated"
    simulated = classifier.bundle.manifest.origin == "simulated"
    return may_be_real and simulated and not settings.model.allow_simulated


class _IncompatibleModelError(PolarpulseError):
    """The model is intact, but made for another instrument. That is no reason to roll it back."""


class ModelSupervisor:
    """One run's view of the ledger. It also supervises the scan's use of the model."""

    def __init__(self, folder: Path, source: Source, settings: NodeSettings, announce: Announce) -> None:
        self._folder, self._source, self._settings, self._announce = folder, source, settings, announce
        self._seen: tuple[int, str | None] = (0, None)
        self._in_use: StoredVersion | None = None
        self._is_labelling = False
        self._probation: Probation | None = None
        self._frames = 0
        # The keys of the versions that this run will not try again.
        self._barred: set[str] = set()
        self._error: str | None = None
        self._errors_in_a_row = 0

    def poll(self, must_load: bool, scan: Scan) -> tuple[bool, Classifier | None]:
        """Whether to change models now, and to which: None is to count without labels."""
        scan.supervisor = self
        frames, self._frames = self._frames, scan.front_end.frames_read
        ledger = peek_ledger(self._folder)
        if self._error and self._in_use:
            self._handle_error(self._in_use, self._error, ledger.model)
        if probation := self._probation:
            probation.advance(ledger, (self._frames - frames) / self._source.instrument.sample_rate_hz)
            if probation.has_verdict:
                self._act_on_verdict(probation)
                ledger = peek_ledger(self._folder)
        history = ledger.model
        is_barred = self._in_use is not None and self._in_use.key in self._barred
        if self._seen == (history.revision, history.current_id) and not is_barred:
            return False, None
        if self._seen[0] != history.revision and not history.rejected:
            # Deploying the same model again is how a damaged file is repaired.
            self._barred.clear()
        self._seen = (history.revision, history.current_id)
        self._start_probation(ledger)
        return self._choose(history, must_load)

    def classifying(self) -> None:
        if self._probation and self._probation.is_under_test:
            self._probation.set_crash_marker(True)

    def classified(self, labels: NDArray[np.int16]) -> None:
        if self._errors_in_a_row and (labels != UNLABELLED).any():
            self._errors_in_a_row = 0
        if self._probation and self._probation.is_under_test:
            self._probation.set_crash_marker(False)
            self._probation.progress.pulses += int(np.count_nonzero(labels != UNLABELLED))
            self._probation.progress.named += int(np.count_nonzero(labels >= 0))

    def failed(self, error: Exception) -> None:
        self._error = f"it failed on a batch of pulses: {describe_error(error)}"
        self._errors_in_a_row += 1

    def loaded(self, load: Load) -> None:
        """A bloom that would also have overloaded the previous model is not held against this one."""
        if self._probation and self._probation.is_under_test:
            cost, cpu_share = self._probation.version.relative_cost, self._settings.model.cpu_share
            fits, previous_fits = (load.finding + load.classifying / each <= cpu_share for each in (1, cost))
            if cost >= _CLEARLY_COSTLIER and previous_fits and not fits:
                self._probation.progress.strained_s += load.signal_s

    def _handle(self, cause: Input, reason: str = "") -> None:
        if self._probation:
            self._probation.handle(cause, reason)

    def _handle_error(self, version: StoredVersion, error: str, history: VersionHistory) -> None:
        self._error = None
        is_proven = any(each.proven for each in history.versions if each.id == version.id)
        can_roll_back = len(history.versions) > 1 and not is_proven
        if not can_roll_back and self._errors_in_a_row < _MAX_ERRORS:
            self._announce("warning", f"model {version.id}: {error}; they are counted without labels")
            return
        self._bar(version, error)
        is_current = self._probation is not None and self._probation.version.key == version.key
        self._handle(Input.FAULT if can_roll_back and is_current else Input.NOT_IN_USE, error)

    def _bar(self, version: StoredVersion, reason: str) -> None:
        self._barred.add(version.key)
        self._errors_in_a_row = 0
        self._announce("model failed", f"model {version.id}: {reason}")

    def _act_on_verdict(self, probation: Probation) -> None:
        """A failed model goes out of use at once, even while the ledger is busy."""
        if probation.state is ProbationState.FAILED and probation.version.key not in self._barred:
            self._bar(probation.version, probation.reason)
        probation.record_verdict()

    def _start_probation(self, ledger: Ledger) -> None:
        current, earlier = ledger.model.current, self._probation
        if current is None:
            self._probation = None
        elif not (earlier and earlier.has_verdict and earlier.version.key == current.key):
            in_use = self._source.live and current.key not in self._barred
            self._probation = Probation(self._folder, ModelPolicy(), ledger, self._announce, in_use)
            self._probation.check_for_fault()
            # Before another model is loaded, which might crash this process too.
            self._act_on_verdict(self._probation)

    def _choose(self, history: VersionHistory, must_load: bool) -> tuple[bool, Classifier | None]:
        """The newest version that works."""
        errors = []
        for steps, version in enumerate(history.versions):
            if version.key in self._barred:
                continue
            is_in_use = self._in_use is not None and self._in_use.id == version.id
            try:
                classifier = None if is_in_use else self._load(version)
            except Exception as error:
                if must_load and isinstance(error, _IncompatibleModelError):
                    raise
                errors.append(error)
                self._barred.add(version.key)
                self._handle(Input.NOT_IN_USE)
                continue
            if errors:
                self._announce("model refused", f"{describe_error(errors[0])}; keeping the previous model")
                if self._probation and not isinstance(errors[0], _IncompatibleModelError):
                    self._probation.handle(Input.DAMAGED, describe_error(errors[0]), steps)
                    self._probation.record_verdict()
            self._in_use = version
            if classifier:
                self._is_labelling = self._introduce(classifier)
            if not self._is_labelling:
                self._handle(Input.NOT_IN_USE)
            return classifier is not None, classifier if self._is_labelling else None
        if errors and must_load:
            raise errors[0]
        if errors:
            self._announce("model refused", f"{describe_error(errors[0])}; counting without labels")
        was_in_use, self._in_use = self._in_use, None
        return was_in_use is not None, None

    def _load(self, version: StoredVersion) -> Classifier:
        bundle = read_installed_model(self._folder, version.id)
        try:
            bundle.require_fit(self._source.instrument)
        except PolarpulseError as error:
            raise _IncompatibleModelError(str(error)) from None
        self.classifying()
        try:
            return Classifier(bundle)
        finally:
            self.classified(np.empty(0, np.int16))

    def _introduce(self, classifier: Classifier) -> bool:
        """Announce what the operator should know about it. Returns whether it may label."""
        model_id, manifest = classifier.bundle.model_id, classifier.bundle.manifest
        if is_withheld(classifier, self._source, self._settings):
            self._announce(
                "model withheld",
                f"model {model_id} was trained on simulation and this signal is not declared simulated, so "
                "particles are counted and waveforms kept, without labels; train on measured pulses, or set "
                "allow_simulated under [model] in node.toml",
            )
            return False
        if caveat := transfer_caveat(manifest.instrument.calibration, self._source.instrument.calibration):
            self._announce("warning", f"model {model_id}: {caveat}")
        for name in missing_classes(self._settings.alerts, manifest.classes):
            missing = describe_missing(name, manifest.classes)
            self._announce("warning", f"model {model_id} {missing}, so that alert watches unknown particles")
        return True
