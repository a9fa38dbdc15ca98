"""A small classifier, trained on the held-out data, that gives features and classes for scoring."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

_HIDDEN = (128, 32)
_BATCH, _STEPS = 128, 1000
_CLUSTERS = 10


class Classifier:
    """An MLP whose last hidden layer gives 32 features.

    Args:
        samples: Real data, in the generator's range.
        labels: One class per sample. Without them, ten k-means clusters stand in.
        seed: The same seed and data give the same classifier.

    Attributes:
        classes: The label of each column of `probabilities`.
    """

    def __init__(self, samples: ArrayLike, labels: ArrayLike | None = None, seed: int = 0) -> None:
        # scikit-learn is slow to import.
        from sklearn.cluster import KMeans
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.neural_network import MLPClassifier

        rows = _flatten(samples)
        batch = min(_BATCH, len(rows))
        epochs = -(-_STEPS * batch // len(rows))
        self._net = MLPClassifier(
            _HIDDEN, batch_size=batch, max_iter=epochs, n_iter_no_change=epochs, random_state=seed
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            if labels is None or len(np.unique(np.asarray(labels))) < 2:
                labels = KMeans(min(_CLUSTERS, len(rows)), random_state=seed).fit_predict(rows)
            self._net.fit(rows, labels)
        self.classes: np.ndarray = self._net.classes_

    def features(self, samples: ArrayLike) -> np.ndarray:
        rows = _flatten(samples)
        for kernel, bias in zip(self._net.coefs_[:-1], self._net.intercepts_, strict=False):
            rows = np.maximum(rows @ kernel + bias, 0)
        return rows

    def probabilities(self, samples: ArrayLike) -> np.ndarray:
        return self._net.predict_proba(_flatten(samples))


def _flatten(samples: ArrayLike) -> np.ndarray:
    samples = np.asarray(samples, np.float32)
    return samples.reshape(len(samples), -1)
