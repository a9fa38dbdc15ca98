"""The benchmark's data, and the features in which samples of each kind are compared."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from keras_gapctl import metrics, streams

CLASS_FREQUENCIES = ((0.5, 0.25, 0.15, 0.07, 0.03), (0.6, 0.3, 0.1))
CENTRES = {"ring": streams.ring_centres(), "grid": streams.grid_centres()}
PHOTOGRAPHS = ("cifar10", "cifar10-300", "cifar10-2000", "cifar10-edges")
_TABLE_ROWS, _TABLE_NUMBERS = 10_000, 4
WAVEFORM_LENGTH, _WAVEFORM_COUNT = 256, 4000
_COMPONENTS = 32
_RBF_WIDTH = 0.3  # six times a mode's stddev, and a fifth of the distance between modes


@dataclass(frozen=True)
class Sources:
    """Each data set's location: a tfds name, a .npz file, or a directory of train/ and test/."""

    mnist: str = "mnist"
    fashion_mnist: str = "fashion_mnist"
    cifar10: str = "cifar10"


@cache
def load_dataset(name: str, split: str, sources: Sources) -> streams.Samples:
    """A suffix after a hyphen names a variant of a data set."""
    if name == "table":
        return streams.load(generate_table(seed=int(split == "test")))
    if name == "waveforms":
        return streams.load(generate_waveforms(seed=int(split == "test")))
    if name == "digits":  # too few to split
        return streams.load("digits")
    source, _, variant = name.partition("-")
    location = getattr(sources, source)
    samples = streams.load(
        Path(location, split) if Path(location, split).is_dir() else location, split
    )
    rows, labels = samples.rows[np.arange(len(samples))], samples.labels
    samples = replace(samples, rows=rows.reshape(*rows.shape[:3], -1))
    if variant.isdecimal() and split == "train" and labels is not None:
        chosen = np.random.default_rng(0).permutation(len(rows))[: int(variant)]
        return replace(samples, rows=rows[chosen], labels=labels[chosen])
    return replace(samples, scale=1 / 255, offset=0.0) if variant == "unit" else samples


def generate_table(seed: int) -> np.ndarray:
    """Synthetic records: numbers that depend on two one-hot columns of uneven classes."""
    random, structure = np.random.default_rng(seed), np.random.default_rng(100)
    columns = [np.eye(len(s))[random.choice(len(s), _TABLE_ROWS, p=s)] for s in CLASS_FREQUENCIES]
    classes = np.concatenate(columns, axis=1)
    means = classes @ structure.normal(0, 0.6, (classes.shape[1], _TABLE_NUMBERS))
    return np.concatenate([random.normal(means, 0.4), classes], axis=1, dtype=np.float32)


def generate_waveforms(seed: int) -> np.ndarray:
    """Returns synthetic notes in [-1, 1]: four decaying harmonics of a random pitch, with noise."""
    random, shape = np.random.default_rng(seed), (_WAVEFORM_COUNT, 1, 1)
    time, harmonics = np.arange(WAVEFORM_LENGTH)[:, None], np.arange(1, 5)
    phases = 2 * np.pi * (random.uniform(0.03, 0.1, shape) * time + random.uniform(0, 1, shape))
    amplitudes = random.uniform(0.2, 0.5, shape) * random.uniform(0.3, 0.8, shape) ** (
        harmonics - 1
    )
    notes = np.sum(amplitudes * np.sin(harmonics * phases), axis=2, keepdims=True)
    notes *= np.exp(-random.uniform(0, 2, shape) * time / WAVEFORM_LENGTH)
    return np.clip(random.normal(notes, 0.01), -1, 1).astype(np.float32)


def compute_edges(photographs: np.ndarray) -> np.ndarray:
    """Returns each pixel's gradient magnitude, with 0 mapped to -1."""
    down, across = np.gradient(photographs.mean(3, keepdims=True), axis=(1, 2))
    return (4 * np.hypot(down, across) - 1).astype(np.float32)


@cache
def get_extractor(name: str, sources: Sources) -> Callable[[Any], np.ndarray]:
    if name in PHOTOGRAPHS:
        return metrics.Pretrained("resnet18")
    if name in CENTRES:
        return lambda points: _compute_rbf_features(points, CENTRES[name])
    if name == "table":
        return np.asarray
    from sklearn.decomposition import PCA  # slow to import

    def flatten(samples: np.ndarray) -> np.ndarray:
        rows = samples.reshape(len(samples), -1)
        # The phases are uniform, so raw waveforms would have the same moments as noise.
        return np.log(np.abs(np.fft.rfft(rows)) + 0.1) if name == "waveforms" else rows

    samples = load_dataset(name, "train", sources)
    rows = samples.take(np.arange(min(len(samples), 10_000)))[0]
    components = PCA(_COMPONENTS, random_state=0).fit(flatten(rows))
    return lambda samples: components.transform(flatten(samples))


def _compute_rbf_features(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """One RBF per mode. A Fréchet distance of raw coordinates would not detect a lost mode."""
    squared = np.sum((points[:, None] - centres) ** 2, axis=2)
    return 10 * np.exp(-squared / (2 * _RBF_WIDTH**2))
