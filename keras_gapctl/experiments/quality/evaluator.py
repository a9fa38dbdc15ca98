"""Scores a run as it trains."""

import base64
import io
import math
from collections import defaultdict
from functools import lru_cache
from typing import Any

import keras
import numpy as np
from PIL import Image

from keras_gapctl import metrics, streams
from keras_gapctl.experiments.quality import data
from keras_gapctl.experiments.quality.tasks import PERIOD, Task
from keras_gapctl.laws import Reading
from keras_gapctl.utils import images as image_utils

HELD_OUT_SEED = 10_000
_SAMPLE_COUNT, _PHOTOGRAPH_COUNT, _REAL_SAMPLE_COUNT = 2500, 1000, 5000
_READING_FIELDS = "generator_rate", "discriminator_rate", "gap", "diversity"
_LABEL_WEIGHT = 10.0  # about the features' stddev, so that a wrong class counts


class Evaluator(keras.callbacks.Callback):
    """Compares the averaged generator with held-out data after each of `epochs`.

    Attributes:
        series: By name, a figure for each score.
        readings: By name, the median of a reading's field in each epoch, scored or not.
        image: The latest samples as a PNG in Base64, if they are photographs.
    """

    def __init__(self, task: Task, sources: data.Sources, period: int, epochs: range) -> None:
        super().__init__()
        self._task, self._sources, self._period, self._epochs = task, sources, period, epochs
        self._recent: list[Reading] = []
        self.series: dict[str, list[float]] = defaultdict(list)
        self.readings: dict[str, list[float]] = defaultdict(list)
        self.image = ""

    def on_block_end(self, reading: Reading) -> None:
        self._recent.append(reading)

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        for name in _READING_FIELDS:
            finite = list(filter(math.isfinite, (getattr(r, name) for r in self._recent)))
            self.readings[name].append(float(np.median(finite or [math.nan])))
        self._recent = []
        if epoch in self._epochs:
            self.score_generator()

    def score_generator(self) -> None:
        task, step = self._task, self.model.step_count
        phase = max(step - 1, 0) // self._period if task.rotating else 0
        real, conditions = _load_test_features(task, self._sources, phase)
        count = _PHOTOGRAPH_COUNT if task.data in data.PHOTOGRAPHS else _SAMPLE_COUNT
        samples = self.model.generate(count, None if conditions is None else conditions[:count])
        self.series["step"].append(step)
        if not np.isfinite(samples).all():
            self.series["distance"].append(math.inf)
            return
        fake = _extract_features(task, self._sources, samples, conditions)
        self.series["distance"].append(metrics.frechet_distance(real, fake))
        self.series["variance"].append(float(fake.var(0).sum() / real.var(0).sum()))
        if task.data in data.CENTRES:
            self.series["modes"].append(metrics.covered_modes(samples, data.CENTRES[task.data]))
        if task.data in data.PHOTOGRAPHS:
            self.image = encode_png(image_utils.draw_image_grid(samples[:64]))


def encode_png(image: Image.Image) -> str:
    """Returns the image as a PNG in Base64, for a run's JSON record."""
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def decode_png(text: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(text)))


@lru_cache(maxsize=8)
def _load_test_features(task: Task, sources: data.Sources, phase: int) -> tuple[np.ndarray, Any]:
    """The real samples' features, and the conditions that they came with."""
    if task.rotating or task.data in data.CENTRES:
        stream: streams.Stream = task.build_stream(sources, "test", PERIOD, HELD_OUT_SEED)
        real, labels = stream.sample(phase * PERIOD, _REAL_SAMPLE_COUNT)
    else:
        samples = data.load_dataset(task.data, "test", sources)
        order = np.random.default_rng(HELD_OUT_SEED).permutation(len(samples))
        real, labels = samples.take(order[:_REAL_SAMPLE_COUNT])
    conditions = labels if task.conditional else None
    if task.game == "translation":
        conditions = data.compute_edges(real)
    return _extract_features(task, sources, real, conditions), conditions


def _extract_features(
    task: Task, sources: data.Sources, samples: np.ndarray, labels: Any
) -> np.ndarray:
    features = data.get_extractor(task.data, sources)(samples)
    if not task.conditional:
        return features
    return np.hstack([features, _LABEL_WEIGHT * np.eye(10)[labels[: len(samples)]]])
