"""The hooks on TensorFlow."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import keras
import tensorflow as tf

from keras_gapctl.compat import get_private_attribute, import_internal
from keras_gapctl.compat.patching import wrap_method, wrap_methods
from keras_gapctl.compat.tracing.protocol import GradientHooks, OperationObserver

CONCATENATIONS = {"ConcatV2"}
SHAPE_OPERATIONS = {"Shape", "Size", "ZerosLike", "OnesLike"}
GRADIENT_CALL = "`tape.gradient(loss, net.trainable_weights)`"

_OPS = "tensorflow.python.ops"
_ASSIGNMENTS = "assign", "assign_add", "assign_sub", "scatter_update", "scatter_nd_update"


@contextmanager
def observe_operations(observer: OperationObserver) -> Iterator[None]:
    def notify(
        op_type: str, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        observer(op_type, list(inputs)[: -1 if op_type in CONCATENATIONS else None], outputs)

    module = "tensorflow.python.framework.op_callbacks"
    import_internal(module, "add_op_callback")(notify)
    try:
        yield
    finally:
        import_internal(module, "remove_op_callback")(notify)


def observe_gradients(hooks: GradientHooks) -> AbstractContextManager:
    def gradient(
        original: Callable, tape: Any, target: Any, sources: Any, *a: Any, **k: Any
    ) -> Any:
        compute = partial(original, tape, target, sources, *a, **k)
        if ids := {id(x) for x in keras.tree.flatten(sources) if isinstance(x, keras.Variable)}:
            hooks.on_loss(target, ids)
        if not hooks.on_penalty:
            return compute()
        if ids:
            return keras.tree.map_structure(tf.zeros_like, sources)
        return hooks.on_penalty(compute, sources)

    return wrap_method(tf.GradientTape, "gradient", gradient)


def wrap_cond(wrapper: Callable) -> AbstractContextManager:
    def cond(original: Callable, pred: Any, true_fn: Any, false_fn: Any, name: Any = "cond") -> Any:
        return wrapper(partial(original, pred, name=name), true_fn, false_fn)

    return wrap_methods([(import_internal(_OPS, "cond_v2"), "cond_v2", cond)])


def wrap_stop_gradient(wrapper: Callable) -> AbstractContextManager:
    return wrap_method(tf, "stop_gradient", wrapper)


@contextmanager
def isolate_step(get_seed: Callable[[int], Any], scope: keras.StatelessScope) -> Iterator[None]:
    with _seed_random_ops(get_seed), _inline_functions():
        yield


def expose_updates(
    variables: Sequence[keras.Variable], traces: dict | None
) -> AbstractContextManager:
    return nullcontext() if traces is None else _clone_functions(traces)


def trace_function(function: Callable[[], Any]) -> None:
    tf.function(function, autograph=False).get_concrete_function()


def _inline_functions() -> AbstractContextManager:
    """A `tf.function` runs its Python body at each call, as part of its caller."""

    def inline(_: Callable, function: Any, *args: Any, **kwargs: Any) -> Any:
        body = function.python_function
        is_traced = not tf.executing_eagerly()
        if is_traced and get_private_attribute(function, "_autograph"):
            body = import_internal("tensorflow.python.autograph.impl.api", "convert")(True)(body)
        return body(*args, **kwargs)

    return wrap_method(_get_function_class(), "__call__", inline)


def _clone_functions(clones: dict[int, tuple[Any, Any]]) -> AbstractContextManager:
    """A `tf.function` is replaced by a clone with its own traces, which is cached in `clones`."""

    def call_clone(original: Callable, function: Any, *args: Any, **kwargs: Any) -> Any:
        if id(function) not in clones:
            clone = get_private_attribute(function, "_clone")(function.python_function)
            clones[id(function)] = function, clone
        return original(clones[id(function)][1], *args, **kwargs)

    return wrap_method(_get_function_class(), "__call__", call_clone)


def _seed_random_ops(get_seed: Callable[[int], Any]) -> AbstractContextManager:
    """The n-th call of `tf.random` uses `get_seed(n)`, and advances no random state."""
    seeds = map(get_seed, itertools.count())
    raw, random = import_internal(_OPS, "gen_random_ops"), tf.random

    def make_stateless(sample: Callable) -> Callable:
        return lambda _, shape, dtype, **__: sample(shape, next(seeds), dtype=dtype)

    def sample_integers(_: Callable, shape: Any, minval: Any, maxval: Any, **__: Any) -> Any:
        return random.stateless_uniform(shape, next(seeds), minval, maxval, minval.dtype)

    def shuffle(_: Callable, rows: Any, **__: Any) -> Any:
        order = tf.argsort(random.stateless_uniform(tf.shape(rows)[:1], next(seeds)))
        return tf.gather(rows, order)

    def skip(_: Callable, generator: Any, delta: Any) -> Any:
        return generator.state + tf.reduce_sum(next(seeds)) * 2**20

    random_seed = import_internal("tensorflow.python.framework", "random_seed")
    return wrap_methods(
        [
            (raw, "random_standard_normal", make_stateless(random.stateless_normal)),
            (raw, "random_uniform", make_stateless(random.stateless_uniform)),
            (raw, "truncated_normal", make_stateless(random.stateless_truncated_normal)),
            (raw, "random_uniform_int", sample_integers),
            (raw, "random_shuffle", shuffle),
            (random_seed, "get_seed", lambda *_: (1, 1)),
            (random.Generator, "skip", skip),
        ]
    )


@contextmanager
def suppress_side_effects() -> Iterator[None]:
    """`tf.summary`, `tf.print` and assignments to a `tf.Variable` have no lasting effect."""
    variable_class = import_internal(f"{_OPS}.resource_variable_ops", "ResourceVariable")
    counters: dict[int, tuple[Any, Any]] = {}

    def assign(original: Callable, variable: Any, *args: Any, **kwargs: Any) -> Any:
        if variable.shape.rank or not tf.executing_eagerly():
            return variable
        # An eager step may branch on a counter, which therefore has to advance.
        counters.setdefault(id(variable), (variable, variable.read_value()))
        return original(variable, *args, **kwargs)

    patches: list[tuple[Any, str, Callable]] = [
        *((variable_class, name, assign) for name in _ASSIGNMENTS),
        (import_internal(_OPS, "summary_ops_v2"), "should_record_summaries", lambda _: False),
        (import_internal(_OPS, "gen_logging_ops"), "print_v2", lambda *_, **__: None),
    ]
    try:
        with wrap_methods(patches):
            yield
    finally:
        for variable, value in counters.values():
            variable.assign(value)


@cache
def _get_function_class() -> type:
    module = "tensorflow.python.eager.polymorphic_function.polymorphic_function"
    return import_internal(module, "Function")
