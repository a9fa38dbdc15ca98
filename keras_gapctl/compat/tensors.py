"""The private names of TensorFlow. Its public routes cost as much as a small net's step."""

from typing import Any

import numpy as np

from keras_gapctl.compat import get_private_attribute, import_internal


def to_numpy(tensor: Any) -> np.ndarray:
    """Without a copy, so do not write to it."""
    return get_private_attribute(tensor, "_numpy")()


def to_tensor(array: Any) -> Any:
    """`tf.constant` without its extra copy."""
    if not isinstance(array, np.ndarray):
        return array
    return import_internal("tensorflow.python.framework.ops", "EagerTensor")(array, "")


def call_flat(concrete: Any, leaves: list[Any]) -> Any:
    """Call a concrete function on its flattened arguments, without checking them."""
    return get_private_attribute(concrete, "_call_flat")(
        list(map(to_tensor, leaves)), concrete.captured_inputs
    )


def tape(name: str) -> Any:
    """`stop_recording`, `should_record_backprop` or `record_operation`."""
    return import_internal("tensorflow.python.eager.record", name)


def optimization_barrier(tensors: list[Any]) -> list[Any]:
    return import_internal("tensorflow.compiler.tf2xla.python.xla", "optimization_barrier")(
        *tensors
    )
