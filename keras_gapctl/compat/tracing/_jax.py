"""The hooks on JAX."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import jax
import keras

from keras_gapctl.compat import import_internal
from keras_gapctl.compat.optimizers import get_built_variables
from keras_gapctl.compat.patching import observe_calls, wrap_method, wrap_methods
from keras_gapctl.compat.tracing.protocol import GradientHooks, OperationObserver

CONCATENATIONS = {"concatenate"}
SHAPE_OPERATIONS: set[str] = set()
GRADIENT_CALL = "`jax.value_and_grad` of the weights in `state`"


def observe_operations(observer: OperationObserver) -> AbstractContextManager:
    def notify(result: Any, primitive: Any, *inputs: Any, **_: Any) -> None:
        observer(primitive.name, inputs, result if primitive.multiple_results else [result])

    return observe_calls(import_internal("jax._src.core", "Primitive"), "bind", notify)


@contextmanager
def observe_gradients(hooks: GradientHooks) -> Iterator[None]:
    """A stateless step differentiates arrays, so each variable's latest ones are looked up."""
    owners = {id(v.value): (v.value, id(v)) for v in hooks.get_variables()}

    def note_weights(result: Any, optimizer: Any, *_: Any, **__: Any) -> None:
        pairs = zip(result[0], get_built_variables(optimizer), strict=True)
        owners.update({id(value): (value, id(variable)) for value, variable in pairs})

    def vjp(original: Callable, function: Callable, *primals: Any, has_aux: bool = False) -> Any:
        ids = {owners[id(x)][1] for x in jax.tree.leaves(primals) if id(x) in owners}
        if ids and hooks.on_penalty:
            loss, *extra = function(*primals) if has_aux else [function(*primals)]
            hooks.on_loss(loss, ids)
            return loss, lambda _: jax.tree.map(jax.numpy.zeros_like, primals), *extra
        loss, pullback, *extra = original(function, *primals, has_aux=has_aux)
        if ids:
            hooks.on_loss(loss, ids)
        elif on_penalty := hooks.on_penalty:
            return loss, lambda one: on_penalty(partial(pullback, one), primals), *extra
        return loss, pullback, *extra

    with (
        wrap_methods([(import_internal("jax._src", "api"), "vjp", vjp)]),
        observe_calls(keras.optimizers.Optimizer, "stateless_apply", note_weights),
    ):
        yield


def wrap_cond(wrapper: Callable) -> AbstractContextManager:
    def cond(original: Callable, predicate: Any, *arguments: Any, **keywords: Any) -> Any:
        branches = [partial(f, *arguments[2:], *keywords.values()) for f in arguments[:2]]
        choose = partial(original, predicate)
        is_traced = isinstance(predicate, jax.core.Tracer)
        return wrapper(choose, *branches) if is_traced else choose(*branches)

    return wrap_method(jax.lax, "cond", cond)


def wrap_stop_gradient(wrapper: Callable) -> AbstractContextManager:
    return wrap_method(jax.lax, "stop_gradient", wrapper)


def isolate_step(
    get_seed: Callable[[int], Any], scope: keras.StatelessScope
) -> AbstractContextManager:
    return _inline_functions()


@contextmanager
def expose_updates(variables: Sequence[keras.Variable], traces: dict | None) -> Iterator[None]:
    """`variables` are no part of the step's state, so they are passed along beside it."""

    def read() -> list[Any]:
        return [variable.value for variable in variables]

    def write(values: Sequence[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            if variable.value is not value:
                variable.assign(value)

    def enter_scope(original: Callable, scope: keras.StatelessScope) -> Any:
        scope.state_mapping = (
            dict(zip(map(id, variables), read(), strict=True)) | scope.state_mapping
        )
        return original(scope)

    def exit_scope(original: Callable, scope: keras.StatelessScope, *error: Any) -> None:
        values = read()
        original(scope, *error)
        write(values)

    def cond(choose: Callable, *branches: Callable) -> Any:
        before, changed = read(), set[int]()

        def run_branch(branch: Callable) -> Any:
            result, after = branch(), read()
            changed.update(n for n, value in enumerate(after) if value is not before[n])
            write(before)
            return result, after

        result, after = choose(*(partial(run_branch, branch) for branch in branches))
        write([after[n] if n in changed else value for n, value in enumerate(before)])
        return result

    scope = keras.StatelessScope
    with (
        wrap_methods([(scope, "__enter__", enter_scope), (scope, "__exit__", exit_scope)]),
        wrap_cond(cond),
        nullcontext() if traces is None else _inline_functions(),
    ):
        yield


def suppress_side_effects() -> AbstractContextManager:
    return nullcontext()


def trace_function(function: Callable[[], Any]) -> None:
    jax.eval_shape(function)


@contextmanager
def _inline_functions() -> Iterator[None]:
    """Inlines the step's `jax.jit`s and unrolls its loops, except those inside its layers."""

    def call_layer(original: Callable, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        with jax.disable_jit(False) if layer.weights else nullcontext():
            return original(layer, *args, **kwargs)

    with jax.disable_jit(), wrap_method(keras.Layer, "__call__", call_layer):
        yield
