"""Paired translation, as in pix2pix and super-resolution."""

from typing import Any

import keras
from keras import ops

from keras_gapctl.backend import Tensor
from keras_gapctl.games.augment import Augment
from keras_gapctl.games.base import Loss
from keras_gapctl.games.batch import Batch
from keras_gapctl.games.gan import GanGame
from keras_gapctl.games.input_mapping import map_paired_inputs
from keras_gapctl.games.losses import get
from keras_gapctl.games.signatures import count_arguments, get_inputs
from keras_gapctl.games.view import NetView
from keras_gapctl.utils.validation import check_range


@keras.saving.register_keras_serializable("gapctl")
class Paired(GanGame):
    """The generator turns `x` into `y`. The discriminator takes `[x, y]`, or `y` alone.

    Args:
        loss: The adversarial part: a name in `games.BY_NAME`, or a GAN game with its options.
        l1, l2: The weights of the mean absolute and the mean squared distance from the target.
        augment: As for the other GAN games.
    """

    map_inputs = staticmethod(map_paired_inputs)

    def __init__(
        self,
        loss: str | GanGame = "non_saturating",
        l1: float = 100.0,
        l2: float = 0.0,
        augment: Augment = None,
    ) -> None:
        if not isinstance(game := get(loss), GanGame):
            raise TypeError(f"`loss` must be a GAN game, such as 'hinge'. Received: {loss!r}.")
        check_range("l1", l1, 0, ends="[)")
        check_range("l2", l2, 0, ends="[)")
        self.loss, self.l1, self.l2 = game, l1, l2
        for name in ("value", "ceiling", "r1", "r2", "gradient_penalty", "augment"):
            if name not in vars(type(self)):
                setattr(self, name, getattr(game, name))
        self.discriminator_bounds = self.discriminator_bounds or game.discriminator_bounds
        super().__init__(augment=augment)

    def payoff_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        return self.loss.payoff_from_logits(real, fake)

    def generator_loss_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        return self.loss.generator_loss_from_logits(real, fake)

    def generator_loss(self, generator: NetView, discriminator: Any, batch: Batch) -> Loss:
        terms = {"fooling": super().generator_loss(generator, discriminator, batch)}
        return terms | (self.supervised_loss(generator, discriminator, batch) or {})

    def supervised_loss(
        self, generator: NetView, discriminator: Any, batch: Batch
    ) -> dict[str, Tensor] | None:
        (target, output), terms = self.samples(generator, discriminator, batch), {}
        if self.l1:
            terms["l1"] = self.l1 * ops.mean(ops.abs(output - target))
        if self.l2:
            terms["l2"] = self.l2 * ops.mean(ops.square(output - target))
        return terms or None

    def check(self, generator: NetView, discriminator: Any, batch: Batch) -> None:
        for net in keras.tree.flatten(generator):
            if not get_inputs(net.model):  # a subclassed net records its inputs at its first call
                has_many_arguments = count_arguments(net.model) > 1
                net.model(*batch.x if has_many_arguments else [batch.x])
        super().check(generator, discriminator, batch)
