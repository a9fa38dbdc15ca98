"""The nets and the game for a table."""

import itertools
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_gapctl import games
from keras_gapctl.model.adversarial import AdversarialModel
from keras_gapctl.tables.table import Table

NOISE_SIZE, TEMPERATURE = 64, 0.2
_WIDTHS, _EMBEDDING_SIZE, _PENALTY = (128, 128, 128), 16, 0.03
_HASH_SCALE, _EPSILON = 4.0, 1e-6


@keras.saving.register_keras_serializable("keras_gapctl")
class GumbelSoftmaxHeads(keras.Layer):
    """Passes the leading scores through, and draws a nearly one-hot state for each group.

    The Gumbel noise is a hash of the generator's input noise. So the generator has no random
    state, and an export gives the same rows for the same noise.

    Args:
        state_shares: For each group, the share of each state. They are the initial probabilities.
    """

    def __init__(self, state_shares: list[list[float]], **options: Any) -> None:
        super().__init__(**options)
        self.state_shares = [list(shares) for shares in state_shares]
        self._log_prior = np.log(np.concatenate(state_shares), dtype=np.float32)
        shape = NOISE_SIZE, len(self._log_prior)
        self._projection = np.random.default_rng(0).normal(0, _HASH_SCALE, shape).astype(np.float32)

    def call(self, inputs: list[Any]) -> Any:
        features, noise = inputs
        score_count = features.shape[1] - len(self._log_prior)
        projected = ops.matmul(noise, self._projection)
        uniform = ops.clip(projected - ops.floor(projected), _EPSILON, 1 - _EPSILON)
        logits = ops.add(features[:, score_count:], self._log_prior) - ops.log(-ops.log(uniform))
        ends = np.cumsum([0, *map(len, self.state_shares)]).tolist()
        groups = (logits[:, start:end] for start, end in itertools.pairwise(ends))
        states = [ops.softmax(group / TEMPERATURE) for group in groups]
        return ops.concatenate([features[:, :score_count], *states], axis=1)

    def compute_output_shape(self, input_shapes: list[Any]) -> Any:
        return input_shapes[0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"state_shares": self.state_shares}


def build_table_gan(
    table: Table, class_count: int = 0, game: Any = "auto", seed: int = 0
) -> AdversarialModel:
    """Build two MLPs for a table's encoded rows.

    Args:
        table: The training data.
        class_count: If positive, both nets also take an integer label.
        game: A game or its name. "auto" is the one that was chosen for tables.
        seed: Seeds the model's noise. The initial weights follow `keras.utils.set_random_seed`.

    Returns:
        A model that is not yet compiled.
    """
    noise = keras.Input((NOISE_SIZE,), name="noise")
    inputs, features = _add_label_input(noise, class_count)
    for width in _WIDTHS:
        # Keras' default momentum of 0.99 leaves inference a hundred steps behind training.
        hidden = layers.BatchNormalization(momentum=0.9)(layers.Dense(width)(features))
        features = layers.Concatenate()([features, layers.ReLU()(hidden)])
    features = layers.Dense(table.shape[1])(features)
    if shares := [c.state_shares for c in table.columns if c.name in table.state_slices]:
        features = GumbelSoftmaxHeads(shares)([features, noise])
    generator = keras.Model(inputs, features, name="generator")

    inputs, features = _add_label_input(keras.Input(table.shape[1:], name="sample"), class_count)
    for width in _WIDTHS:
        features = layers.ReLU()(layers.Dense(width)(features))
    discriminator = keras.Model(inputs, layers.Dense(1)(features), name="discriminator")
    game = games.Relativistic(r1=_PENALTY, r2=_PENALTY) if game == "auto" else game
    return AdversarialModel(generator, discriminator, game, seed=seed)


def _add_label_input(first_input: Any, class_count: int) -> tuple[Any, Any]:
    """Return a net's inputs, and one tensor that joins them."""
    if not class_count:
        return first_input, first_input
    label = keras.Input((), dtype="int32", name="label")
    initializer = keras.initializers.RandomNormal(stddev=1.0)  # the scale of the other inputs
    embedding = layers.Embedding(class_count, _EMBEDDING_SIZE, initializer)(label)
    return [first_input, label], layers.Concatenate()([first_input, embedding])
