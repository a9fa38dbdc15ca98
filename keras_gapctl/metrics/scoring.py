"""All the measures of one set of samples."""

import math
from collections.abc import Callable

import numpy as np

from keras_gapctl.metrics.classifier import Classifier
from keras_gapctl.metrics.distances import frechet_distance, kernel_distance
from keras_gapctl.metrics.diversity import class_entropy, precision_recall
from keras_gapctl.utils.arrays import to_array

Extractor = Callable[[np.ndarray], np.ndarray]

_PRESENT_SHARE = 0.25  # of an even share: rarer classes are the classifier's own mistakes
_COLLAPSED_ENTROPY, _COLLAPSED_VARIANCE = 0.5, 0.1
_NEIGHBOUR_SAMPLES = 500
_NON_FINITE_SCORES = dict.fromkeys(
    ("accuracy", "confidence", "class_entropy", "precision", "recall"), 0.0
)


def score_samples(
    real: np.ndarray,
    fake: np.ndarray,
    classifier: Classifier,
    extractor: Extractor | None = None,
    asked_labels: np.ndarray | None = None,
) -> dict[str, float]:
    """Compare generated samples with held-out ones. docs/metrics.md defines each figure.

    Args:
        real, fake: The two sets of samples.
        classifier: Trained on real data.
        extractor: Maps samples to features; by default the classifier's.
        asked_labels: The class that a conditional generator was asked for, per sample.

    Returns:
        Each metric by its log key.
    """
    if not np.isfinite(fake).all():
        distances = dict.fromkeys(("frechet_distance", "kernel_distance"), math.inf)
        return {**distances, **_NON_FINITE_SCORES, "collapsed": 1.0}
    extract = extractor or classifier.features
    real_features, fake_features = to_array(extract(real)), to_array(extract(fake))
    probabilities = classifier.probabilities(fake)
    real_classes = classifier.classes[classifier.probabilities(real).argmax(1)]
    fake_classes = classifier.classes[probabilities.argmax(1)]
    if asked_labels is None:
        seen, counts = np.unique(real_classes, return_counts=True)
        is_correct = np.isin(fake_classes, seen[counts >= _PRESENT_SHARE * counts.mean()])
    else:
        is_correct = fake_classes == asked_labels
    precision, recall = precision_recall(
        real_features[:_NEIGHBOUR_SAMPLES], fake_features[:_NEIGHBOUR_SAMPLES]
    )
    entropy = class_entropy(fake_classes)
    collapsed = (
        entropy < _COLLAPSED_ENTROPY * class_entropy(real_classes)
        or fake_features.var(0).sum() < _COLLAPSED_VARIANCE * real_features.var(0).sum()
    )
    return {
        "frechet_distance": frechet_distance(real_features, fake_features),
        "kernel_distance": kernel_distance(real_features, fake_features),
        "accuracy": float(is_correct.mean()),
        "confidence": float(probabilities.max(1).mean()),
        "class_entropy": entropy,
        "precision": precision,
        "recall": recall,
        "collapsed": float(collapsed),
    }
