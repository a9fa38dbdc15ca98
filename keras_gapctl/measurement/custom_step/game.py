"""A custom `train_step` as a game, whose payoff is minus the discriminators' loss."""

import itertools
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.compat.models import deduplicate
from keras_gapctl.games import Batch, Game
from keras_gapctl.measurement.custom_step import roles
from keras_gapctl.measurement.custom_step.trace import MAX_RUNS, LayerCall, StepTrace, unscale_loss
from keras_gapctl.optimizers.players import Player

_NEUTRAL_SCORE = 0.5  # valid as a logit and as a probability


class UpdateNotReached(Exception):
    """At its current arguments and state, the step does not make the update that is needed."""


class StepGame(Game):
    """The probe's view of `model.train_step`. `batch.x` holds the arrays of the user's batch.

    Attributes:
        arguments: The user's latest batch, which supplies everything other than those arrays.
        skipped_runs: How many steps ahead the replay starts.
        scoring_calls: The last call of each discriminator's last net.
        has_value: Whether constant scores show the game's value.
    """

    def __init__(self, model: keras.Model, sides: list[roles.Side], trace: StepTrace) -> None:
        self._model, self._players = model, [*sides[0], *sides[1]]
        self._generators, self._discriminators = (
            roles.get_net_ids(s, self._players) for s in sides
        )
        self._generator_players = sides[0]
        self._first_discriminator = roles.get_net_ids(sides[1][:1], self._players)
        self.arguments: Any = None
        self.skipped_runs = 0
        self._loss_counts: dict[Player, int] = {}
        last_calls: dict[int, LayerCall] = {}
        self.has_value = True
        for player in sides[1]:
            if not (losses := self._get_adversarial_losses(player, trace)[:2]):
                continue  # an optimizer for a penalty alone
            # Samples that pass through NumPy or a buffer have lost their origin. The probe then
            # finds no gradient for the generator, so any advantage would seem out of its reach.
            sees_generator = [bool(trace.get_origins(loss) & self._generators) for loss in losses]
            self.has_value &= any(sees_generator)
            # Real and generated samples may each get an update of their own.
            self._loss_counts[player] = 1 if all(sees_generator) else len(losses)
            group = [
                p
                for p in sides[1]
                if id(losses[0]) in map(id, roles.get_losses(p, self._players, trace))
            ]
            nets = roles.get_net_ids(group, self._players)
            last_calls |= {id(call.layer): call for call in roles.get_calls(nets, trace)[-1:]}
        self.scoring_calls = list(last_calls.values())
        self.has_value &= all(roles.has_scores(call) == [True] for call in self.scoring_calls)

    @property
    def frozen_nets(self) -> list[keras.Layer]:
        return []

    def payoff(self, generator: Any, discriminator: Any, batch: Batch) -> Tensor:
        return self.compute_payoff(self.replay(generator, discriminator, batch))

    def generator_loss(
        self, generator: Any, discriminator: Any, batch: Batch, overrides: Any = ()
    ) -> Tensor:
        def get_first_losses(trace: StepTrace) -> list[list[Any]]:
            return [roles.get_losses(p, self._players, trace)[:1] for p in self._generator_players]

        trace = StepTrace(lambda trace: all(get_first_losses(trace)))
        trace.output_overrides = dict(overrides)
        losses = zip(
            self._generator_players,
            get_first_losses(self.replay(generator, discriminator, batch, trace)),
            strict=True,
        )
        return sum({id(loss): unscale_loss(loss, p.optimizer) for p, (loss,) in losses}.values())

    def compute_constant_score_loss(
        self, generator: Any, discriminator: Any, batch: Batch
    ) -> Tensor:
        """Returns the generators' supervised loss, plus their adversarial one at a fixed score."""
        # A zero gradient instead of none, because a gradient penalty differentiates the score.
        overrides = dict.fromkeys(self._discriminators, lambda x: _NEUTRAL_SCORE + 0 * x)
        return self.generator_loss(generator, discriminator, batch, overrides)

    def samples(self, generator: Any, discriminator: Any, batch: Batch) -> Any:
        """Returns them as the discriminator gets them, so that both are in the same units."""
        return self._find_samples(self.replay(generator, discriminator, batch))

    def get_outputs(self, generator: Any, discriminator: Any, batch: Batch) -> dict[str, Any]:
        """Returns the generator's output, and real samples and its inputs where they are found."""
        trace = self.replay(generator, discriminator, batch)
        calls, samples = roles.get_calls(self._generators, trace), self._find_samples(trace)
        if samples and any(samples[1].shape == call.outputs[0].shape for call in calls):
            inputs = [x for x in calls[0].inputs if len(x.shape) > 2 and not trace.get_origins(x)]
            return {"real": samples[0], "generated": samples[1], "inputs": inputs}
        return {"generated": calls[-1].outputs[0]}

    def create_trace(self) -> StepTrace:
        """Returns one that ends the step once it has shown the payoff."""
        trace = StepTrace(self._has_payoff)
        trace.differentiable = self._generators
        return trace

    def replay(
        self, generator: Any, discriminator: Any, batch: Batch, trace: StepTrace | None = None
    ) -> StepTrace:
        """Runs the step at the players' given weights, until `trace` is complete."""
        arrays = iter(batch.x)

        def substitute(leaf: Any) -> Any:
            if isinstance(leaf, keras.Variable):
                return backend.read_variable(leaf) if leaf.name == SCALAR_NAME else leaf
            return ops.cast(next(arrays), leaf.dtype) if has_rows(leaf) else leaf

        trace = trace or self.create_trace()
        sides = generator[0].player, discriminator[0].player
        values = [(v, side.get_value(v)) for side in sides for v in side.net.variables]
        arguments = keras.tree.map_structure(substitute, self.arguments)
        trace.record(self._model, arguments, batch.key, values, range(self.skipped_runs, MAX_RUNS))
        if not trace.is_complete(trace):
            raise UpdateNotReached
        return trace

    def compute_payoff(self, trace: StepTrace) -> Tensor:
        losses = {
            id(loss): unscale_loss(loss, player.optimizer)
            for player, count in self._loss_counts.items()
            for loss in self._get_adversarial_losses(player, trace)[:count]
        }
        return -sum(losses.values())

    def _has_payoff(self, trace: StepTrace) -> bool:
        counts = self._loss_counts.items()
        return all(len(self._get_adversarial_losses(p, trace)) >= count for p, count in counts)

    def _get_adversarial_losses(self, player: Player, trace: StepTrace) -> list[Any]:
        """Leaves out the updates that only apply a penalty."""
        losses = deduplicate(roles.get_losses(player, self._players, trace))
        return [loss for loss in losses if trace.get_origins(loss)]

    def _find_samples(self, trace: StepTrace) -> tuple[Tensor, Tensor] | None:
        """Returns the first real and generated batch, from two calls or from one concatenation."""
        calls = roles.get_calls(self._first_discriminator, trace)
        inputs = [call.inputs for call in calls if call.layer is calls[0].layer]
        pairs = [
            p for column in zip(*inputs, strict=False) for p in itertools.combinations(column, 2)
        ]
        pairs += [(a, b) for a, b, result in trace.joins if result.shape[1:] == a.shape[1:]]
        for pair in pairs:
            is_generated = [bool(trace.get_origins(part) & self._generators) for part in pair]
            real, generated = pair[::-1] if is_generated[0] else pair
            is_batch = len(real.shape) > 1 and None not in real.shape and "float" in str(real.dtype)
            sizes = itertools.zip_longest(real.shape, generated.shape, fillvalue=0)
            if sum(is_generated) == 1 and is_batch and all(b in (a, None) for a, b in sizes):
                return real, ops.reshape(ops.cast(generated, real.dtype), real.shape)
        return None


SCALAR_NAME = "step_argument"
"""The name of a variable in `arguments` that stands for one of the user's scalar tensors."""


def has_rows(leaf: Any) -> bool:
    is_array = isinstance(leaf, np.ndarray | backend.DenseTensor) and len(leaf.shape) > 0
    return is_array and any(name in str(leaf.dtype) for name in ("float", "int", "bool"))
