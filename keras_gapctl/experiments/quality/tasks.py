"""What the benchmark trains: nets, a game and default hyperparameters, on full-size data."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import keras

from keras_gapctl import games, streams
from keras_gapctl.experiments.quality import architectures, data, held_out_architectures
from keras_gapctl.experiments.quality.data import Sources
from keras_gapctl.nets import Players, build_dcgan, build_mlp_gan

PERIOD = 500


class Hyperparameters(NamedTuple):
    """The settings of both players' Adam."""

    generator_rate: float
    discriminator_rate: float
    beta_1: float

    def build_optimizers(self) -> list[keras.optimizers.Optimizer]:
        return [keras.optimizers.Adam(rate, self.beta_1) for rate in self[:2]]


_build_dcgan = partial(build_dcgan, filters=16, logit_stddev=0.02)
_build_relu_mlp = partial(build_mlp_gan, activation=None, latent_dim=8, hidden_activation="relu")
_BUILDERS: dict[str, Callable[..., Players]] = {
    "dcgan": _build_dcgan,
    "plain dcgan": partial(build_dcgan, filters=16, batch_norm=(False, False), stddev=None),
    "silu dcgan": partial(_build_dcgan, hidden_activation="silu"),
    "resnet": architectures.build_sngan,
    "equalised": architectures.build_equalised_gan,
    "projection": architectures.build_projection_gan,
    "u-net": architectures.build_pix2pix,
    "thin": architectures.build_thin_gan,
    "mlp": partial(build_mlp_gan, widths=(128, 256)),
    "narrow mlp": partial(build_mlp_gan, widths=(64, 128)),
    "normalised mlp": architectures.build_batch_norm_mlp,
    "dropout mlp": architectures.build_dropout_mlp,
    "ctgan": partial(architectures.build_ctgan, groups=list(map(len, data.CLASS_FREQUENCIES))),
    "relu 2": partial(_build_relu_mlp, widths=[64] * 2),
    "relu 4": partial(_build_relu_mlp, widths=[64] * 4),
    "mixer": held_out_architectures.build_mixer_gan,
    "elu": held_out_architectures.build_elu_gan,
    "gated": held_out_architectures.build_gated_gan,
    "coordinate": held_out_architectures.build_coordinate_gan,
    "film": held_out_architectures.build_film_gan,
    "wavegan": held_out_architectures.build_wavegan,
}

# Keras seeds initializers in their order of construction. These nets draw their kernels' seeds in
# a fixed order instead, so that a seed of the benchmark keeps its initial weights and its score.
_KERNEL_SEED_INDICES: dict[str, Sequence[int]] = {
    "plain dcgan": range(1, 16, 2),
    "mlp": (1, 2, 0, 4, 5, 3),
    "narrow mlp": (1, 2, 0, 4, 5, 3),
    "relu 2": (0, 1, 4, 2, 3, 5),
    "relu 4": (0, 1, 2, 3, 8, 4, 5, 6, 7, 9),
}


def _reinitialize_kernels(players: Players, seed_indices: Sequence[int]) -> None:
    initializers = [keras.initializers.GlorotUniform() for _ in range(max(seed_indices) + 1)]
    kernels = [weight for net in players for weight in net.weights if weight.ndim > 1]
    for kernel, index in zip(kernels, seed_indices, strict=True):
        kernel.assign(initializers[index](kernel.shape))


@dataclass(frozen=True)
class Task:
    """One problem.

    Attributes:
        steps: The budget, in steps of fixed Adam. A method that costs more gets fewer.
        defaults: The hyperparameters that this architecture is usually trained with.
        rotating: Whether two classes at a time are shown, and changed every `PERIOD` steps.
        trained_on: The data of an earlier run, whose generator is paired with a new discriminator.
    """

    net: str
    data: str
    game: str = "non_saturating"
    batch_size: int = 32
    steps: int = 3000
    defaults: Hyperparameters = Hyperparameters(2e-4, 2e-4, 0.5)  # noqa: RUF009
    rotating: bool = False
    trained_on: str = ""

    @property
    def conditional(self) -> bool:
        return self.net in ("projection", "film")

    def build_players(self, shape: tuple[int, ...]) -> Players:
        random_state = random.getstate()
        players = _BUILDERS[self.net](shape)
        if self.net in _KERNEL_SEED_INDICES:
            random.setstate(random_state)
            _reinitialize_kernels(players, _KERNEL_SEED_INDICES[self.net])
        return players

    def build_game(self) -> games.Game:
        if self.game == "augmented":
            return games.NonSaturating(augment="auto")
        return games.Paired() if self.game == "translation" else games.get(self.game)

    def build_stream(self, sources: Sources, split: str, period: int, seed: int) -> streams.Stream:
        options: dict[str, Any] = {"batch_size": self.batch_size, "seed": seed}
        if self.data in data.CENTRES:
            return getattr(streams, self.data)(**options)
        samples = data.load_dataset(self.data, split, sources)
        if self.rotating:
            return streams.rotating_classes(samples, period, **options)
        if self.game != "translation":
            return streams.stationary(samples, labels=self.conditional, **options)

        def sample_pairs(rng: Any, step: int, count: int) -> Any:
            photographs = samples.take(rng.integers(len(samples), size=count))[0]
            return data.compute_edges(photographs), photographs

        return streams.Stream(sample_pairs, labels=True, **options)


TUNING_TASKS = {
    "dcgan": Task("dcgan", "cifar10"),
    "dcgan-plain": Task("plain dcgan", "cifar10"),
    "dcgan-300": Task("dcgan", "cifar10-300", steps=2000),
    "equalised": Task(
        "equalised", "digits", "wasserstein_gp", defaults=Hyperparameters(1e-3, 1e-3, 0.0)
    ),
    "thin": Task("thin", "mnist-unit", steps=2000),
    "rotating": Task("mlp", "mnist", rotating=True),
    "fine-tune": Task("narrow mlp", "mnist", steps=2000, trained_on="mnist"),
    "ring-2": Task("relu 2", "ring", batch_size=128, steps=6000),
    "ring-4": Task("relu 4", "ring", batch_size=128, steps=6000),
    "grid-2": Task("relu 2", "grid", batch_size=128, steps=10_000),
    "grid-4": Task("relu 4", "grid", batch_size=128, steps=10_000),
    "resnet": Task("resnet", "cifar10", "hinge", 16, 2000, Hyperparameters(1e-4, 4e-4, 0.0)),
    "conditional": Task("projection", "fashion_mnist", steps=2000),
    "translation": Task("u-net", "cifar10-edges", "translation", 8, 2000),
    "transfer": Task("normalised mlp", "fashion_mnist", steps=2000, trained_on="mnist"),
    "table": Task("ctgan", "table", "wasserstein_gp", 128),
    "long": Task("dropout mlp", "mnist", steps=20_000),
}
LONG_TASKS = {
    "dcgan-24k": Task("dcgan", "cifar10", steps=24_000),
    "dcgan-silu-24k": Task("silu dcgan", "cifar10", steps=24_000),
}
HELD_OUT_TASKS = {
    "mixer": Task("mixer", "fashion_mnist", steps=2000),
    "elu": Task("elu", "cifar10", "least_squares", 16, 2000, Hyperparameters(1e-4, 1e-4, 0.5)),
    "gated": Task("gated", "cifar10", "hinge", 16, 2000),
    "coordinate": Task(
        "coordinate", "mnist", batch_size=16, defaults=Hyperparameters(2e-3, 2e-3, 0.0)
    ),
    "film": Task("film", "mnist", "hinge", defaults=Hyperparameters(1e-4, 4e-4, 0.0)),
    "wavegan": Task(
        "wavegan", "waveforms", "relativistic", defaults=Hyperparameters(1e-4, 1e-4, 0.5)
    ),
}
"""Tasks for evaluating a finished law. One that influences the law moves to `TUNING_TASKS`."""
TASKS = TUNING_TASKS | LONG_TASKS | HELD_OUT_TASKS
