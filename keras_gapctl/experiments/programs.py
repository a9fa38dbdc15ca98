"""Four well-known kinds of GAN, each with a custom `train_step` and as an `AdversarialModel`."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

import keras_gapctl as gapctl
from keras_gapctl.experiments import nets
from keras_gapctl.experiments.quality import architectures


class Cycle(gapctl.Game):
    """CycleGAN with least squares. Generator n turns domain n into the other."""

    value, ceiling = -0.5, 0.0

    def payoff(self, generators: Any, critics: Any, batch: gapctl.games.Batch) -> Any:
        reals = batch.x, batch.y
        on_real = sum(ops.mean((critics[n](reals[1 - n]) - 1) ** 2) for n in (0, 1))
        on_fake = sum(ops.mean(critics[n](generators[n](reals[n])) ** 2) for n in (0, 1))
        return -(on_real + on_fake) / 2

    def generator_loss(self, generators: Any, critics: Any, batch: gapctl.games.Batch) -> Any:
        scores = (critics[n](generators[n](real)) for n, real in enumerate((batch.x, batch.y)))
        terms = {"adversarial": sum(ops.mean((score - 1) ** 2) for score in scores)}
        return terms | self.supervised_loss(generators, critics, batch)

    def supervised_loss(self, generators: Any, critics: Any, batch: gapctl.games.Batch) -> Any:
        reals, terms = (batch.x, batch.y), {"cycle": 0.0, "identity": 0.0}
        for n in (0, 1):
            fake = generators[n](reals[n])
            terms["cycle"] += 10 * ops.mean(ops.abs(generators[1 - n](fake) - reals[n]))
            terms["identity"] += 5 * ops.mean(ops.abs(generators[n](reals[1 - n]) - reals[1 - n]))
        return terms

    def samples(self, generators: Any, critics: Any, batch: gapctl.games.Batch) -> Any:
        return batch.y, generators[0](batch.x)


def reduce_contrast(images: np.ndarray) -> np.ndarray:
    """Returns the images in CycleGAN's source domain."""
    return (0.3 + 0.4 * images).astype(np.float32)


def build_cyclegan(shape: Sequence[int], filters: int = 16) -> tuple[list[Any], list[Any]]:
    """Returns two generators with a residual block, and two patch discriminators."""

    def build_generator() -> keras.Model:
        image = keras.Input(tuple(shape))
        x = layers.Conv2D(filters, 4, 2, "same", activation="relu")(image)
        inner = layers.Conv2D(filters, 3, 1, "same", activation="relu")(x)
        x += layers.Conv2D(filters, 3, 1, "same")(inner)
        return keras.Model(
            image, layers.Conv2DTranspose(shape[2], 4, 2, "same", activation="tanh")(x)
        )

    generators = [build_generator() for _ in range(2)]
    return generators, [architectures.build_patch_discriminator(shape, filters) for _ in range(2)]


class Program(NamedTuple):
    """One kind of GAN.

    Attributes:
        build_nets: Maps a sample's shape to `(generator, discriminator)`.
        class_name: The model in `custom_steps`.
        model_options: The arguments that give an `AdversarialModel` the same game.
        get_arrays: Maps images and labels to the arrays that `fit` takes.
    """

    build_nets: Callable[[Sequence[int]], tuple[Any, Any]]
    class_name: str
    model_options: dict[str, Any]
    get_arrays: Callable[[np.ndarray, Any], tuple[np.ndarray, ...]] = lambda images, _: (images,)

    def build_custom_model(self, generator: Any, discriminator: Any) -> keras.Model:
        module = import_module("keras_gapctl.experiments.custom_steps")  # it needs TensorFlow
        return getattr(module, self.class_name)(generator, discriminator)

    def build_adversarial_model(self, generator: Any, discriminator: Any) -> keras.Model:
        model = gapctl.AdversarialModel(generator, discriminator, **self.model_options)
        model.compile()
        return model


PROGRAMS = {
    "dcgan": Program(architectures.build_thin_gan, "Dcgan", {}),
    "conditional": Program(
        architectures.build_projection_gan, "ConditionalGan", {}, lambda *arrays: arrays
    ),
    "wgan-gp": Program(
        partial(nets.dcgan, filters=16),
        "WganGp",
        {"game": "wasserstein_gp", "discriminator_steps": 5},
    ),
    "cyclegan": Program(
        build_cyclegan, "CycleGan", {"game": Cycle()}, lambda x, _: (reduce_contrast(x[::-1]), x)
    ),
}
