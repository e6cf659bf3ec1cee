"""Which model a running node should be using, as deployments come and go."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge.acquire.source import Source
from edge.contracts.calibration import transfer_caveat
from edge.contracts.errors import PolarpulseError
from edge.contracts.particles import UNLABELLED
from edge.contracts.settings import NodeSettings
from edge.pulses.classifier import Classifier
from edge.pulses.pipeline import Pipeline
from edge.pulses.thinning import Load
from edge.updates.models import commit_models, read_installed_model
from edge.updates.probation import ModelProbation
from edge.updates.version_store import History, Version, exclusively, peek_ledger, write_ledger
from edge.updates.watched import describe_lack, lacking_classes

# Batches in a row on which a proven model, or the only one, may fail before this run does without it.
_MOST_ERRORS = 3


def is_withheld(classifier: Classifier, source: Source, settings: NodeSettings) -> bool:
    """Whether this is a model trained on simulation, facing a signal that may be real."""
    may_be_real = source.live and source.origin != "simulated"
    simulated = classifier.bundle.manifest.origin == "simulated"
    return may_be_real and simulated and not settings.model.allow_simulated


class _MisfitError(PolarpulseError):
    """The model is sound, and the instrument is another. That is no reason to give the model up."""


class ModelSupervisor:
    """One run's view of the ledger. It also supervises the pipeline's use of the model."""

    def __init__(
        self, folder: Path, source: Source, settings: NodeSettings, announce: Callable[[str, str], None]
    ) -> None:
        self._folder, self._source, self._settings, self._announce = folder, source, settings, announce
        self._seen: tuple[int, str | None] = (0, None)
        self._in_use: Version | None = None
        self._labelling = False
        self._probation: ModelProbation | None = None
        self._frames = 0
        # What this run will not try again, by id and serial.
        self._barred: set[tuple[str, int]] = set()
        self._error: str | None = None
        self._errors_in_a_row = 0
        # For the ledger, once it is free: a version, how many steps to go back from it, and why.
        self._verdict: tuple[Version, int, str] | None = None

    def poll(self, must_load: bool, pipeline: Pipeline) -> tuple[bool, Classifier | None]:
        """Whether to change models now, and to which: None is to count without labels."""
        pipeline.supervisor = self
        frames, self._frames = self._frames, pipeline.front_end.frames_read
        history = peek_ledger(self._folder).model
        if self._error and self._in_use:
            self._weigh_error(self._in_use, self._error, history)
        if self._probation:
            signal_s = (self._frames - frames) / self._source.instrument.sample_rate_hz
            self._review(self._probation, signal_s, history)
        if self._verdict:
            self._record_verdict()
            history = peek_ledger(self._folder).model
        is_barred = self._in_use is not None and _key(self._in_use) in self._barred
        if self._seen == (history.revision, history.current_id) and not is_barred:
            return False, None
        if self._seen[0] != history.revision and not history.rejected:
            # Deploying the same model again is how a damaged file is mended.
            self._barred.clear()
        self._seen = (history.revision, history.current_id)
        return self._choose(history, must_load)

    def classifying(self) -> None:
        if self._probation:
            self._probation.expose(True)

    def classified(self, labels: NDArray[np.int16]) -> None:
        if self._errors_in_a_row and (labels != UNLABELLED).any():
            self._errors_in_a_row = 0
        if self._probation:
            self._probation.expose(False)
            self._probation.count(labels)

    def failed(self, error: Exception) -> None:
        self._error = f"it failed on a batch of pulses: {_cause(error)}"
        self._errors_in_a_row += 1

    def loaded(self, load: Load) -> None:
        if self._probation:
            self._probation.weigh(load)

    def _review(self, probation: ModelProbation, signal_s: float, history: History) -> None:
        if signal_s:
            probation.progress.signal_s += signal_s
            probation.save()
        if reason := probation.fault():
            self._give_up(probation.version, reason, history)
        elif probation.is_served:
            self._verdict = (probation.version, 0, "")

    def _weigh_error(self, version: Version, error: str, history: History) -> None:
        self._error = None
        if _can_be_rolled_back(version, history) or self._errors_in_a_row >= _MOST_ERRORS:
            self._give_up(version, error, history)
        else:
            self._announce("warning", f"model {version.id}: {error}; they are counted without labels")

    def _give_up(self, version: Version, reason: str, history: History) -> None:
        self._barred.add(_key(version))
        self._probation, self._errors_in_a_row = None, 0
        self._announce("model failed", f"model {version.id}: {reason}")
        if _can_be_rolled_back(version, history):
            self._verdict = (version, 1, reason)

    def _record_verdict(self) -> None:
        assert self._verdict
        version, steps, reason = self._verdict
        # While an installer holds the ledger, or it cannot be written, the run goes on and tries again.
        with suppress(OSError), exclusively(self._folder, wait=False) as ledger:
            current = ledger.model.current
            if current and _key(current) == _key(version):
                if steps:
                    ledger.model.go_back(steps, reason)
                    commit_models(self._folder, ledger)
                    now = f"back on {ledger.model.current_id}" if ledger.model.current else "with no model"
                    self._announce("model rolled back", f"model {version.id} was rolled back; {now}")
                else:
                    current.proven = True
                    write_ledger(self._folder, ledger)
                    self._in_use, self._probation = current, None
                    self._announce("model proven", f"model {version.id} has passed its probation")
            self._verdict = None

    def _choose(self, history: History, must_load: bool) -> tuple[bool, Classifier | None]:
        """The newest version that works."""
        self._probation = None
        current, errors = history.current, []
        if current and self._source.live and not current.proven and _key(current) not in self._barred:
            self._probation = ModelProbation(self._folder, history, self._settings.model.cpu_share)
            if reason := self._probation.fault():
                self._give_up(current, reason, history)
                self._verdict = (current, 1, reason)
                # Before another is loaded, which might be the death of this process too.
                self._record_verdict()
        for steps, version in enumerate(history.versions):
            if _key(version) in self._barred:
                continue
            is_in_use = self._in_use is not None and self._in_use.id == version.id
            try:
                classifier = None if is_in_use else self._load(version)
            except Exception as error:
                if must_load and isinstance(error, _MisfitError):
                    raise
                errors.append(error)
                self._barred.add(_key(version))
                self._probation = None
                continue
            if errors:
                self._announce("model refused", f"{_cause(errors[0])}; keeping the previous model")
                if current and not isinstance(errors[0], _MisfitError) and not self._verdict:
                    self._verdict = (current, steps, _cause(errors[0]))
                    self._record_verdict()
            self._in_use = version
            if classifier:
                self._labelling = self._introduce(classifier)
            if not self._labelling:
                self._probation = None
            return classifier is not None, classifier if self._labelling else None
        if errors and must_load:
            raise errors[0]
        if errors:
            self._announce("model refused", f"{_cause(errors[0])}; counting without labels")
        was_in_use, self._in_use = self._in_use, None
        return was_in_use is not None, None

    def _load(self, version: Version) -> Classifier:
        bundle = read_installed_model(self._folder, version.id)
        try:
            bundle.require_fit(self._source.instrument)
        except PolarpulseError as error:
            raise _MisfitError(str(error)) from None
        self.classifying()
        try:
            return Classifier(bundle)
        finally:
            self.classified(np.empty(0, np.int16))

    def _introduce(self, classifier: Classifier) -> bool:
        """Say what the operator should know of it. Returns whether it may label."""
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
        for name in lacking_classes(self._settings.alerts, manifest.classes):
            lack = describe_lack(name, manifest.classes)
            self._announce("warning", f"model {model_id} {lack}, so that alert watches unknown particles")
        return True


def _can_be_rolled_back(version: Version, history: History) -> bool:
    """A proven model's failure may be the machine's, so the next run tries it again."""
    return not version.proven and len(history.versions) > 1


def _key(version: Version) -> tuple[str, int]:
    return version.id, version.serial


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, PolarpulseError) else repr(error)
