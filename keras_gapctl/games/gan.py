"""The base class of GAN games: sampling, scoring, gradient penalties and checks."""

import math
from abc import abstractmethod
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gapctl.backend import Tensor
from keras_gapctl.games import input_mapping
from keras_gapctl.games.augment import Augment, apply_augmentation, check_augment
from keras_gapctl.games.base import Game, Loss
from keras_gapctl.games.batch import Batch
from keras_gapctl.games.input_mapping import InputMapping
from keras_gapctl.games.sigmoid import find_last_activation
from keras_gapctl.games.signatures import normalizes_first, pack
from keras_gapctl.games.view import NetView
from keras_gapctl.utils.validation import check_range

_RANGE_TOLERANCE = 0.1  # dequantisation noise may slightly exceed the generator's range
_RANGES = {"tanh": (-1, 1), "sigmoid": (0, 1), "softmax": (0, 1), "relu": (0, math.inf)}


class GanGame(Game):
    """A GAN, defined by a payoff on the discriminator's logits for real and generated samples.

    Penalties are part of the payoff, since they limit what the discriminator can gain. With a list
    or dict of discriminators, the payoff and the generator's loss are means over them.

    Args:
        r1: γ in the penalty γ/2 · E‖∇D(real)‖².
        r2: The same on generated samples.
        gradient_penalty: λ in λ · E(‖∇D(mix)‖ - 1)², on uniform mixes of real and generated.
        augment: Transforms the discriminator's inputs. "auto" is colour jitter, translation and
            cutout at a strength that follows its overfitting, and a number is a fixed strength. A
            custom function takes `(samples)`, or `(samples, strength)`.

    An omitted argument defaults to the class attribute.
    """

    r1 = r2 = gradient_penalty = 0.0
    map_inputs = staticmethod(input_mapping.map_unpaired_inputs)

    def __init__(
        self,
        r1: float | None = None,
        r2: float | None = None,
        gradient_penalty: float | None = None,
        augment: Augment = None,
    ) -> None:
        for name, weight in {"r1": r1, "r2": r2, "gradient_penalty": gradient_penalty}.items():
            if weight is not None:
                check_range(name, weight, 0, ends="[)")
                setattr(self, name, weight)
        if augment is not None:
            check_augment(augment)
            self.augment = augment

    @abstractmethod
    def payoff_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        """Returns the payoff, a scalar, from the logits of `real` and of `fake` samples."""

    def generator_loss_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        return self.payoff_from_logits(real, fake)

    def payoff(self, generator: NetView, discriminator: Any, batch: Batch) -> Loss:
        critics = keras.tree.flatten(discriminator)
        return sum(self._get_payoff(generator, critic, batch) for critic in critics) / len(critics)

    def generator_loss(self, generator: NetView, discriminator: Any, batch: Batch) -> Loss:
        critics = keras.tree.flatten(discriminator)
        logits = (self._get_logits(generator, critic, batch) for critic in critics)
        return sum(self.generator_loss_from_logits(*pair) for pair in logits) / len(critics)

    def samples(
        self, generator: NetView, discriminator: Any, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        critic = keras.tree.flatten(discriminator)[0]
        fake = generator(self._get_generator_inputs(generator, critic, batch))
        return self._get_mapping(generator, critic, batch).real, fake

    def discriminator_penalty(
        self, generator: NetView, discriminator: Any, batch: Batch
    ) -> Tensor | None:
        if not (self.r1 or self.r2 or self.gradient_penalty):
            return None
        critics = keras.tree.flatten(discriminator)
        return sum(self._get_penalty(generator, critic, batch) for critic in critics) / len(critics)

    def separation(self, generator: NetView, discriminator: Any, batch: Batch) -> Tensor:
        """Returns 2·AUC - 1 of the discriminator's logits for real and generated samples."""
        logits = self._get_logits(generator, keras.tree.flatten(discriminator)[0], batch)
        real, fake = (ops.mean(ops.reshape(part, (part.shape[0], -1)), 1) for part in logits)
        return ops.mean(ops.sign(real[:, None] - fake))

    def check(self, generator: NetView, discriminator: Any, batch: Batch) -> None:
        if not isinstance(generator, NetView):
            raise ValueError(
                f"{type(self).__name__} is a game for one generator. For several, subclass "
                "`gapctl.Game` and say how they are used."
            )
        critic = keras.tree.flatten(discriminator)[0]
        real, fake = self.samples(generator.detach(), critic, batch)
        if not ops.is_tensor(fake):
            raise ValueError(
                f"The generator has {len(fake)} outputs, but {type(self).__name__} takes one. "
                "Join them in its last layer, or subclass `gapctl.Game` and say how they are used."
            )
        if (fake_shape := tuple(fake.shape[1:])) != (real_shape := tuple(real.shape[1:])):
            raise ValueError(
                f"The generator returns samples of shape {fake_shape}, but the data's have shape "
                f"{real_shape}. Reshape the data or change the generator's last layer. "
                "A `tf.data.Dataset` must be batched."
            )
        noise = self._get_generator_inputs(generator, critic, batch)
        names, model = generator.player.net.last_activations, generator.model
        if id(model) not in names:
            names[id(model)], _ = find_last_activation(model, partial(generator.detach(), noise))
        name = names[id(model)]
        (low, high), real = _RANGES.get(name, (-math.inf, math.inf)), ops.convert_to_numpy(real)
        if low > real.min() + _RANGE_TOLERANCE or high < real.max() - _RANGE_TOLERANCE:
            raise ValueError(
                f"The data reach from {real.min():g} to {real.max():g}, but the generator's last "
                f"activation only reaches from {low:g} to {high:g}. Rescale the data (for pixels "
                "and tanh: `x / 127.5 - 1`), or remove that activation."
            )

    def _get_payoff(self, generator: NetView, critic: NetView, batch: Batch) -> Tensor:
        payoff = self.payoff_from_logits(*self._get_logits(generator, critic, batch))
        return payoff - self._get_penalty(generator, critic, batch)

    def _get_penalty(self, generator: NetView, critic: NetView, batch: Batch) -> Tensor:
        real, fake = self.samples(generator, critic, batch)

        def get_squared_norm(samples: Tensor) -> Tensor:
            to_inputs = partial(self._pack_inputs, generator, critic, batch)
            gradient = critic.input_gradient(samples, to_inputs)
            return ops.sum(ops.square(ops.reshape(gradient, (batch.size, -1))), axis=1)

        terms = []
        for weight, samples in ((self.r1, real), (self.r2, fake)):
            if weight:
                terms.append(weight / 2 * ops.mean(get_squared_norm(samples)))
        if self.gradient_penalty:
            alpha = batch.uniform((1,) * (len(real.shape) - 1), "mix")
            # The offset keeps the root's derivative finite where the gradient is zero.
            norm = ops.sqrt(get_squared_norm(real + alpha * (fake - real)) + 1e-12)
            terms.append(self.gradient_penalty * ops.mean(ops.square(norm - 1)))
        return sum(terms)

    def _get_logits(
        self, generator: NetView, critic: NetView, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        # Separate calls, so that batch statistics do not leak which samples are real. But a
        # net that normalises first would then lose their mean, so it gets mixed batches.
        pair = self.samples(generator, critic, batch)
        mix = _swap_halves if normalizes_first(critic.model) else lambda *both: both
        inputs = (self._pack_inputs(generator, critic, batch, samples) for samples in mix(*pair))
        return mix(*map(critic.logits, inputs))

    def _pack_inputs(
        self, generator: NetView, critic: NetView, batch: Batch, samples: Tensor
    ) -> Any:
        """Returns a discriminator's inputs. A condition image is augmented like the sample."""
        mapping = self._get_mapping(generator, critic, batch)
        fields = [samples if field is None else field for field in mapping.d_inputs]
        for n, field in enumerate(fields):
            is_image = len(field.shape) == 4 and "float" in str(field.dtype)
            if field is samples or (is_image and not callable(self.augment)):
                reference = mapping.real if field is samples else field
                fields[n] = apply_augmentation(self.augment, field, reference, batch)
        fields = [ops.concatenate(fields, -1)] if mapping.is_concatenated else fields
        return pack(critic.model, fields)

    def _get_generator_inputs(self, generator: NetView, critic: NetView, batch: Batch) -> Any:
        conditions = self._get_mapping(generator, critic, batch).conditions
        create = partial(input_mapping.create_generator_inputs, generator.model, conditions)
        return batch.memoize("inputs", partial(create, batch.normal))

    def _get_mapping(self, generator: NetView, critic: NetView, batch: Batch) -> InputMapping:
        map_inputs = partial(self.map_inputs, generator.model, critic.model, batch.x, batch.y)
        return batch.memoize(("mapping", id(critic.model)), map_inputs)


def _swap_halves(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Swaps the second halves of two batches. It is its own inverse."""
    rows = np.arange(first.shape[0]) < first.shape[0] / 2
    is_first_half = rows.reshape(-1, *(1 for _ in first.shape[1:]))
    return ops.where(is_first_half, first, second), ops.where(is_first_half, second, first)
