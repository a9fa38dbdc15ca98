"""Backend calls on PyTorch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from keras import ops
from keras.config import floatx

from keras_gapctl.backend._single_device import *  # noqa: F403
from keras_gapctl.backend._torch_graph import trace_when_hot
from keras_gapctl.backend.protocol import Execution
from keras_gapctl.compat.models import draw_seed, get_random_module
from keras_gapctl.compat.patching import wrap_methods
from keras_gapctl.compat.tracing import observe_operations

DenseTensor = torch.Tensor
STATELESS, HAS_XLA = False, False
SEED_DTYPE = "int32"
COMPILER_ERRORS: tuple[type[Exception], ...] = ()

_RESHAPING = {"to", "clone", "contiguous", "reshape", "view", "flatten", "squeeze", "unsqueeze"}
_RESHAPING |= {"permute", "transpose", "float"}
_POOLING = {"mean", "amax", "max", "__getitem__", "avg_pool2d", "max_pool2d", "adaptive_avg_pool2d"}
# SplitMix64's increment, and each round's shift and multiplier, as signed integers.
_INCREMENT, _ROUNDS = -0x61C8864680B583EB, ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15))
_MANTISSA_BITS = 23


def read_variable(variable: Any) -> Any:
    return variable.value.detach().clone()  # an assignment writes in place


def read_to_host(variable: Any) -> np.ndarray:
    return ops.convert_to_numpy(variable.value)


def write_variable(variable: Any, value: Any) -> None:
    variable.assign(np.array(value, variable.dtype))


def fetch(tensors: Any) -> Any:
    return keras.tree.map_structure(ops.convert_to_numpy, tensors)


def value_and_grad(function: Callable, values: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
    is_nested = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in values]
        scalar, extra = function(inputs)
        if not scalar.requires_grad:
            return scalar, extra, list(map(torch.zeros_like, inputs))
    gradients = torch.autograd.grad(scalar, inputs, create_graph=is_nested, materialize_grads=True)
    return scalar, extra, list(gradients)


def gather(tensor: Any, indices: Any) -> Any:
    rows = torch.index_select(tensor, 0, ops.convert_to_tensor(indices).reshape(-1))
    return rows.reshape((*indices.shape, *tensor.shape[1:]))


def find_last_operation(function: Callable) -> tuple[str, bool]:
    producers: dict[int, tuple[str, Any, Any]] = {}

    def note_producer(name: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if inputs and outputs[0] is not inputs[0]:
            producers[id(outputs[0])] = name, inputs[0], outputs[0]

    with observe_operations(note_producer):
        name, tensor, is_direct = "to", function(), True
    while name in _RESHAPING | _POOLING:
        is_direct &= name in _RESHAPING
        name, tensor, _ = producers.get(id(tensor), ("", None, None))
    return name, is_direct


def apply_gradients(optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
    optimizer.apply(list(gradients), list(variables))


def use_stateless_sampling() -> Any:
    """Keras' own dropout may ignore its seed, and its other samplers read theirs in Python."""

    def sample_normal(
        _: Any, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
    ) -> Any:
        return ops.cast(mean + stddev * normal(shape, draw_seed(seed)), dtype or floatx())

    def sample_uniform(
        _: Any,
        shape: Any,
        minval: Any = 0.0,
        maxval: Any = 1.0,
        dtype: Any = None,
        seed: Any = None,
    ) -> Any:
        return ops.cast(
            minval + (maxval - minval) * uniform(shape, draw_seed(seed)), dtype or floatx()
        )

    def drop(_: Any, inputs: Any, rate: float, noise_shape: Any = None, seed: Any = None) -> Any:
        sizes = zip(reversed(noise_shape or inputs.shape), reversed(inputs.shape), strict=False)
        is_kept = uniform([size or full for size, full in sizes][::-1], draw_seed(seed)) >= rate
        return torch.where(is_kept, inputs / (1 - rate or 1), 0)

    samplers: dict[str, Callable] = {
        "normal": sample_normal,
        "uniform": sample_uniform,
        "dropout": drop,
    }
    return wrap_methods((get_random_module(), name, x) for name, x in samplers.items())


def normal(shape: Sequence[int], seed: Any) -> Any:
    return torch.special.ndtri(uniform(shape, seed) + 0.5 ** (_MANTISSA_BITS + 1))


def uniform(shape: Sequence[int], seed: Any) -> Any:
    # A hash of each element's index. Seeding a `torch.Generator` would wait for the device.
    counter, salt = seed.long()
    indices = torch.arange(math.prod(shape), device=seed.device)
    bits = _hash(_hash((salt << 32) + counter) + indices * _INCREMENT)
    return (_shift_right(bits, 64 - _MANTISSA_BITS).float() / 2**_MANTISSA_BITS).reshape(shape)


def _hash(bits: Any) -> Any:
    for shift, multiplier in _ROUNDS:
        bits = (bits ^ _shift_right(bits, shift)) * multiplier
    return bits


def _shift_right(bits: Any, count: int) -> Any:
    return (bits >> count) & (2 ** (64 - count) - 1)  # `>>` repeats the sign bit


def compile_function(
    function: Callable,
    variables: Sequence[Any],
    jit: bool,
    eager: bool = False,
    writes: bool = True,
    dynamic_shapes: bool = False,
) -> Callable:
    if dynamic_shapes:  # a user's step, which takes its own gradients
        return function
    body = trace_when_hot(function, variables if writes else ()) if jit and not eager else function

    @torch.no_grad()
    def call(*arguments: Any) -> Any:
        return body(*keras.tree.map_structure(_convert_array, arguments))

    return call


def _convert_array(leaf: Any) -> Any:
    return ops.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf


def compile_loop(
    step: Callable, variables: Sequence[Any], source: Any, jit: bool
) -> Callable | None:
    return None


def has_accelerator() -> bool:
    return ops.zeros(()).device.type != "cpu"


def call_train_step(model: keras.Model, data: Any) -> Any:
    is_compiled = model.jit_compile and not model.run_eagerly
    return (torch.compile(model.train_step) if is_compiled else model.train_step)(data)


def create_train_function(model: keras.Model, run: Callable[[Execution], Any]) -> Callable:
    return lambda batches: run(Execution(len(batches), batches.__getitem__, None))
