import math

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_gapctl import metrics, streams


@pytest.fixture(scope="module")
def ring():
    samples, labels = streams.ring().sample(0, 1000)
    return samples, labels, metrics.Classifier(samples, labels)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.integers(2, 12))
def test_frechet_distance_matches_scipy(seed, width):
    random = np.random.default_rng(seed)
    a, b = (random.normal(size=(n, width)) @ random.normal(size=(width, width)) for n in (60, 90))
    b += 0.5
    first, second = np.cov(a.T), np.cov(b.T)
    root = scipy.linalg.sqrtm(first @ second).real
    expected = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(first + second - 2 * root)
    assert metrics.frechet_distance(a, b) == pytest.approx(expected, rel=1e-5)
    assert metrics.frechet_distance(b, a) == pytest.approx(expected, rel=1e-5)


def test_frechet_distance_of_degenerate_sets():
    few = np.random.default_rng(0).normal(size=(5, 32))
    assert metrics.frechet_distance(few, few + 1) == pytest.approx(32)
    assert metrics.frechet_distance([[-1], [1]], [[3], [3]]) == pytest.approx(9 + 2)
    assert metrics.frechet_distance(few, few * np.nan) == math.inf
    with pytest.raises(ValueError, match="same extractor"):
        metrics.frechet_distance(few, few[:, :3])
    with pytest.raises(ValueError, match="at least 2"):
        metrics.frechet_distance(few, few[:1])


def test_class_entropy():
    assert metrics.class_entropy([4, 4, 4]) == 0
    assert metrics.class_entropy([0, 1, 2, 7] * 3) == pytest.approx(math.log(4))


def test_dropped_modes_cost_recall_and_stray_samples_cost_precision():
    line = np.arange(20.0)
    both = np.concatenate([line, line + 1000])
    assert metrics.precision_recall(both, line) == (1.0, 0.5)
    assert metrics.precision_recall(line, both) == (0.5, 1.0)


def test_covered_modes():
    centres = streams.grid_centres()
    samples = np.concatenate([centres[:7] + 0.1, centres[7:] + 0.11])
    assert metrics.covered_modes(samples, centres) == 7


def test_loss_oscillation_ignores_a_trend():
    steps = np.arange(400)
    assert metrics.loss_oscillation(0.1 * steps) == pytest.approx(0, abs=1e-9)
    assert metrics.loss_oscillation(0.1 * steps + (-1) ** steps) == pytest.approx(1, abs=0.01)
    assert math.isnan(metrics.loss_oscillation([1, math.inf, 2]))


@pytest.mark.parametrize(
    ("flags", "episodes"), [([], 0), ([1, 1, 0], 0), ([1, 1], 1), ([1, 0, 1, 1, 0, 1], 2)]
)
def test_collapse_episodes(flags, episodes):
    assert metrics.collapse_episodes(flags) == episodes


def test_recovery_steps():
    distances = [1, 1, 1, 9, 2, 1, 9, 9, 9, 1, 1, 1, 9]
    assert metrics.recovery_steps(range(10, 140, 10), distances, 30, threshold=2) == [20, 30, 10]


def test_scores_tell_good_from_collapsed_and_broken(ring):
    real, labels, classifier = ring
    good = metrics.score_samples(real, streams.ring().sample(1, 1000)[0], classifier)
    assert good["class_entropy"] == pytest.approx(math.log(8), abs=0.02)
    assert min(good[name] for name in ("accuracy", "confidence", "precision", "recall")) > 0.9
    narrow = metrics.score_samples(real, real[labels < 2], classifier)
    assert narrow["frechet_distance"] > 20 * good["frechet_distance"]
    assert narrow["recall"] == pytest.approx(0.25, abs=0.06)
    broken = metrics.score_samples(real, real * np.nan, classifier)
    assert broken.keys() == good.keys()
    assert (good["collapsed"], narrow["collapsed"], broken["collapsed"]) == (0, 1, 1)


def test_accuracy_counts_current_or_asked_classes(ring):
    real, labels, classifier = ring
    scores = metrics.score_samples(real[labels < 2], real, classifier)
    assert scores["accuracy"] == np.mean(labels < 2)
    scores = metrics.score_samples(real, real, classifier, asked_labels=np.zeros(len(real)))
    assert scores["accuracy"] == np.mean(labels == 0)


def test_extractor_can_be_swapped(ring):
    real, _, classifier = ring
    scores = metrics.score_samples(real, real + 1, classifier, extractor=lambda x: 3 * x)
    assert scores["frechet_distance"] == pytest.approx(18, rel=1e-4)


def test_unlabelled_data_is_clustered(ring):
    classifier = metrics.Classifier(ring[0])
    assert len(classifier.classes) == 10
    assert classifier.features(ring[0]).shape == (1000, 32)


def test_the_kernel_distance_matches_a_hand_calculation_and_has_no_bias():
    # The kernel is 1 within the first set, 27 within the second, and 1, 1, 8 and 27 between them.
    assert metrics.kernel_distance([[0], [1]], [[1], [2]]) == pytest.approx(1 + 27 - 2 * 37 / 4)
    draws = np.random.default_rng(0).normal(size=(400, 2, 10, 4))
    assert np.mean([metrics.kernel_distance(*pair) for pair in draws]) == pytest.approx(0, abs=0.08)
    real, fake = np.random.default_rng(0).normal(size=(2, 2500, 4))
    assert abs(metrics.kernel_distance(real, fake)) < 0.03 < metrics.kernel_distance(real, fake + 1)
    assert metrics.kernel_distance(real, fake * np.nan) == math.inf
