"""The meter of a custom `train_step`, which keeps its probe and its game's value up to date."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.backend.compiler import Compiler
from keras_gapctl.compat.models import deduplicate
from keras_gapctl.games.data import as_batch
from keras_gapctl.games.evaluator import create_fixed_batch
from keras_gapctl.games.net import Net
from keras_gapctl.laws.saddle.records import ROLES
from keras_gapctl.measurement.custom_step.game import (
    SCALAR_NAME,
    StepGame,
    UpdateNotReached,
    has_rows,
)
from keras_gapctl.measurement.custom_step.players import has_traced_step
from keras_gapctl.measurement.custom_step.roles import Side
from keras_gapctl.measurement.custom_step.supervised import (
    compute_supervised_gradients,
    has_supervised_loss,
    measure_agreement,
)
from keras_gapctl.measurement.custom_step.trace import StepTrace, get_step_variables
from keras_gapctl.measurement.meter import IntervalMeter
from keras_gapctl.measurement.probe import Probe
from keras_gapctl.measurement.program import select_batches

_MAX_TRACES = 4  # a step that keeps changing in Python is cheaper to replay eagerly
_SCORES = np.linspace(-1, 1, 21)  # the best constant score of every known loss lies among these
_FORM_SETTINGS = (0.1, 0.0, 0.0), (0.8, 0.05, 0.5)  # any two that tell the usual losses apart
_EXTREME_SCORE = 10.0
_AGREEMENT_INTERVALS = 5  # the agreement changes slowly, and costs two eager passes


class StepMeter(IntervalMeter):
    """Takes the user's batches. Call `refresh` before each probe."""

    blocks_on_refresh = True

    def __init__(
        self, model: keras.Model, sides: list[Side], trace: StepTrace, probe: Probe
    ) -> None:
        nets = []
        for role, side, others in zip(ROLES, sides, sides[::-1], strict=True):
            # A variable that both sides train is neither's move in the game.
            shared = {id(variable) for player in others for variable in player.variables}
            variables = [v for player in side for v in player.variables if id(v) not in shared]
            nets.append(Net(role, deduplicate(n for p in side for n in p.nets), None, variables))
        self.game = StepGame(model, sides, trace)
        super().__init__(nets[0], nets[1], self.game, probe)
        self.compiler = Compiler([model], [self.evaluator.augmentation, *get_step_variables(model)])
        self.compiler.jit, self.compiler.cpu_kernels = backend.STATELESS, False
        self._is_traced = has_traced_step(model)
        self._scalars: dict[Any, keras.Variable] = {}
        self._trace_count, self._checked_arguments = 0, ""
        self._form, self._best_setting = np.zeros(3), (0.0, 0.0, 0.0)

    def convert_batch(self, batch: Any) -> Any:
        """Keeps the user's `batch` for the next replay, and returns its arrays."""
        self._latest = batch = backend.join_replicas(batch)
        if not (arrays := list(filter(has_rows, keras.tree.flatten(batch)))):
            raise ValueError("The step was given no array. Pass its batch as an argument.")
        count = min(array.shape[0] for array in arrays)
        return (tuple(array if array.shape[0] == count else array[:count] for array in arrays),)

    def start(self, batch: Any) -> str:
        """Prepares for a fit that begins with `batch`. Returns what `refresh` does."""
        self.set_batch(as_batch(self.convert_batch(batch)))
        self._is_loss_known = False
        if not self._trace_count:
            self._example = keras.tree.map_structure(np.nan_to_num, self.batch)
        return self.refresh()

    def refresh(self) -> str:
        """Follows the step's current form. Returns why it cannot be measured, or ""."""
        leaves = [self._hold_scalar(*entry) for entry in keras.tree.flatten_with_path(self._latest)]
        self.game.arguments = keras.tree.pack_sequence_as(self._latest, leaves)
        python_values = repr([x for x in leaves if isinstance(x, int | float | str | np.generic)])
        try:
            if not (
                self._trace_count and self._is_traced and python_values == self._checked_arguments
            ):
                self._update_trace()
                self._checked_arguments = python_values
            if not (reason := self._update_value()):
                self._update_agreement()
            return reason
        except UpdateNotReached:
            return "the step does not update the discriminator at its current arguments"

    def get_outputs(self) -> dict[str, Any]:
        """Returns the generator's samples on the latest batch, if the step reaches them."""
        with suppress(UpdateNotReached):
            batch = create_fixed_batch(as_batch(self.batch), "picture")
            outputs = self.evaluator.call_game(self.game.get_outputs, batch, {})
            if self.state.gradient_agreement is None:  # the real samples are no targets
                outputs.pop("inputs", None)
            return keras.tree.map_structure(np.float32, backend.fetch(outputs))
        return {}

    def _update_agreement(self) -> None:
        """Measures the generator's supervised loss, if it has one."""
        state, evaluator = self.state, self.evaluator
        is_supervised = state.gradient_agreement is not None
        if is_supervised:
            is_last_interval = (state.interval_count + 1) % _AGREEMENT_INTERVALS == 0
            is_due = is_last_interval and not self.steps_to_reading
        else:
            is_due = not self._is_loss_known
        if not is_due:
            return
        batches = select_batches(self.batch, self._last_two, self._batch_size)
        with suppress(UpdateNotReached):
            loss, gradients = compute_supervised_gradients(evaluator, self.game, batches)
            if is_supervised or has_supervised_loss(evaluator, self.game, batches[0], gradients):
                state.gradient_agreement = measure_agreement(evaluator, gradients)
                state.supervised_loss = loss
            if not is_supervised:
                self._is_loss_known = True

    def _hold_scalar(self, path: Any, leaf: Any) -> Any:
        """A scalar tensor goes into a variable, so that a traced probe sees its current value."""
        if not (
            isinstance(leaf, backend.DenseTensor) and leaf.shape == () and leaf.dtype != "string"
        ):
            return leaf
        if path not in self._scalars:
            self._scalars[path] = keras.Variable(
                leaf,
                dtype=keras.backend.standardize_dtype(leaf.dtype),
                trainable=False,
                name=SCALAR_NAME,
            )
        self._scalars[path].assign(leaf)
        return self._scalars[path]

    def _update_trace(self) -> None:
        """Traces the probe again if Python values have changed what the step computes."""
        expected = self._replay_eagerly()
        if self._trace_count and (self.compiler.eager or self._matches(expected)):
            return
        self._trace_count += 1
        self.compiler.clear()
        self.compiler.eager = self._trace_count > _MAX_TRACES or not backend.HAS_XLA
        try:  # all at once, so that they hold the same Python values
            self._matches(expected)
            self._evaluate_constant(*self._best_setting)
            self.measure()
        except Exception:  # it needs NumPy, or takes its loss inside a `tf.while_loop`
            self.compiler.clear()
            self.compiler.eager = True

    def _replay_eagerly(self) -> float:
        """Returns the payoff. If this step has a lazy penalty, the next stands in for it."""
        traces: list[StepTrace] = []
        for self.game.skipped_runs in 0, 1:
            with suppress(UpdateNotReached):
                traces.append(self.evaluator.call_game(self.game.replay, self._get_batch(), {}))
            if not (traces and traces[0].penalties):
                break
        best = min(traces, key=lambda trace: len(trace.penalties), default=None)
        self.game.skipped_runs = traces.index(best) if best else 0
        return float(backend.fetch(self.game.compute_payoff(best))) if best else math.nan

    def _matches(self, expected: float) -> bool:
        payoff = self.compiler.call(
            "payoff", lambda: self.evaluator.compute_payoff(self._get_batch(), {})
        )
        return not abs(float(backend.fetch(payoff)) - expected) > 1e-3 * abs(expected) + 1e-6

    def _get_batch(self) -> Any:
        return create_fixed_batch(self._example, "value")

    def _update_value(self) -> str:
        """The value is the best payoff of a discriminator that gives every sample one score."""
        game, evaluate = self.game, self._evaluate_constant
        payoffs = np.array([evaluate(*x) for x in (self._best_setting, *_FORM_SETTINGS)])
        if not np.ptp(payoffs):
            return "the discriminator's loss does not depend on its scores"
        form = _normalize_payoffs(payoffs)
        if game.has_value and not np.allclose(form, self._form, atol=0.01):
            # A gradient penalty vanishes at a gradient norm of 0 or of 1.
            results = [
                (evaluate(*x), x) for score in _SCORES for x in ((score, 0, 0), (score, 0, 1))
            ]
            payoffs[0], self._best_setting = max(
                (x for x in results if math.isfinite(x[0])), default=(math.nan, self._best_setting)
            )
            self._form = _normalize_payoffs(payoffs)
            # A loss that is linear in the scores has no floor, and ignores their noise.
            norm = self._best_setting[2]
            extreme = (evaluate(0, _EXTREME_SCORE, norm) + evaluate(0, -_EXTREME_SCORE, norm)) / 2
            has_floor = payoffs[0] < 0 and not (
                extreme > 2 * payoffs[0] or extreme < 1e4 * payoffs[0]
            )
            game.ceiling = 0.0 if has_floor else None
        game.value = float(payoffs[0]) if game.has_value and math.isfinite(payoffs[0]) else None
        return ""

    def _evaluate_constant(self, score: float, noise: float, gradient_norm: float) -> float:
        """Returns the payoff if all scores were `score` plus `noise`, whatever the samples."""

        def compute(setting: Tensor) -> Tensor:
            replay = partial(self.game.replay, trace=self._create_constant_trace(setting))
            return self.game.compute_payoff(self.evaluator.call_game(replay, self._get_batch(), {}))

        setting = np.array([score, noise, gradient_norm], np.float32)
        return float(backend.fetch(self.compiler.call("constant", compute, setting)))

    def _create_constant_trace(self, setting: Tensor) -> StepTrace:
        (score, noise, gradient_norm), random = ops.unstack(setting), np.random.default_rng(0)

        def get_scores(output: Tensor) -> Tensor:
            scores = score + noise * ops.array(
                random.standard_normal(tuple(output.shape)), "float32"
            )
            # A compiled graph prunes the nets. An eager `backward` has to reach them.
            return ops.cast(scores, output.dtype) + (0 if backend.HAS_XLA else 0 * output)

        def get_gradient(x: Tensor) -> Tensor:
            return (
                ops.ones_like(x) * ops.cast(gradient_norm, x.dtype) / math.prod(x.shape[1:]) ** 0.5
            )

        trace = self.game.create_trace()
        trace.output_overrides = {id(call.layer): get_scores for call in self.game.scoring_calls}
        trace.penalty_override = get_gradient
        return trace


def _normalize_payoffs(payoffs: np.ndarray) -> np.ndarray:
    finite = np.nan_to_num(payoffs)
    return finite / (np.linalg.norm(finite) or 1)
