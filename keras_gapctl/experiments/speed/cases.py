"""The nets and data that are timed. The data is synthetic."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_gapctl import games, streams
from keras_gapctl.experiments import nets, programs
from keras_gapctl.experiments.quality.architectures import build_pix2pix, build_sngan
from keras_gapctl.experiments.quality.tasks import TASKS
from keras_gapctl.experiments.speed import architectures
from keras_gapctl.nets import build_dcgan

_MNIST, _CIFAR, _COLOUR, _SERIES = (28, 28, 1), (32, 32, 3), (64, 64, 3), (24, 4)


@dataclass(frozen=True)
class Case:
    """One workload.

    Attributes:
        build_nets: Maps `shape` to `(generator, discriminator)`, or to a compiled classifier.
        game: A name in `games.BY_NAME`, "paired", "cycle", "augmented" or "classifier".
        source: "array", "tf.data" or "directory".
        critical_rate: Whether the controller is `CriticalRateController`.
        has_torch_version: Whether the PyTorch loop can translate its layers.
    """

    build_nets: Callable[[tuple[int, ...]], Any]
    shape: tuple[int, ...]
    game: str = "non_saturating"
    batch_size: int = 64
    source: str = "array"
    critical_rate: bool = False
    has_torch_version: bool = False

    def build_game(self, has_probe: bool) -> games.Game:
        if self.game == "augmented":  # "auto" needs the probe
            return games.NonSaturating(augment="auto" if has_probe else 1.0)
        builders = {"paired": games.Paired, "cycle": programs.Cycle}
        return builders[self.game]() if self.game in builders else games.get(self.game)

    def generate_arrays(self, batch_count: int) -> tuple[np.ndarray, ...]:
        """Returns `(x,)` or `(x, y)`. Samples are blurred noise, which is not trivial to model."""
        random, count = np.random.default_rng(0), batch_count * self.batch_size
        noise = random.standard_normal((count, *self.shape), np.float32)
        samples = np.tanh(noise + np.roll(noise, 1, axis=1))
        if self.game in ("paired", "cycle"):
            return samples[::-1, ..., : 1 if self.game == "paired" else None].copy(), samples
        if self.game == "classifier":
            return samples, random.integers(10, size=count, dtype=np.int32)
        return (samples,)

    def build_fit_inputs(
        self, arrays: tuple[np.ndarray, ...], directory: Path, use_streams: bool
    ) -> tuple[Any, ...]:
        """Returns `fit`'s `x` and `y`. Images are read by `gapctl.streams` or by Keras."""
        if self.source == "array":
            return arrays
        import tensorflow as tf

        if self.source == "tf.data":
            dataset = tf.data.Dataset.from_tensor_slices(arrays[0]).shuffle(1024)
            return (dataset.batch(self.batch_size, drop_remainder=True).prefetch(2),)
        if not (directory := directory / "images").exists():
            directory.mkdir()
            for index, sample in enumerate(arrays[0]):
                keras.utils.save_img(directory / f"{index}.png", sample)
        if use_streams:
            return (streams.stationary(directory, batch_size=self.batch_size),)
        images = keras.utils.image_dataset_from_directory(
            directory, None, None, None, "grayscale", self.batch_size, self.shape[:2], verbose=False
        )
        return (images.map(lambda batch: batch / 127.5 - 1).cache(),)


_mlp_case = partial(Case, nets.mlp, _MNIST, has_torch_version=True)
CPU_CASES = {
    "tiny": Case(lambda _: nets.toy(), (2,), has_torch_version=True),
    "mlp": _mlp_case(),
    "mlp-tfdata": _mlp_case(source="tf.data"),
    "mlp-folder": _mlp_case(source="directory"),
    "mlp-10x": Case(partial(nets.mlp, width=5.0), _MNIST, has_torch_version=True),
    "mlp-critical": _mlp_case(critical_rate=True),
    "wgan-gp": _mlp_case("wasserstein_gp"),
    "recurrent": Case(nets.recurrent, _SERIES),
    "dcgan": Case(nets.dcgan, _MNIST, has_torch_version=True),
    "normalised": Case(architectures.build_normalised_dcgan, _MNIST, has_torch_version=True),
    "colour-64": Case(
        partial(nets.dcgan, filters=16, depth=3), _COLOUR, batch_size=16, has_torch_version=True
    ),
    "augmented": Case(TASKS["dcgan"].build_players, _CIFAR, "augmented", 32),
    "resnet": Case(build_sngan, _CIFAR, batch_size=16),
    "u-net": Case(build_pix2pix, _CIFAR, "paired", 16),
    "four-nets": Case(programs.build_cyclegan, _CIFAR, "cycle", 8),
}
GPU_CASES = {
    "dcgan-64": Case(partial(build_dcgan, filters=64), _COLOUR, has_torch_version=True),
    "sngan": Case(architectures.build_full_sngan, _CIFAR),
    "classifier": Case(
        architectures.build_classifier, _CIFAR, "classifier", 128, critical_rate=True
    ),
}
CASES = CPU_CASES | GPU_CASES
