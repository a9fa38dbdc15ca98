"""Backend calls on JAX."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import keras
import numpy as np
from jax import numpy as jnp

from keras_gapctl.backend._single_device import *  # noqa: F403
from keras_gapctl.backend.protocol import LOOP_CAPACITY, Execution
from keras_gapctl.compat.models import (
    assign_unchecked,
    clear_fit_state,
    is_partial_execution,
    read_unchecked,
)

DenseTensor = jax.Array
STATELESS, HAS_XLA = True, True
SEED_DTYPE = "uint32"
COMPILER_ERRORS: tuple[type[Exception], ...] = ()
_RESHAPING = {"copy", "convert_element_type", "reshape", "squeeze", "broadcast_in_dim", "transpose"}
_POOLING = {"reduce_max", "reduce_window_max", "slice", "dynamic_slice"}


def read_variable(variable: Any) -> Any:
    return variable.value


def read_to_host(variable: Any) -> np.ndarray:
    return np.asarray(variable.value)


def write_variable(variable: Any, value: Any) -> None:
    variable.assign(np.array(value, variable.dtype))


def fetch(tensors: Any) -> Any:
    return jax.device_get(tensors)


def value_and_grad(function: Callable, values: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
    (scalar, extra), gradients = jax.value_and_grad(function, has_aux=True)(list(values))
    return scalar, extra, gradients


def call_with_custom_gradient(function: Callable, gradient: Callable, *arguments: Any) -> Any:
    def backward(at: tuple[Any, ...], upstream: Any) -> tuple[Any, ...]:
        return tuple(gradient(index, at, upstream) for index in range(len(at)))

    custom = jax.custom_vjp(function)
    custom.defvjp(lambda *at: (custom(*at), at), backward)
    return custom(*arguments)


def barrier(tensors: Any) -> Any:
    return jax.lax.optimization_barrier(tensors)


def convolve(images: Any, kernel: Any, padding: Any, strides: Any, dilations: Any) -> Any:
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(images, kernel, strides, padding, None, dilations, layout)


def gather(tensor: Any, indices: Any) -> Any:
    return jnp.asarray(tensor)[indices]


def get_current_trace() -> Any:
    return threading.get_ident()  # whatever JAX traces, XLA compiles


def find_last_operation(function: Callable) -> tuple[str, bool]:
    program, is_direct, divided = jax.make_jaxpr(function)().jaxpr, True, False
    for step in _iterate_producers(program, program.outvars[0]):
        name = step.primitive.name
        if name == "exp" and divided:
            return "softmax", is_direct
        if name == "max" and any(getattr(operand, "val", None) == 0 for operand in step.invars):
            return "relu", is_direct
        is_mean = name == "div" or (divided and name in ("reduce_sum", "reduce_window_sum"))
        if not (is_mean or name in _RESHAPING | _POOLING):
            break
        is_direct &= name in _RESHAPING
        divided = name == "div" or (divided and name in _RESHAPING)
    else:
        return "", False
    return "" if divided else {"logistic": "sigmoid"}.get(name, name), is_direct


def _iterate_producers(program: Any, value: Any) -> Generator[Any, None, Any]:
    """Yields the producers of `value`, last first, through nested calls. Returns their source."""
    producers = {id(output): step for step in program.eqns for output in step.outvars}
    while step := producers.get(id(value)):
        inner = step.params.get("jaxpr", step.params.get("call_jaxpr"))
        if inner is None or step.primitive.name == "scan":
            yield step
            value = step.invars[0]
        else:
            inner = getattr(inner, "jaxpr", inner)
            source = yield from _iterate_producers(inner, inner.outvars[step.outvars.index(value)])
            value = dict(zip(map(id, inner.invars), step.invars, strict=False)).get(id(source))
    return value


def apply_gradients(optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer.apply(list(gradients), list(variables))
        return
    # Its `apply` assigns inside a branch, which JAX cannot trace.
    weights, slots = optimizer.stateless_apply(
        _read(optimizer.variables), list(gradients), _read(variables)
    )
    _write([*variables, *optimizer.variables], [*weights, *slots])


def use_stateless_sampling() -> Any:
    return nullcontext()


def normal(shape: Sequence[int], seed: Any) -> Any:
    return jax.random.normal(seed, shape)


def uniform(shape: Sequence[int], seed: Any) -> Any:
    return jax.random.uniform(seed, shape)


def compile_function(
    function: Callable,
    variables: Sequence[Any],
    jit: bool,
    eager: bool = False,
    writes: bool = True,
    dynamic_shapes: bool = False,
) -> Callable:
    if eager or not jit:
        return lambda *arguments: function(*jax.tree.map(jnp.asarray, arguments))
    pure = _purify(function, variables)
    if writes:
        return _bind_variables(pure, variables)
    compiled = jax.jit(lambda *arguments: pure(*arguments)[1])
    return lambda *arguments: compiled(_read(variables), *arguments)


def compile_loop(
    step: Callable, variables: Sequence[Any], source: Any, jit: bool
) -> Callable | None:
    # A nested function is traced once, although the loop and its initial carry both need it.
    nested, example = jax.jit(_purify(step, variables)), _index_batch(source, 0)
    if not jit:
        return None
    if not has_accelerator() and _has_slow_convolution(nested.lower(_read(variables), example)):
        return None

    def loop(values: list[Any], stack: Any, start: Any, count: Any) -> tuple[list[Any], Any]:
        def body(index: Any, carry: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
            values, (logs, record) = nested(carry[0], _index_batch(stack, start + index))
            return values, (logs, carry[1][1].at[index].set(record))

        _, shapes = jax.eval_shape(nested, values, _index_batch(stack, 0))
        logs, record = jax.tree.map(jnp.zeros_like, shapes)
        records = jnp.zeros((LOOP_CAPACITY, *record.shape), record.dtype)
        return jax.lax.fori_loop(0, count, body, (values, (logs, records)))

    compiled = _bind_variables(loop, variables)
    return lambda stack, start, count: (*compiled(stack, np.int32(start), np.int32(count)), count)


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def _has_slow_convolution(program: Any) -> bool:
    """In a loop, a CPU has fast code for one form of convolution only."""
    lines = [line for line in program.as_text().splitlines() if "stablehlo.convolution" in line]
    fast = "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]", "batch_group_count = 1 "
    return not all(mark in line for line in lines for mark in fast)


def _read(variables: Sequence[Any]) -> list[Any]:
    return [variable.value for variable in variables]


def _write(
    variables: Sequence[Any], values: Sequence[Any], assign: Callable = keras.Variable.assign
) -> None:
    for variable, value in zip(variables, values, strict=True):
        assign(variable, value)


def _purify(function: Callable, variables: Sequence[Any]) -> Callable:
    def pure(values: list[Any], *arguments: Any) -> tuple[list[Any], Any]:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            result = function(*arguments)
            return _read(variables), result

    return pure


def _bind_variables(pure: Callable, variables: Sequence[Any]) -> Callable:
    compiled = jax.jit(pure, donate_argnums=0)

    def call(*arguments: Any) -> Any:
        values, result = compiled(read_unchecked(variables), *arguments)
        _write(variables, values, assign_unchecked)
        return result

    return call


def call_train_step(model: keras.Model, data: Any) -> Any:
    groups = _get_variable_groups(model)
    logs, state = model.train_step(tuple(map(_read, groups)), data)
    for group, values in zip(groups, state, strict=True):
        _write(group, values)
    return logs


def create_train_function(model: keras.Model, run: Callable[[Execution], Any]) -> Callable:
    groups = _get_variable_groups(model)

    def train_function(state: Any, iterator: Iterator[Any]) -> tuple[Any, Any]:
        for group, values in zip(groups, state, strict=True):
            _write(group, values, assign_unchecked)
        try:
            logs = run(_create_execution(next(iterator, None), model.steps_per_execution))
        except BaseException:
            clear_fit_state(model)  # its buffers have been donated
            raise
        return logs, tuple(map(read_unchecked, groups))

    return train_function


def _create_execution(data: Any, size: int) -> Execution:
    """Keras yields one batch, a stack of `size` batches, or a list of fewer."""
    if data is not None and size > 1 and not is_partial_execution(data):
        return Execution(size, partial(_index_batch, data), data)
    batches = [] if data is None else [data] if size == 1 else data
    return Execution(len(batches), batches.__getitem__, None)


def _index_batch(stack: Any, index: Any) -> Any:
    return jax.tree.map(lambda part: part[index], stack)


def _get_variable_groups(model: keras.Model) -> tuple[list[keras.Variable], ...]:
    return (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
