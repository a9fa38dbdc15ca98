"""A dry run of a custom `train_step`: which layers it calls, and which losses it minimizes."""

import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import DenseTensor, Tensor
from keras_gapctl.compat import tracing
from keras_gapctl.compat.models import deduplicate, get_isolated_seed_generator
from keras_gapctl.compat.optimizers import get_built_variables, get_iteration_counter
from keras_gapctl.compat.patching import wrap_method
from keras_gapctl.compat.tracing.protocol import GradientHooks
from keras_gapctl.games.batch import Key
from keras_gapctl.games.view import isolate_state
from keras_gapctl.optimizers.access import unwrap

MAX_RUNS = 17
"""The most runs of a step that branches in Python, to reach an update that is due later."""


class LayerCall(NamedTuple):
    layer: keras.Layer
    inputs: list[Tensor]
    outputs: list[Tensor]


class Update(NamedTuple):
    """`gradients` has the target and the variables' `id`s of each gradient before it."""

    optimizer: keras.optimizers.Optimizer
    variables: list[keras.Variable]
    gradients: list[tuple[Any, set[int]]]


class _TraceComplete(BaseException):
    """Ends the step early. No `except Exception` in it can catch that."""


def unscale_loss(loss: Any, optimizer: keras.optimizers.Optimizer) -> Tensor:
    """Returns the scalar that is differentiated, without the scaling of mixed precision."""
    total = sum(ops.sum(ops.cast(part, keras.config.floatx())) for part in keras.tree.flatten(loss))
    return total / optimizer.scale_loss(ops.ones_like(total))


def get_step_variables(model: keras.Model) -> list[keras.Variable]:
    """Returns those in the `state` of a stateless `train_step`."""
    slots = model.optimizer.variables if model.optimizer else []
    return [*model.variables, *model.metrics_variables, *slots]


class StepTrace:
    """No gradient is computed for the weights, and no variable changes.

    Args:
        is_complete: Returns whether the trace holds enough updates to end the step at once.

    Attributes:
        calls: Of layers with weights, inner ones first.
        joins: Each `(first, second, result)` of two tensors that were concatenated.
        penalties: The gradients taken for inputs, as gradient penalties do.
        assigned: The Keras variables that the step itself assigns to.
        output_overrides: By a layer's `id`, a function whose result replaces each of its outputs.
        penalty_override: If set, its result replaces each gradient for an input.
        differentiable: The `id`s of layers whose outputs ignore `stop_gradient`.
    """

    def __init__(self, is_complete: Callable[["StepTrace"], bool] = lambda _: False) -> None:
        self.calls: list[LayerCall] = []
        self.updates: list[Update] = []
        self.joins: list[Sequence[Tensor]] = []
        self.penalties: list[Any] = []
        self.assigned: list[keras.Variable] = []
        self.output_overrides: dict[int, Callable[[Tensor], Tensor]] = {}
        self.penalty_override: Callable[[Tensor], Tensor] | None = None
        self.differentiable: set[int] = set()
        self._gradients: list[tuple[Any, set[int]]] = []
        self._origins: dict[int, tuple[Tensor, frozenset[int]]] = {}
        self.is_complete, self._discard_depth = is_complete, 0

    def get_origins(self, tensors: Any) -> frozenset[int]:
        """Returns the `id`s of the layers from whose outputs `tensors` were computed."""
        entries = (self._origins.get(id(tensor)) for tensor in keras.tree.flatten(tensors))
        return frozenset().union(*(entry[1] for entry in entries if entry))

    def record(
        self,
        model: keras.Model,
        batch: Any,
        key: Key,
        values: Sequence[tuple[keras.Variable, Tensor]] = (),
        runs: range = range(1),
    ) -> None:
        """Runs `model.train_step` with `values` in its variables.

        Run n is the step as it will be n steps from now: its counters carry over from the runs
        before, and its integer arguments are advanced. Only the `runs` are recorded.
        """
        get_isolated_seed_generator()  # a variable cannot be created in a graph
        # On JAX the current values are in an outer scope, which a nested one does not inherit.
        counters = [(v, v.value) for v in get_step_variables(model) if backend.STATELESS]
        with (
            _restore_python_state(model),
            tracing.suppress_side_effects(),
            suppress(_TraceComplete),
        ):
            for run in range(runs.stop):
                with ExitStack() as stack:
                    self._instrument(stack, model, key, [*counters, *values])
                    if run not in runs:
                        stack.enter_context(self._discard())
                    if run:  # an advanced argument may be no counter, and break the step
                        stack.enter_context(suppress(Exception))
                    backend.call_train_step(
                        model, keras.tree.map_structure(partial(_advance, run), batch)
                    )
                counters += [
                    (v, self._scope.assigned[id(v)]) for v in self._scope.targets if not v.ndim
                ]

    def _instrument(self, stack: ExitStack, model: keras.Model, key: Key, values: Sequence) -> None:
        random.seed(key.purpose)
        np.random.seed(zlib.crc32(key.purpose.encode()))  # noqa: NPY002
        self._scope = stack.enter_context(isolate_state(values, [model], key, "step"))
        stack.callback(self.assigned.extend, self._scope.targets)

        def get_variables() -> list[keras.Variable]:
            layers = deduplicate([model, *(call.layer for call in self.calls)])
            return deduplicate(v for layer in layers for v in layer.trainable_weights)

        for context in (
            tracing.isolate_step(lambda count: key.seed(f"draw {count}"), self._scope),
            tracing.observe_operations(self._on_operation),
            tracing.observe_gradients(
                GradientHooks(get_variables, self._on_loss, self._on_penalty)
            ),
            tracing.wrap_cond(self._on_cond),
            tracing.wrap_stop_gradient(self._on_stop_gradient),
            wrap_method(keras.Layer, "__call__", self._on_call),
            wrap_method(keras.Layer, "stateless_call", self._on_stateless_call),
            wrap_method(keras.optimizers.Optimizer, "apply", self._on_apply),
            wrap_method(keras.optimizers.LossScaleOptimizer, "apply", self._on_apply),
            *(wrap_method(keras.Model, name, partial(_refuse, name)) for name in _NESTED_LOOPS),
        ):
            stack.enter_context(context)

    def _on_apply(
        self, _: Callable, optimizer: Any, grads: Any, trainable_variables: Any = None
    ) -> None:
        variables = list(trainable_variables or get_built_variables(unwrap(optimizer)))
        self.updates.append(Update(optimizer, variables, list(self._gradients)))
        get_iteration_counter(unwrap(optimizer)).assign_add(1)
        if not self._discard_depth and self.is_complete(self):
            raise _TraceComplete

    def _on_operation(self, name: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if name in tracing.CONCATENATIONS and len(inputs) == 2:
            self.joins.append((*inputs, outputs[0]))
        entries = [self._origins[id(x)][1] for x in inputs if id(x) in self._origins]
        if entries and name not in tracing.SHAPE_OPERATIONS:
            self._set_origins(outputs, frozenset().union(*entries))

    def _on_stateless_call(
        self, original: Callable, layer: Any, weights: Any, state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result, *rest = original(layer, weights, state, *args, **kwargs)
        return self._on_call(lambda *_, **__: result, layer, *args, **kwargs), *rest

    def _on_call(self, original: Callable, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        result = original(layer, *args, **kwargs)
        if id(layer) in self.output_overrides:
            result = keras.tree.map_structure(self.output_overrides[id(layer)], result)
        inputs = list(filter(ops.is_tensor, keras.tree.flatten([args, kwargs])))
        if layer.weights and (outputs := list(filter(ops.is_tensor, keras.tree.flatten(result)))):
            self.calls.append(LayerCall(layer, inputs, outputs))
            self._set_origins(outputs, self.get_origins([inputs, outputs]) | {id(layer)})
        return result

    def _on_loss(self, loss: Any, variable_ids: set[int]) -> None:
        self._gradients.append((loss, variable_ids))

    def _on_penalty(self, compute: Callable[[], Any], inputs: Any) -> Any:
        override = self.penalty_override
        gradients = keras.tree.map_structure(override, inputs) if override else compute()
        self.penalties.append(gradients)
        # So that a loss which is only a penalty is not taken for a function of the scores.
        self._set_origins(keras.tree.flatten(gradients), frozenset())
        return gradients

    def _on_stop_gradient(self, original: Callable, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        samples = (x for c in self.calls if id(c.layer) in self.differentiable for x in c.outputs)
        return tensor if any(tensor is x for x in samples) else original(tensor, *args, **kwargs)

    def _on_cond(self, cond: Callable, true_fn: Callable, false_fn: Callable) -> Any:
        """Inlines the branches that update, since no loss can be read from inside a conditional.

        Of two that update the same optimizers, the one without a lazy penalty is inlined.
        """
        branches, optimizers, penalty_counts = (true_fn, false_fn), [], []
        for branch in branches:
            start = len(self.updates)
            with self._discard():
                branch()
                optimizers.append({id(update.optimizer) for update in self.updates[start:]})
                penalty_counts.append(len(self.penalties))
        if optimizers[0] != optimizers[1]:
            needed = optimizers[0] - optimizers[1], optimizers[1] - optimizers[0]
            return [branch() for branch, extra in zip(branches, needed, strict=True) if extra][-1]
        if penalty_counts[0] != penalty_counts[1]:
            return branches[np.argmin(penalty_counts)]()
        if optimizers[0]:
            raise NotImplementedError("Only an eager run shows which branch makes the update.")
        return cond(*map(self._discard(), branches))

    @contextmanager
    def _discard(self) -> Iterator[None]:
        """What is recorded or assigned within this context is dropped when it ends."""
        scope, state = self._scope, dict(self._scope.state_mapping)
        logs: list[list] = [
            self.calls,
            self.updates,
            self.joins,
            self.penalties,
            self._gradients,
            scope.losses,
        ]
        lengths = list(map(len, logs))
        self._discard_depth += 1
        try:
            yield
        finally:
            self._discard_depth, scope.state_mapping = self._discard_depth - 1, state
            for log, length in zip(logs, lengths, strict=True):
                del log[length:]

    def _set_origins(self, tensors: Any, origins: frozenset[int]) -> None:
        # The reference to each tensor keeps its `id` from being reused.
        self._origins.update({id(tensor): (tensor, origins) for tensor in tensors})


_NESTED_LOOPS = "train_on_batch", "fit", "predict", "predict_on_batch"


def _refuse(method: str, *_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        f"The training step calls `Model.{method}`, which cannot be controlled. Call the nets "
        "directly and apply an optimizer for each, as in "
        "examples/own_loop.py, or pass the two nets to `gapctl.AdversarialModel`."
    )


def _advance(steps: int, leaf: Any) -> Any:
    """Returns a step index as it will be after `steps`, and a flag inverted at every other."""
    is_scalar = isinstance(leaf, int | np.generic) or (
        isinstance(leaf, DenseTensor) and leaf.shape == ()
    )
    dtype = str(getattr(leaf, "dtype", type(leaf))) if is_scalar and steps else ""
    if "bool" in dtype:
        return leaf ^ bool(steps % 2)
    return leaf + steps if "int" in dtype else leaf


@contextmanager
def _restore_python_state(model: keras.Model) -> Iterator[None]:
    """An eager step may count in an attribute, and draw from NumPy or `random`."""
    owners = deduplicate([model, getattr(getattr(model, "function", None), "__self__", model)])
    attributes = [(owner, {**vars(type(owner)), **vars(owner)}) for owner in owners]
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        for owner, values in attributes:
            vars(owner).update({k: x for k, x in values.items() if isinstance(x, int | float)})
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002
