"""Keras models called at chosen weights, with their side effects collected instead of applied."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.compat.models import (
    deduplicate,
    get_isolated_seed_generator,
    get_seed_states,
    get_state_variables,
    isolate_global_seed,
)
from keras_gapctl.games.batch import Key
from keras_gapctl.games.net import Net
from keras_gapctl.games.sigmoid import find_logit_reader
from keras_gapctl.games.signatures import call


class PlayerEvaluation:
    """A player in one evaluation of a loss.

    Attributes:
        updates: What the calls would have assigned (statistics, normalised kernels), by `id`.
    """

    def __init__(self, net: Net, values: Mapping[int, Tensor], key: Key, training: bool) -> None:
        self.net, self.key, self.training, self._values = net, key, training, values
        self.updates: dict[int, Tensor] = {}
        self._views = [NetView(self, model) for model in net.models]
        self.views = keras.tree.pack_sequence_as(net.structure, self._views)

    def get_value(self, variable: keras.Variable) -> Tensor:
        value = self.updates.get(id(variable), self._values.get(id(variable)))
        return backend.read_variable(variable) if value is None else value

    def compute_regularization(self) -> Tensor:
        """Returns the regularisers' penalties, plus each model's added losses per call."""
        regularised = [v for v in self.net.variables if v.regularizer]
        added = sum(view.get_added_loss() for view in self._views)
        return added + sum(v.regularizer(self.get_value(v)) for v in regularised)

    def detach(self) -> "PlayerEvaluation":
        return PlayerEvaluation(self.net, {**self._values, **self.updates}, self.key, self.training)


class NetView:
    """What a game calls instead of `model`, one of the Keras models of `player`."""

    def __init__(self, player: PlayerEvaluation, model: keras.Model) -> None:
        self.player, self.model = player, model
        self._calls: list[tuple[list[Any], Any]] = []
        self._added_losses: list[Tensor] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        player, model = self.player, self.model
        if not model.built:
            call(model, *args, **kwargs)
        kwargs.setdefault("training", player.training)
        # Every term of a loss, and both players, must see the same generated samples.
        is_cached, arguments = player.net.role == "generator", keras.tree.flatten([args, kwargs])
        for cached_arguments, outputs in self._calls if is_cached else ():
            if list(map(id, cached_arguments)) == list(map(id, arguments)):
                return outputs
        suffix = player.net.models.index(model) or ""
        stream = f"{player.net.role}{suffix}/{1 if is_cached else len(self._calls) + 1}"
        values = [(v, player.get_value(v)) for v in get_state_variables([model])]
        with isolate_state(values, [model], player.key, stream) as scope:
            outputs = keras.tree.map_structure(_upcast, call(model, *args, **kwargs))
        assigned = scope.assigned
        player.updates |= {id(v): assigned[id(v)] for v, _ in values if id(v) in assigned}
        self._added_losses += scope.losses
        self._calls.append((arguments, outputs))
        return outputs

    def logits(self, inputs: Any) -> Tensor:
        """Returns the model's output for `inputs`, before any final sigmoid."""
        readers = self.player.net.logit_readers
        if id(self.model) not in readers:
            readers[id(self.model)] = find_logit_reader(self.model, lambda: self.detach()(inputs))
        return readers[id(self.model)](self, inputs)

    def input_gradient(self, samples: Tensor, to_inputs: Callable = lambda x: x) -> Tensor:
        """Returns the differentiable gradient of each sample's mean logit by that sample."""

        def sum_logits(values: list[Tensor]) -> tuple[Tensor, None]:
            logits = self.detach().logits(to_inputs(values[0]))
            return ops.sum(logits) / math.prod(logits.shape[1:]), None

        return backend.value_and_grad(sum_logits, [samples])[2][0]

    def detach(self) -> "NetView":
        """Returns a copy whose calls do not update this player."""
        return NetView(self.player.detach(), self.model)

    def get_added_loss(self) -> Tensor:
        return sum(ops.sum(_upcast(loss)) for loss in self._added_losses) / max(len(self._calls), 1)


class _CollectingScope(keras.StatelessScope):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.assigned: dict[int, Tensor] = {}
        self.targets: list[keras.Variable] = []

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        variable, value = update
        if variable.trainable and (old := self.get_current_value(variable)) is not None:
            # Spectral normalisation overwrites its kernel. A live call then takes the gradient at
            # the new kernel and not through the overwrite, so do the same.
            value = ops.stop_gradient(value) + (old - ops.stop_gradient(old))
        self.assigned[id(variable)] = value
        self.targets.append(variable)
        super().add_update((variable, value))


@contextmanager
def isolate_state(
    values: Sequence[tuple[keras.Variable, Tensor]],
    layers: Sequence[keras.Layer],
    key: Key,
    stream: str,
) -> Iterator[_CollectingScope]:
    """Within this context no Keras variable changes, and `key` seeds all of Keras' sampling."""
    states = deduplicate(state for layer in layers for state in get_seed_states(layer))
    states.append(get_isolated_seed_generator().state)
    seeds = [(state, key.seed(f"{stream}/{n}")) for n, state in enumerate(states)]
    scope = _CollectingScope([*values, *seeds], collect_losses=True)
    with isolate_global_seed(), backend.use_stateless_sampling(), scope:
        yield scope


def _upcast(output: Tensor) -> Tensor:
    """Losses are computed in float32 under mixed precision."""
    is_half = keras.backend.standardize_dtype(output.dtype) in ("float16", "bfloat16")
    return ops.cast(output, "float32") if is_half else output
