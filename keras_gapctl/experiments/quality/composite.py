"""Composite-loss tasks: the same program with and without `SaddleGapController()`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import keras_gapctl as gapctl
from keras_gapctl.experiments.quality import data, tables
from keras_gapctl.experiments.quality.data import Sources
from keras_gapctl.experiments.quality.evaluator import HELD_OUT_SEED, decode_png, encode_png
from keras_gapctl.experiments.quality.runner import Result
from keras_gapctl.experiments.quality.study import Study
from keras_gapctl.utils.images import tile_images

_MODELS_MODULE = "keras_gapctl.experiments.quality.composite_models"  # it needs TensorFlow
_TEST_COUNT, _TEST_PHOTOGRAPH_COUNT, _SHOWN_COUNT = 1500, 500, 8
_SCORES = "error", "distance"
_UNCONTROLLED_SOURCES = (
    *("streams/", "metrics/", "experiments/custom_steps"),
    *(f"experiments/quality/{name}" for name in ("architectures", "composite", "data")),
)


def _downsample_images(images: np.ndarray) -> np.ndarray:
    return np.mean([images[:, row::2, column::2] for row in (0, 1) for column in (0, 1)], axis=0)


def _mask_centre(images: np.ndarray) -> np.ndarray:
    masked, margin = images.copy(), images.shape[1] // 4
    masked[:, margin:-margin, margin:-margin] = 0
    return masked


def _compute_spectrograms(waveforms: np.ndarray) -> np.ndarray:
    return np.asarray(import_module(_MODELS_MODULE).compute_log_spectrogram(waveforms))


class CompositeTask(NamedTuple):
    """A model of `composite_models`, and its data.

    Attributes:
        get_inputs: Maps targets to the generator's inputs.
        pretraining_steps: Steps on the supervised loss alone, before the run and the controller.
    """

    class_name: str
    data: str
    steps: int
    batch_size: int
    get_inputs: Callable[[np.ndarray], np.ndarray] = np.asarray
    pretraining_steps: int = 0

    def build_model(self, shape: Sequence[int]) -> keras.Model:
        return getattr(import_module(_MODELS_MODULE), self.class_name)(shape)

    def fit_model(
        self, model: keras.Model, targets: np.ndarray, callbacks: Sequence[Any] = ()
    ) -> None:
        """Makes one pass over `targets`, in their order."""
        inputs = self.get_inputs(targets)
        model.fit(inputs, targets, self.batch_size, 1, 0, list(callbacks), shuffle=False)


TASKS = {
    "autoencoder": CompositeTask("DenseAutoencoder", "digits", 1120, 64),
    "vqgan": CompositeTask("VqGan", "cifar10", 800, 8),
    "super-resolution": CompositeTask(
        "SuperResolution", "cifar10", 600, 8, _downsample_images, 800
    ),
    "vocoder": CompositeTask("Vocoder", "waveforms", 1000, 16, _compute_spectrograms),
    "inpainting": CompositeTask("Inpainting", "fashion_mnist", 1000, 16, _mask_centre, 600),
}


@dataclass(frozen=True)
class CompositeRun:
    """Scores the generator that `fit` leaves, on test data."""

    task: str
    is_controlled: bool
    seed: int

    @property
    def compilation_key(self) -> str:
        return self.task

    @property
    def baseline_sources(self) -> tuple[str, ...]:
        return () if self.is_controlled else _UNCONTROLLED_SOURCES

    def get_settings(self) -> dict[str, Any]:
        return asdict(self)

    def train(self, sources: Sources) -> Result:
        task, controller = TASKS[self.task], gapctl.SaddleGapController()
        pretrained_weights = _pretrain_generator(task, self.seed, sources)
        targets = _sample_targets(task, task.steps, [self.seed, 0], sources)
        keras.utils.set_random_seed(self.seed)
        model = task.build_model(targets.shape[1:])
        if pretrained_weights:
            model.generator.set_weights(pretrained_weights)
        try:
            task.fit_model(model, targets, [controller] if self.is_controlled else [])
            result = _score_generator(task, model, sources)
        except gapctl.TrainingFailed:
            result = dict.fromkeys(_SCORES, math.inf)
        return result | {"verdict": controller.verdict}


def report_composite(study: Study, names: Sequence[str], output_directory: Path) -> str:
    """Also writes `composite-TASK.png`, with the samples of the first seed."""
    rows, verdicts = [], []
    baseline: dict[str, tables.Sample] = {}
    controlled: dict[str, tables.Sample] = {}
    for name in names:
        without_callback, with_callback = (
            study.get_results(CompositeRun(name, is_controlled, seed) for seed in study.seeds)
            for is_controlled in (False, True)
        )
        for score in _SCORES:
            label = f"{name}: {score}"
            baseline[label] = [result[score] for result in without_callback]
            controlled[label] = [result[score] for result in with_callback]
            cells = [tables.format_with_range(column[label]) for column in (baseline, controlled)]
            rows.append(
                [label, *cells, tables.format_ratio([controlled[label]], [baseline[label]])]
            )
        verdicts += [f"- {name}: {result['verdict']}\n" for result in with_callback[:1]]
        shown = {"Without the callback": without_callback[:1], "With it": with_callback[:1]}
        _save_samples(shown, output_directory / f"composite-{name}.png")
    summary = tables.summarize_ratios(controlled, baseline)
    rows += [[label, "", "", cell] for label, cell in summary.items()]
    header = ["Score", "Without the callback", "With it", "With / without"]
    return f"{tables.format_table('Composite losses', header, rows)}\n{''.join(verdicts)}"


def _sample_targets(task: CompositeTask, steps: int, seed: Any, sources: Sources) -> np.ndarray:
    samples = data.load_dataset(task.data, "train", sources)
    indices = np.random.default_rng(seed).integers(len(samples), size=steps * task.batch_size)
    return samples.take(indices)[0]


@cache
def _pretrain_generator(task: CompositeTask, seed: int, sources: Sources) -> list[np.ndarray]:
    """Returns the generator's weights, or an empty list for a task without pretraining."""
    if not task.pretraining_steps:
        return []
    targets = _sample_targets(task, task.pretraining_steps, [seed, 1], sources)
    keras.utils.set_random_seed(seed)
    model = task.build_model(targets.shape[1:])
    schedule = keras.optimizers.schedules.CosineDecay(5e-3, task.pretraining_steps)
    model.generator.compile(keras.optimizers.Adam(schedule), model.supervised_loss)
    task.fit_model(model.generator, targets)
    return model.generator.get_weights()


@cache
def _load_test_set(name: str, sources: Sources) -> tuple[np.ndarray, np.ndarray]:
    """Returns the targets and their features."""
    samples = data.load_dataset(name, "test", sources)
    count = _TEST_PHOTOGRAPH_COUNT if name in data.PHOTOGRAPHS else _TEST_COUNT
    targets = samples.take(np.random.default_rng(HELD_OUT_SEED).permutation(len(samples))[:count])[
        0
    ]
    return targets, data.get_extractor(name, sources)(targets)


def _score_generator(task: CompositeTask, model: keras.Model, sources: Sources) -> Result:
    targets, real_features = _load_test_set(task.data, sources)
    outputs = np.asarray(model.generator(task.get_inputs(targets)))
    if not np.isfinite(outputs).all():
        return dict.fromkeys(_SCORES, math.inf)
    features = data.get_extractor(task.data, sources)(outputs)
    return {
        "error": float(model.supervised_loss(targets, outputs)),
        "distance": gapctl.metrics.frechet_distance(real_features, features),
        "image": encode_png(_draw_samples(targets[:_SHOWN_COUNT], outputs[:_SHOWN_COUNT])),
    }


def _draw_samples(targets: np.ndarray, outputs: np.ndarray) -> Image.Image:
    """Draws a row of targets above a row of outputs."""
    samples = np.concatenate([targets, outputs])
    if samples.ndim == 3:  # the start of each waveform, as a 64x64 bar plot
        levels = np.linspace(1, -1, 64)[:, None, None]
        samples = np.where(levels * samples[:, None, :64] >= levels**2, 1, -1)
    return tile_images(samples, len(targets), -1, 1)


def _save_samples(results_by_title: dict[str, list[Result]], path: Path) -> None:
    figure = Figure((10, 6), layout="constrained")
    for axes, (title, results) in zip(figure.subplots(2), results_by_title.items(), strict=True):
        axes.set_title(f"{title}: targets above outputs")
        axes.set_axis_off()
        if results and "image" in results[0]:
            axes.imshow(decode_png(results[0]["image"]), "gray", interpolation="nearest")
    figure.savefig(path)
