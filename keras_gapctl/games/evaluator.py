"""Evaluates a game's payoff, losses and gradients at any weights."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.games.base import Game, Loss
from keras_gapctl.games.batch import Batch, Key
from keras_gapctl.games.net import Net
from keras_gapctl.games.view import PlayerEvaluation

Weights = Mapping[Net, list[Tensor]]
"""Weights to use instead of a net's current ones."""

_RESERVED_LOGS = {"generator_loss", "discriminator_loss", "gap", "discounted_gap"}
_REPLICA_STRIDE = 15_485_863  # large, so that replicas never share a step's noise


class KeyedBatch(NamedTuple):
    """A batch's data, and the key of its random numbers."""

    data: Any
    key: Key


class Gradient(NamedTuple):
    """`logs` holds the loss, its terms and the game's metrics."""

    logs: dict[str, Tensor]
    values: list[Tensor]
    updates: dict[int, Tensor]


class LossEvaluator:
    """Each player is a `Net`, or the models to create one from.

    Attributes:
        augmentation: The augmentation strength that is passed to the game.
    """

    def __init__(self, generator: Any, discriminator: Any, game: Game) -> None:
        self.game = game
        self.generator, self.discriminator = self.nets = tuple(
            given if isinstance(given, Net) else Net(role, given, getattr(game, f"{role}_bounds"))
            for role, given in (("generator", generator), ("discriminator", discriminator))
        )
        if set(map(id, self.generator.models)) & set(map(id, self.discriminator.models)):
            raise ValueError("The generator and the discriminator must be two different models.")
        self.augmentation = keras.Variable("zeros", (), trainable=False, name="augmentation")
        self._validated_specs: Any = None

    def call_game(
        self, method: Callable, keyed_batch: KeyedBatch, overrides: Weights, training: bool = True
    ) -> Any:
        """Returns `method(generator, discriminator, batch)`, without side effects."""
        generator, discriminator, batch = self._bind_players(keyed_batch, overrides, training)
        return method(generator.views, discriminator.views, batch)

    def compute_payoff(self, keyed_batch: KeyedBatch, overrides: Weights) -> Tensor:
        return _sum_terms(self.call_game(self.game.payoff, keyed_batch, overrides), "payoff")

    def compute_loss(
        self, net: Net, keyed_batch: KeyedBatch, overrides: Weights, training: bool = True
    ) -> tuple[Tensor, tuple[dict[str, Tensor], dict[int, Tensor]]]:
        """Returns a player's training loss, its logs, and the updates to its state variables."""
        *players, batch = self._bind_players(keyed_batch, overrides, training)
        player, name = players[self.nets.index(net)], f"{net.role}_loss"
        terms = getattr(self.game, name)(*(one.views for one in players), batch)
        loss = _sum_terms(terms, name) + player.compute_regularization()
        named = terms if isinstance(terms, Mapping) else {}
        logs = batch.metrics | {f"{net.role}_{term}": value for term, value in named.items()}
        if reserved := _RESERVED_LOGS.intersection(logs):
            raise ValueError(f"The log {min(reserved)!r} is reserved. Choose another name.")
        logs = {log: ops.cast(value, loss.dtype) for log, value in logs.items()}
        return loss, ({name: loss} | logs, player.updates)

    def compute_gradient(
        self, net: Net, keyed_batch: KeyedBatch, overrides: Weights, scale: Callable
    ) -> Gradient:
        def compute_scaled_loss(weights: list[Tensor]) -> tuple[Tensor, Any]:
            loss, extras = self.compute_loss(net, keyed_batch, {**overrides, net: weights})
            # Optimizers add up the replicas' gradients.
            return scale(loss / backend.get_replica_count()), extras

        _, (logs, updates), values = backend.value_and_grad(
            compute_scaled_loss, overrides.get(net) or net.read_weights()
        )
        return Gradient(logs, values, updates)

    def validate_game(self, data: Any) -> None:
        """Evaluates the game eagerly without side effects, to build the nets and validate them."""
        # Recovery handles a non-finite batch, which must not trigger these checks.
        finite_data = keras.tree.map_structure(partial(np.nan_to_num, posinf=0, neginf=0), data)
        keyed_batch = create_fixed_batch(finite_data, "rehearsal")
        for net in self.nets:
            _check_trainable(net)
        self.call_game(self.game.check, keyed_batch, {})
        specs = self.game, keras.tree.map_structure(lambda x: str((x.shape, x.dtype)), finite_data)
        for net in () if specs == self._validated_specs else self.nets:
            self.compute_loss(net, keyed_batch, {})
        self._validated_specs = specs
        for net in self.nets:
            _check_trainable(net)

    def _bind_players(
        self, keyed_batch: KeyedBatch, overrides: Weights, training: bool
    ) -> tuple[Any, ...]:
        def create_player(net: Net) -> PlayerEvaluation:
            values = dict(zip(map(id, net.variables), overrides.get(net, ()), strict=False))
            return PlayerEvaluation(net, values, keyed_batch.key, training)

        strength = backend.read_variable(self.augmentation) if training else None
        return *map(create_player, self.nets), Batch(*keyed_batch, strength)


def create_replica_batch(data: Any, counter: Tensor, purpose: str) -> KeyedBatch:
    """Returns this replica's shard of a batch, with an independent random key."""
    data = keras.tree.map_structure(ops.convert_to_tensor, data)
    replicas, replica = backend.get_replica_count(), backend.get_replica_id()
    if replicas > 1:
        size = keras.tree.flatten(data)[0].shape[0]
        shard_size = -(-size // replicas)
        rows = (replica * shard_size + ops.arange(shard_size)) % size
        data = keras.tree.map_structure(lambda part: ops.take(part, rows, axis=0), data)
        counter = counter + ops.cast(replica, backend.SEED_DTYPE) * _REPLICA_STRIDE
    return KeyedBatch(data, Key(counter, purpose))


def create_fixed_batch(data: Any, purpose: str) -> KeyedBatch:
    """Returns a whole batch with a constant random key."""
    return KeyedBatch(keras.tree.map_structure(ops.convert_to_tensor, data), Key.fixed(purpose))


def _sum_terms(loss: Loss, name: str) -> Tensor:
    terms = keras.tree.flatten(loss)
    if shapes := [tuple(term.shape) for term in terms if len(getattr(term, "shape", ()))]:
        raise ValueError(
            f"A game's {name} must be a scalar or a dict of scalars, but it has shape {shapes[0]}. "
            "Take the mean over the batch."
        )
    return sum(terms[1:], terms[0])


def _check_trainable(net: Net) -> None:
    if net.built and not net.variables:
        raise ValueError(
            f"The {net.role} has no trainable weights. Set `{net.role}.trainable = True`: each "
            "player is constant during the other's update, so neither needs freezing."
        )
