"""Jobs that users of Keras have. The law's constants are never fitted on the held-out ones."""

import argparse
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import losses, ops

from keras_gapctl.experiments.critical import data, encoder, nets

OPTIMIZERS: dict[str, Callable[..., keras.optimizers.Optimizer]] = {
    "sgd": keras.optimizers.SGD,
    "momentum": partial(keras.optimizers.SGD, momentum=0.9),
    "adam": keras.optimizers.Adam,
    "adamw": partial(keras.optimizers.AdamW, weight_decay=0.01),
    "rmsprop": keras.optimizers.RMSprop,
}
CLASSIFICATION_LOSS = losses.SparseCategoricalCrossentropy(from_logits=True)


class Job(NamedTuple):
    """A net, its data and its budget. With `CLASSIFICATION_LOSS`, its score is accuracy.

    Attributes:
        start: Where the search for the best peak begins.
        usual: The constant rate that a user would try first. By default it is Keras' own.
        tuning_seeds: More are needed where a rate that is too high breaks only some runs.
    """

    data: Callable[[], data.Data]
    net: Callable[[Any], Any]
    loss: Any
    optimizer: str
    batch_size: int
    steps: int
    start: float
    usual: float | None = None
    tuning_seeds: int = 2


def build_tuning_jobs(options: argparse.Namespace) -> dict[str, Job]:
    mnist, fashion = partial(_load_images, options.mnist), partial(_load_images, options.fashion)
    large = _bind_synthetic(lambda signal, random: 2e5 + 5e4 * random.normal(signal, 0.3))
    tiny = _bind_synthetic(lambda signal, random: 1e-3 * random.normal(signal, 0.3))
    rare = _bind_synthetic(
        lambda signal, random: (signal > 2.8) * random.normal(1e3, 50, len(signal))
    )
    counts = _bind_synthetic(lambda signal, random: random.poisson(np.exp(2 + signal / 2)))
    rates, digits = partial(nets.mlp, activation="exponential"), partial(nets.mlp, outputs=10)
    from_zero = partial(nets.mlp, kernel_initializer="zeros")  # or it only learns to output zero
    heavy = _bind_synthetic(lambda signal, random: 10 * np.exp(random.normal(signal, 0.5)))
    rare_class = lambda: mnist().map(_make_imbalanced)  # noqa: E731
    binary = partial(nets.mlp, activation="sigmoid")
    words, text = (
        partial(f, options.sst2) for f in (data.load_bags_of_words, data.load_next_characters)
    )
    return {
        "linear": Job(data.load_diabetes_data, nets.linear, "mse", "sgd", 32, 320, 0.05),
        "large-targets": Job(large, nets.mlp, "mse", "adam", 32, 800, 0.25, tuning_seeds=8),
        "tiny-targets": Job(tiny, from_zero, "mse", "adam", 32, 800, 0.001),
        "rare-targets": Job(rare, nets.mlp, "mse", "adam", 8, 1600, 0.016),
        "counts": Job(counts, rates, "poisson", "momentum", 32, 800, 0.002),
        "heavy-tails": Job(heavy, nets.mlp, "mse", "sgd", 32, 800, 5e-4, tuning_seeds=8),
        "imbalanced": Job(rare_class, binary, "binary_crossentropy", "rmsprop", 64, 800, 0.008),
        "batch-1": Job(fashion, digits, CLASSIFICATION_LOSS, "sgd", 1, 4000, 0.02),
        "long": Job(fashion, nets.dropout_mlp, CLASSIFICATION_LOSS, "adamw", 32, 12_000, 0.004),
        "mlp": Job(mnist, partial(digits, widths=(128,)), CLASSIFICATION_LOSS, "sgd", 64, 800, 0.8),
        "batch-2048": Job(fashion, digits, CLASSIFICATION_LOSS, "adam", 2048, 160, 0.016),
        "zero-start": Job(
            fashion, nets.zero_started_residual, CLASSIFICATION_LOSS, "adamw", 64, 800, 0.008
        ),
        "convnet": Job(mnist, nets.convnet, CLASSIFICATION_LOSS, "adam", 64, 640, 0.032),
        "transformer": Job(mnist, nets.transformer, CLASSIFICATION_LOSS, "momentum", 64, 640, 0.08),
        "embedding": Job(words, nets.bag_of_words, CLASSIFICATION_LOSS, "adam", 32, 400, 0.008),
        "autoencoder": Job(
            lambda: fashion().map(_use_inputs_as_targets),
            nets.autoencoder,
            "mse",
            "adam",
            64,
            640,
            0.008,
        ),
        "language-model": Job(
            text, nets.language_model, _compute_token_loss, "adamw", 16, 640, 0.016
        ),
        "encoder-2": _build_fine_tuning_job(options, 2, 4e-4),
    }


def build_held_out_jobs(options: argparse.Namespace) -> dict[str, Job]:
    mnist, fashion = partial(_load_images, options.mnist), partial(_load_images, options.fashion)
    cifar = partial(_load_images, options.cifar10, False)
    outliers = _bind_synthetic(
        lambda signal, random: 3 * signal + random.standard_t(3, len(signal))
    )
    deep, wide = (partial(nets.mlp, widths=w, outputs=10) for w in ((48,) * 4, (128, 32)))
    return {
        "outliers": Job(outliers, nets.smooth_mlp, "mse", "momentum", 16, 1200, 4e-3, None, 8),
        "batch-2": Job(mnist, deep, CLASSIFICATION_LOSS, "adam", 2, 4000, 0.002),
        "lstm": Job(fashion, nets.lstm, CLASSIFICATION_LOSS, "rmsprop", 32, 640, 0.016),
        "long-momentum": Job(mnist, wide, CLASSIFICATION_LOSS, "momentum", 16, 10_000, 0.04),
        "frozen": Job(fashion, nets.frozen_base, CLASSIFICATION_LOSS, "momentum", 64, 800, 0.32),
        "vae": Job(
            lambda: mnist().map(_use_inputs_as_targets),
            nets.variational_autoencoder,
            _compute_image_loss,
            "adam",
            64,
            640,
            0.008,
        ),
        "cifar-10": Job(
            cifar, nets.normalised_convnet, CLASSIFICATION_LOSS, "momentum", 32, 1280, 0.02
        ),
        "encoder-6": _build_fine_tuning_job(options, 6, 2e-4),
    }


def _build_fine_tuning_job(options: argparse.Namespace, depth: int, start: float) -> Job:
    net = partial(encoder.classifier, directory=options.sst2, depth=depth)
    sentences = partial(encoder.load_short_sentences, options.sst2)
    return Job(sentences, net, CLASSIFICATION_LOSS, "adamw", 8, 80, start, usual=5e-5)


_load_images = cache(data.load_images)


def _bind_synthetic(target: Callable) -> Callable[[], data.Data]:
    return partial(data.generate_synthetic, target)


def _use_inputs_as_targets(images: np.ndarray, labels: np.ndarray) -> data.Pair:
    return images, images.reshape(len(images), -1)


def _make_imbalanced(images: np.ndarray, labels: np.ndarray) -> data.Pair:
    """Is it an 8? Only every fifth 8 is kept."""
    kept = (labels != 8) | (np.arange(len(labels)) % 5 == 0)
    return images[kept], (labels[kept, None] == 8).astype("float32")


def _compute_token_loss(characters: Any, logits: Any) -> Any:
    return losses.sparse_categorical_crossentropy(characters, logits, from_logits=True)


def _compute_image_loss(pixels: Any, decoded: Any) -> Any:
    return ops.sum(ops.binary_crossentropy(pixels, decoded), -1)
