import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from host.research.papers.report import largest_count_error
from host.research.papers.results import PUBLISHED, SUSPENSIONS, LearningCurve, add_epoch
from host.research.papers.seawater import LabelledRows, SigmoidNetwork, SupportVectorMachine
from host.research.papers.study import mixed_suspensions, most_typical, similarity


@pytest.fixture(autouse=True)
def one_thread():
    """As in a study. On a busy machine, threads would spend their time waiting for each other."""
    with threadpool_limits(1):
        yield


def rings(counts, seed):
    """Classes at radii 0, 1, 2..., which no linear rule separates."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(counts)), counts).astype(np.int16)
    angles = rng.uniform(0, 2 * np.pi, len(labels))
    points = (labels * [np.cos(angles), np.sin(angles)]).T + rng.normal(0, 0.1, (len(labels), 2))
    return LabelledRows(points.astype(np.float32), labels)


@pytest.mark.parametrize("counts", [[300, 60], [100, 100, 100]])
def test_both_classifiers_learn_rings(counts):
    train, validation, test = (rings(counts, seed) for seed in range(3))
    rng = np.random.default_rng(0)
    network = SigmoidNetwork(train, validation, len(counts), rng, epochs=150)
    for score in (network.log_probabilities, SupportVectorMachine(train, validation, rng).scores):
        assert np.mean(score(test.inputs).argmax(axis=1) == test.labels) > 0.97
    assert network.curve["mse"][-1] < network.curve["mse"][0] / 10


def test_the_gradient_is_that_of_the_loss():
    rows, rng = rings([20, 30, 10], 0), np.random.default_rng(0)
    network = SigmoidNetwork(rows, rows, 3, rng, epochs=1)
    assert network.details["parameters"] == 3 * 5 + 6 * 6 + 7 * 4 + 5 * 3
    weights, steps = network.weights, 1e-2 * np.eye(len(network.weights))
    loss = network.objective
    slopes = [(loss(weights + step)[0] - loss(weights - step)[0]) / 2e-2 for step in steps]
    np.testing.assert_allclose(loss(weights)[1], slopes, atol=1e-3)


def test_a_learning_curve_has_accuracy_and_the_error_from_one_hot_targets():
    curve = LearningCurve(accuracy=[], mse=[])
    add_epoch(curve, np.array([[1, 0], [0.75, 0.25]]), np.array([0, 1]))
    assert (curve["accuracy"], curve["mse"]) == ([0.5], [2 * 0.75**2 / 4])


@pytest.mark.parametrize(("each", "share"), [(500, 1), (40, 0.1)])
def test_suspensions_have_the_papers_algae_and_proportions(each, share):
    classes = ["beads", "chaetoceros", "cryptomonas", "dunaliella", "phaeocystis"]
    labels = np.repeat(np.arange(5), each)
    scores = {"right": np.eye(5)[labels] + [9, 0, 0, 0, 0], "merges": np.eye(5)[np.minimum(labels, 3)]}
    result = mixed_suspensions(classes, labels, scores, np.random.default_rng(0))
    assert result["classes"] == ["dunaliella", "cryptomonas", "chaetoceros", "phaeocystis"]
    np.testing.assert_allclose(result["preset"], share * np.array(SUSPENSIONS))
    assert result["counted"]["right"] == result["preset"]
    np.testing.assert_allclose(result["counted"]["merges"][0], share * np.array([200, 100, 100, 0]))


def test_the_published_counts_give_the_errors_that_the_paper_states():
    errors = [largest_count_error(SUSPENSIONS, one) for one in PUBLISHED["seawater"]["suspensions"].values()]
    assert errors == pytest.approx([0.6, 0.25])


def test_ranking_and_similarity():
    scores = np.array([[9, 8, 0], [5, 0, 0], [0, 3, 1], [0, 1, 7]])
    assert most_typical(scores, 2).tolist() == [1, 2]
    assert similarity(["x", "y"], np.array([0, 0, 1, 1]), scores) == {"x": [1, 0, 0], "y": [0, 0.5, 0.5]}
