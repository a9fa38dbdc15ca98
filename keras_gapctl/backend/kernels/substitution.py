"""Substitutes our kernels for Keras' while a function is traced."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.backend.kernels.convolution import Axis, Convolution
from keras_gapctl.backend.kernels.dense import Dense
from keras_gapctl.compat.models import get_layer_ops_module
from keras_gapctl.compat.patching import wrap_method

_traces: list[Any] = []


def substitute_kernels(function: Callable) -> Callable:
    """Returns `function` for XLA to compile. Calls that our kernels do not cover go to Keras."""

    @wraps(function)
    def traced(*arguments: Any) -> Any:
        with ExitStack() as stack:
            _traces.append(trace := backend.get_current_trace())
            stack.callback(_traces.remove, trace)
            for module in ops, get_layer_ops_module():
                for name, kernel in _KERNELS.items():
                    stack.enter_context(wrap_method(module, name, partial(_dispatch, kernel)))
            return function(*arguments)

    return traced


def materialize(tensors: Any) -> Any:
    """Orders these before later updates, or XLA would copy the weights that they still read."""
    return backend.barrier(tensors) if _is_substituting() else tensors


def _is_substituting() -> bool:
    # A user's own traced function may later run without XLA.
    return bool(_traces) and backend.get_current_trace() in _traces


def _dispatch(kernel: Callable, original: Callable, *args: Any, **kwargs: Any) -> Any:
    if len(args) >= 2 and _is_substituting():
        tensors = [
            backend.read_variable(x) if isinstance(x, keras.Variable) else x for x in args[:2]
        ]
        is_covered = all(map(_is_static_float32, tensors))
        if is_covered and (result := kernel(*tensors, *args[2:], **kwargs)) is not None:
            return result
    return original(*args, **kwargs)


def _is_static_float32(tensor: Any) -> bool:
    return (
        isinstance(tensor, backend.DenseTensor)
        and keras.backend.standardize_dtype(tensor.dtype) == "float32"
        and bool(tensor.shape)
        and all(isinstance(size, int) and size > 0 for size in tensor.shape)
    )


def _matmul(inputs: Tensor, kernel: Tensor) -> Tensor | None:
    if len(inputs.shape) == len(kernel.shape) == 2 and inputs.shape[0] <= min(kernel.shape):
        return Dense()(inputs=inputs, kernel=kernel)
    return None


def _conv(
    inputs: Tensor,
    kernel: Tensor,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor | None:
    if not _is_covered(kernel, data_format, dilation_rate) or inputs.shape[-1] != kernel.shape[-2]:
        return None
    return _convolve("inputs", inputs, kernel, strides, padding.lower() == "same")


def _conv_transpose(
    inputs: Tensor,
    kernel: Tensor,
    strides: Any = 1,
    padding: str = "valid",
    output_padding: Any = None,
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor | None:
    if not _is_covered(kernel, data_format, dilation_rate) or output_padding is not None:
        return None
    return _convolve("outputs", inputs, kernel, strides, padding.lower() == "same")


def _is_covered(kernel: Tensor, data_format: str | None, dilation_rate: Any) -> bool:
    last = (data_format or keras.config.image_data_format()) == "channels_last"
    return last and len(kernel.shape) in (3, 4) and np.max(dilation_rate) == 1


def _convolve(role: str, tensor: Tensor, kernel: Tensor, strides: Any, same: bool) -> Tensor:
    """A convolution of its "inputs", or the transposed one of its "outputs"."""
    strides = np.broadcast_to(strides, len(kernel.shape) - 2).tolist()
    if len(strides) == 1:
        return _convolve(role, tensor[:, None], kernel[None], [1, *strides], same)[:, 0]
    axes = []
    for size, window, stride in zip(tensor.shape[1:3], kernel.shape[:2], strides, strict=True):
        if role == "outputs":
            size = size * stride + (0 if same else max(window - stride, 0))
        axes.append(Axis(size, window, stride, same))
    return Convolution(*axes)(**{role: tensor, "kernel": kernel})


_KERNELS: dict[str, Callable] = {
    "matmul": _matmul,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
}
