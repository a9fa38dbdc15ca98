"""The `StepRunner` of a model that Keras' own `fit`, or a `ControlledLoop`, trains."""

from contextlib import ExitStack
from typing import Any

import keras
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.backend.compiler import Compiler
from keras_gapctl.compat import models, tracing
from keras_gapctl.compat.patching import observe_calls
from keras_gapctl.compat.tracing.protocol import GradientHooks
from keras_gapctl.control.runner import StepRunner
from keras_gapctl.control.storage import get_cached, get_run_state, get_storage
from keras_gapctl.measurement.custom_step.players import (
    StepAnalysis,
    analyze_step,
    compute_signature,
    get_optimizers,
    has_builtin_step,
    has_traced_step,
)
from keras_gapctl.measurement.custom_step.trace import get_step_variables, unscale_loss
from keras_gapctl.optimizers.access import build_optimizer, unwrap
from keras_gapctl.optimizers.players import Player, get_exclusive_ids

_NO_UPDATE = (
    "The controller needs a `train_step` that updates the weights through a Keras optimizer. "
    "With one optimizer, it must also return a log named 'loss'."
)


class KerasRunner(StepRunner):
    """Runs the model's own `train_step` with its own settings, so all that it does still happens.

    Attributes:
        analysis: How the players were found, unless there is only the compiled optimizer.
        known_ids, applied_ids: The `id`s of the players' optimizers, and of all that steps have
            applied. A Python branch may apply a new one at any time.
    """

    def __init__(self, model: keras.Model, batch: Any, is_game: bool) -> None:
        self._model, self.analysis = model, self._analyze(model, batch, is_game)
        players = self.analysis.players if self.analysis else [_build_player(model, batch)]
        if not players:
            raise ValueError(_NO_UPDATE)
        if len(players) == 1 and not is_game:
            players = [Player("", [model], players[0].optimizer, players[0].variables)]
        compiler = Compiler([model])
        compiler.jit, compiler.eager = model.jit_compile, model.run_eagerly
        compiler.cpu_kernels, compiler.dynamic_shapes = False, True
        # A loss may be computed inside a branch or a function, so it leaves through a variable.
        options = {"trainable": False, "aggregation": "mean", "synchronization": "on_read"}
        self._losses = [
            keras.Variable("zeros", (), keras.config.floatx(), **options) for _ in players
        ]
        variables = [*get_step_variables(model), *self._losses]
        super().__init__(self._run_train_step, players, compiler, variables, not is_game)
        self.known_ids = {id(x) for p in players for x in (p.optimizer, unwrap(p.optimizer))}
        self.applied_ids: set[int] = set()
        self._traces: dict[float | None, dict] = {}
        self._trained_variables = [v for player in players for v in player.variables]
        self._exclusive_ids = [get_exclusive_ids(player, players) for player in players]
        self._has_loss_tracker = False

    def compute_loss(self, weights: list[Tensor], batch: Any) -> Tensor:
        """Returns the compiled loss at other trainable weights, with no side effect."""
        model = self._model
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        mapping = list(zip(model.trainable_weights, weights, strict=True))
        mapping += [(v, backend.read_variable(v)) for v in model.non_trainable_variables]
        with keras.StatelessScope(mapping, collect_losses=True):
            return model.compute_loss(x, y, model(x, training=True), sample_weight)

    @staticmethod
    def _analyze(model: keras.Model, batch: Any, is_game: bool) -> StepAnalysis | None:
        if not (is_game or needs_analysis(model)):
            return None
        state = get_run_state(model)
        analysis = analyze_step(model, batch, state.signatures, 1 + is_game)
        getattr(model, "adopt_players", lambda _: None)(analysis.players)  # a `ControlledLoop`
        state.signatures = [compute_signature(player.variables) for player in analysis.players]
        return analysis

    def _run_train_step(self, batch: Any) -> tuple[Any, dict[str, Tensor]]:
        """A log may be a running mean, so each raw loss is taken where it is computed."""
        model, is_single = self._model, not self.players[0].name
        with ExitStack() as stack:
            self._updated_ids: set[int] = set()
            stack.enter_context(observe_calls(keras.optimizers.Optimizer, "apply", self._on_update))
            # A function that was compiled before would bypass the interceptors.
            has_own_functions = not has_builtin_step(model) and not (
                backend.STATELESS and is_single
            )
            traces = self._traces.setdefault(self.momentum_limit, {}) if has_own_functions else None
            variables = [*self._losses, *(v for one in self.interceptors for v in one.variables)]
            stack.enter_context(tracing.expose_updates(variables, traces))
            if is_single:
                tracker = models.get_loss_tracker(model)
                stack.enter_context(observe_calls(tracker, "update_state", self._on_tracked_loss))
            else:
                hooks = GradientHooks(lambda: self._trained_variables, self._on_loss)
                stack.enter_context(tracing.observe_gradients(hooks))
            logs = backend.call_train_step(model, batch)
        losses = list(map(backend.read_variable, self._losses))
        if is_single:
            has_update = self.interceptors[0].was_applied or not has_traced_step(model)
            if not (has_update and (self._has_loss_tracker or "loss" in logs)):
                raise ValueError(_NO_UPDATE)
            if not self._has_loss_tracker:
                losses = [ops.stop_gradient(ops.mean(logs["loss"]))]
        return logs, dict(zip((p.prefix_name("loss") for p in self.players), losses, strict=True))

    def _on_tracked_loss(self, _: Any, values: Tensor, *__: Any, **___: Any) -> None:
        self._has_loss_tracker = True
        self._losses[0].assign(ops.mean(values))

    def _on_update(self, _: Any, optimizer: Any, *__: Any, **___: Any) -> None:
        self.applied_ids.add(id(optimizer))
        self._updated_ids.add(id(optimizer))

    def _on_loss(self, loss: Any, variable_ids: set[int]) -> None:
        reached = [n for n, ids in enumerate(self._exclusive_ids) if ids & variable_ids]
        # A gradient may also reach a player that this step has already updated.
        waiting = [n for n in reached if id(self.players[n].optimizer) not in self._updated_ids]
        for index in waiting or reached:
            self._losses[index].assign(unscale_loss(loss, self.players[index].optimizer))


def get_runner(model: keras.Model, batch: Any, is_game: bool, refresh: bool = False) -> KerasRunner:
    """Returns the model's cached runner. With `refresh`, the players are searched for again."""
    model.make_train_function()
    name, optimizers = f"runner {is_game}", list(map(id, get_optimizers(model).values()))
    if refresh:
        get_storage(model).cache.pop(name)
    with backend.strategy_scope(getattr(model, "distribute_strategy", None)):
        key = model.train_function, optimizers
        return get_cached(model, name, key, lambda: KerasRunner(model, batch, is_game))


def needs_analysis(model: keras.Model) -> bool:
    """Whether only a dry run can find the step's optimizers, or build its layers."""
    is_unbuilt = not (has_builtin_step(model) or backend.STATELESS or _is_built(model))
    return len(get_optimizers(model)) > 1 or is_unbuilt


def _is_built(model: keras.Model) -> bool:
    layers = models.get_all_layers(model)[1:]
    return all(layer.built for layer in layers) and bool(model.built or model.weights)


def _build_player(model: keras.Model, batch: Any) -> Player:
    if not _is_built(model) or backend.STATELESS:  # there even metrics must exist before a step
        models.build_on_batch(model, batch)
    if not model.trainable_weights:
        raise ValueError(f"{model.name!r} has no trainable weights. Unfreeze a layer.")
    if not (model.optimizer.built and unwrap(model.optimizer).built):
        build_optimizer(model.optimizer, model.trainable_weights, "optimizer")
    return Player("", [model], model.optimizer, model.trainable_weights)
