"""The baselines' GAN: a custom `train_step` for each backend."""

from typing import Any

import keras
from keras import ops

from keras_gapctl.experiments.speed.autodiff import compute_vjp


def get_state_variables(model: keras.Model) -> tuple[list[keras.Variable], ...]:
    """Returns the variables in the layout of the `state` that a JAX `train_step` takes."""
    return (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )


class HandWrittenGan(keras.Model):
    """The discriminator trains on real and generated samples in one call, and then the generator.

    Args:
        game: "wasserstein_gp", "augmented" or "separate_batches" select those variants.
        single_pass: Whether both updates share one forward pass of the generator. Otherwise it
            runs again on new noise, as in Keras' guides.
    """

    def __init__(
        self,
        generator: keras.Model,
        discriminator: keras.Model,
        game: str = "",
        single_pass: bool = False,
    ) -> None:
        super().__init__()
        self.generator, self.discriminator = generator, discriminator
        self.game, self.single_pass = game, single_pass
        self.seeds = keras.random.SeedGenerator(0)
        self.trackers = [keras.metrics.Mean(name=name) for name in ("d_loss", "g_loss")]
        self.built = True
        self.compile(_OptimizerPair(discriminator, generator))

    def train_step(self, *arguments: Any) -> Any:
        if keras.backend.backend() != "jax":
            return self.update_players(arguments[0])
        state, data = arguments
        groups = get_state_variables(self)
        mapping = zip(keras.tree.flatten(groups), keras.tree.flatten(state), strict=True)
        with keras.StatelessScope(list(mapping)):
            logs = self.update_players(data)
            return logs, tuple([variable.value for variable in group] for group in groups)

    def update_players(self, data: Any) -> dict[str, Any]:
        x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
        real, batch_size = x if y is None else y, ops.shape(x)[0]
        is_wasserstein = self.game == "wasserstein_gp"

        def generate() -> Any:
            noise_shape = batch_size, *self.generator.input_shape[1:]
            inputs = keras.random.normal(noise_shape, seed=self.seeds) if y is None else x
            return ops.cast(self.generator(inputs, training=True), "float32")

        def discriminate(samples: Any, copies: int = 1) -> Any:
            if self.game == "augmented":
                samples = _augment_images(samples, self.seeds)
            inputs = samples if y is None else [ops.concatenate([x] * copies), samples]
            return ops.cast(self.discriminator(inputs, training=True), "float32")

        def compute_discriminator_loss() -> Any:
            if self.game == "separate_batches":  # as in the DCGAN paper, for its batch norm
                logits = ops.concatenate([discriminate(real), discriminate(fake)])
            else:
                logits = discriminate(ops.concatenate([real, fake]), copies=2)
            on_real, on_fake = logits[:batch_size], logits[batch_size:]
            if not is_wasserstein:
                return ops.mean(ops.softplus(-on_real) + ops.softplus(on_fake))
            alpha = keras.random.uniform((batch_size, *[1] * (real.ndim - 1)), seed=self.seeds)
            scores, pullback = compute_vjp(
                self, discriminate, inputs=[real + alpha * (fake - real)]
            )
            gradients = ops.reshape(pullback(ops.ones_like(scores))[0], (batch_size, -1))
            norms = ops.sqrt(ops.sum(ops.square(gradients), 1) + 1e-12)
            return ops.mean(on_fake - on_real) + 10 * ops.mean(ops.square(norms - 1))

        def compute_generator_loss(samples: Any) -> Any:
            logits = discriminate(samples)
            loss = ops.mean(-logits if is_wasserstein else ops.softplus(-logits))
            return loss if y is None else loss + 100 * ops.mean(ops.abs(samples - real))

        d_optimizer, g_optimizer = self.optimizer.pair
        d_weights, g_weights = (
            self.discriminator.trainable_weights,
            self.generator.trainable_weights,
        )
        fake, generator_pullback = compute_vjp(self, generate, g_weights)
        d_loss, pullback = compute_vjp(self, compute_discriminator_loss, d_weights)
        d_optimizer.apply(pullback(ops.ones_like(d_loss)), d_weights)
        if not self.single_pass:
            fake, generator_pullback = compute_vjp(self, generate, g_weights)
        g_loss, pullback = compute_vjp(self, compute_generator_loss, inputs=[fake])
        g_optimizer.apply(generator_pullback(pullback(ops.ones_like(g_loss))[0]), g_weights)
        for tracker, loss in zip(self.trackers, (d_loss, g_loss), strict=True):
            tracker.update_state(ops.stop_gradient(loss))
        return {tracker.name: tracker.result() for tracker in self.trackers}


def _augment_images(images: Any, seeds: keras.random.SeedGenerator) -> Any:
    """Colour, translation and cutout of square images, after Zhao et al.'s DiffAugment."""
    draws = keras.random.uniform((7, ops.shape(images)[0], 1, 1, 1), -1, 1, seed=seeds)
    grey, mean = ops.mean(images, 3, keepdims=True), ops.mean(images, (1, 2, 3), keepdims=True)
    images = grey + (images - grey) * (1 + draws[0])
    images = mean + (images - mean) * (1 + draws[1] / 2) + draws[2] / 2
    side = images.shape[1]
    positions = ops.arange(side, dtype="float32")
    # Products with 0/1 matrices, because XLA is slow at the gradient of a gather.
    for draw, equation in (draws[3], "nij,njwc->niwc"), (draws[4], "nij,nhjc->nhic"):
        sources = positions[:, None] + ops.round(draw[..., 0] * side / 8)
        images = ops.einsum(equation, ops.cast(ops.equal(sources, positions), "float32"), images)
    coordinates = 2 * positions / side - 1
    in_rows = ops.abs(coordinates[:, None, None] - draws[5]) < 0.5
    return ops.where(in_rows & (ops.abs(coordinates[:, None] - draws[6]) < 0.5), 0.0, images)


class _OptimizerPair(keras.optimizers.Optimizer):
    """Two Adams as one `model.optimizer`, the only optimizer whose state JAX's `fit` carries."""

    def __init__(self, *players: keras.Model) -> None:
        super().__init__(0.0)
        self.pair = [keras.optimizers.Adam(2e-4, 0.5) for _ in players]
        for optimizer, player in zip(self.pair, players, strict=True):
            optimizer.build(player.trainable_weights)
        self.built = True

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for optimizer in self.pair for variable in optimizer.variables]
