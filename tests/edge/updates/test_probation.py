"""A model on probation: field reports of updates that ended detections, and what is no fault of a model."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import Rejection
from edge.pulses.classifier import Classifier
from edge.pulses.labelling import Subsampler
from edge.updates import baseline_metrics, probation
from edge.updates.install import install_model
from edge.updates.probation import TRANSITIONS, Input, ProbationState, read_update_status
from edge.updates.version_store import installed_model_id, locked_ledger, model_path
from tests.edge.updates.harness import SECOND, configure, replay
from tests.support.bundles import variant
from tests.support.signals import noise
from tests.support.simulated_water import run_node, water

OLD, NEW = variant(name="old"), variant(name="new")
CLEAR = np.rint(200 + noise(len(SECOND), 4, 4)).astype(np.int16)


@pytest.fixture
def updated(node):
    install_model(node, OLD)
    install_model(node, NEW)
    return node


@pytest.fixture
def before_deciding(monkeypatch):
    """Install a function that is given the model's name and the number of pulses."""

    def install(hook, decide=Classifier.decide):
        def hooked(self, shape, *rest):
            hook(self.bundle.manifest.name, len(shape))
            return decide(self, shape, *rest)

        monkeypatch.setattr(Classifier, "decide", hooked)

    return install


def test_probation_counts_signal_across_runs_and_needs_pulses(updated, start, monkeypatch):
    monkeypatch.setattr(probation, "PROBATION_S", 3)
    for _ in range(2):
        start(updated).sample(2, CLEAR).poll().poll().stop()
    replay(updated, 3)
    status = read_update_status(updated, "model")
    assert (status.state, status.signal_s) == ("probation", 4)
    assert start(updated).sample(4).kinds == ["model proven"]
    assert read_update_status(updated, "model").state == "proven"


def test_the_last_proven_model_outlives_any_number_of_unproven_ones(node, start, monkeypatch):
    monkeypatch.setattr(probation, "PROBATION_S", 1)
    install_model(node, OLD)
    start(node).sample(3)
    later = [variant(name=str(number)) for number in range(4)]
    for bundle in later:
        install_model(node, bundle)
    kept = {path.stem for path in (node / "models").iterdir()}
    assert kept == {OLD.model_id, later[2].model_id, later[3].model_id}


def test_a_classifier_that_raises_costs_no_particle_and_is_rolled_back(updated, start, before_deciding):
    before_deciding(lambda name, _: 1 / (name != "new"))
    run = start(updated).sample(3)
    assert (run.model_id, run.kinds) == (OLD.model_id, ["model failed", "model rolled back"])
    assert run.is_labelled.tolist() == [False] * 50 + [True] * 100
    standing = read_update_status(updated, "model")
    assert (standing.id, standing.rejected) == (OLD.model_id, NEW.model_id)
    assert "ZeroDivisionError" in standing.reason
    assert not model_path(updated, NEW.model_id).exists()


def test_the_only_model_is_kept_through_an_error_and_rested_after_three(node, start, before_deciding):
    install_model(node, OLD)
    outcomes = iter([0, 1, 0, 0, 0])
    before_deciding(lambda *_: 1 / next(outcomes))
    run = start(node).sample(4)
    assert run.model_id == OLD.model_id
    assert (run.sample(2).model_id, len(run.is_labelled)) == (None, 300)
    assert start(node).model_id == OLD.model_id


def test_a_busy_ledger_delays_the_record_but_not_the_way_back(updated, start, before_deciding):
    before_deciding(lambda name, _: 1 / (name != "new"))
    run = start(updated)
    with locked_ledger(updated):
        assert (run.sample(2).model_id, installed_model_id(updated)) == (OLD.model_id, NEW.model_id)
    assert run.poll().model_id == installed_model_id(updated) == OLD.model_id


@pytest.mark.parametrize(
    ("old_s", "new_s", "stays"),
    [(0.002, 0.04, False), (0.002, 0.01, True), (0.02, 0.08, True), (0.015, 0.017, True)],
    ids=["too slow", "slower but fast enough", "a bloom beyond both", "much the same"],
)
def test_a_model_that_cannot_keep_up_is_blamed_only_if_the_old_one_could(
    node, start, before_deciding, monkeypatch, old_s, new_s, stays
):
    spent = []
    before_deciding(lambda name, pulses: spent.append(pulses * (new_s if name == "new" else old_s)))
    monkeypatch.setattr(baseline_metrics, "thread_time", lambda: sum(spent))
    install_model(node, OLD)
    install_model(node, NEW)
    monkeypatch.setattr(Subsampler.__init__, "__defaults__", (lambda: sum(spent),))
    run = start(node).sample(24)
    assert run.model_id == installed_model_id(node) == (NEW if stays else OLD).model_id
    assert (
        stays or "cannot keep up, as a pulse costs it 20.0 times" in read_update_status(node, "model").reason
    )
    assert len(run.is_labelled) == 24 * 50


def test_an_update_that_ends_all_labels_is_rolled_back(node, start, monkeypatch):
    monkeypatch.setattr(probation, "PROBATION_S", 3)
    install_model(node, OLD)
    run_node(node, [water(4, rate_per_s=50).samples])
    install_model(node, variant(rejection=Rejection(log2_height=(50, 60))))
    assert start(node).sample(4).model_id == OLD.model_id
    assert "gave a class to 0 of 150 pulses" in read_update_status(node, "model").reason


def test_a_model_that_crashes_the_process_is_rolled_back(updated):
    script = """
import os, resource
from edge.cli.main import main
from edge.pulses.classifier import Classifier
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
decide = Classifier.decide
Classifier.decide = lambda self, *pulses: (
    os.abort() if self.bundle.manifest.name == "new" else decide(self, *pulses)
)
main()
"""
    (updated / "node.toml").write_text("[model]\nallow_simulated = true\n")
    node = [sys.executable, "-c", script, "run", updated, "--source", "-"]
    endings = [subprocess.run(node, input=SECOND.tobytes(), capture_output=True) for _ in range(4)]
    assert [each.returncode for each in endings] == [-signal.SIGABRT] * 3 + [0]
    assert b"died 3 times in a row" in endings[-1].stderr
    assert installed_model_id(updated) == OLD.model_id


@pytest.mark.parametrize(
    ("new_boot", "in_network"), [(True, True), (False, False)], ids=["power", "elsewhere"]
)
def test_a_power_cut_or_a_death_elsewhere_is_not_the_models_fault(
    updated, start, monkeypatch, new_boot, in_network
):
    for life in range(6):
        monkeypatch.setattr(probation, "_THIS_PROCESS", str(life))
        monkeypatch.setattr(probation, "boot_id", lambda life=life: str(life * new_boot))
        run = start(updated).crash(in_network)
    assert (run.model_id, run.kinds) == (NEW.model_id, [])


def test_the_only_model_is_given_up_after_ten_crashes(node, start, monkeypatch):
    install_model(node, NEW)
    models = []
    for life in range(12):
        monkeypatch.setattr(probation, "_THIS_PROCESS", str(life))
        models.append(start(node).crash(in_network=True).model_id)
    assert models == [NEW.model_id] * 10 + [None] * 2


@pytest.mark.parametrize("live", [True, False])
def test_a_damaged_model_gives_way_to_the_previous(updated, start, live):
    model_path(updated, NEW.model_id).write_bytes(NEW.packed[:5000])
    run = start(updated) if live else replay(updated)
    assert run.model_id == installed_model_id(updated) == OLD.model_id


def test_with_no_intact_model_nothing_is_given_up_and_a_deployment_repairs_it(updated, start):
    for bundle in (OLD, NEW):
        model_path(updated, bundle.model_id).write_bytes(b"")
    with pytest.raises(PolarpulseError, match="damaged"):
        replay(updated)
    run = start(updated).sample(1)
    assert (run.model_id, run.kinds, installed_model_id(updated)) == (None, ["model refused"], NEW.model_id)
    install_model(updated, NEW)
    assert run.poll().model_id == NEW.model_id


def test_a_model_is_not_given_up_because_the_instrument_changed(updated, start):
    configure(updated, {"optics.wavelength_nm": "633"}, force=True)
    assert (start(updated).stop().model_id, installed_model_id(updated)) == (None, NEW.model_id)
    with pytest.raises(PolarpulseError, match="another instrument"):
        replay(updated)


def test_a_verdict_does_not_touch_a_model_that_was_deployed_meanwhile(updated, start, before_deciding):
    before_deciding(lambda name, _: 1 / (name != "new"))
    run = start(updated)
    with locked_ledger(updated):
        run.sample(1)
    before_deciding(lambda *_: None)
    install_model(updated, newer := variant(name="newer"))
    assert (run.poll().model_id, run.kinds) == (newer.model_id, ["model failed"])
    assert read_update_status(updated, "model").rejected is None


def test_a_proven_model_is_rolled_back_for_damage_but_not_for_errors(
    updated, start, before_deciding, monkeypatch
):
    monkeypatch.setattr(probation, "PROBATION_S", 1)
    run = start(updated).sample(2)
    before_deciding(lambda name, _: 1 / (name != "new"))
    assert run.sample(3).kinds == ["model proven", "warning", "warning", "model failed"]
    assert (run.model_id, installed_model_id(updated)) == (OLD.model_id, NEW.model_id)
    model_path(updated, NEW.model_id).write_bytes(b"")
    assert start(updated).model_id == installed_model_id(updated) == OLD.model_id


def test_the_table_has_no_dead_end_and_no_short_cut():
    assert {state for state, _ in TRANSITIONS} == set(ProbationState) - {ProbationState.GONE}
    assert {cause for _, cause in TRANSITIONS} == set(Input)

    def ways_into(state):
        return [way for way, after in TRANSITIONS.items() if after is state]

    assert ways_into(ProbationState.PROVEN) == [(ProbationState.PASSED, Input.RECORDED)]
    assert ways_into(ProbationState.PASSED) == [(ProbationState.TESTING, Input.COMPLETE)]
