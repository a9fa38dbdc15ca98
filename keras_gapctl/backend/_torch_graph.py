"""Replays a function's PyTorch operations without the Python that Keras runs around them."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from keras_gapctl.compat.models import get_layer_ops_module
from keras_gapctl.compat.patching import wrap_method

_EAGER_CALLS = 10  # a trace takes about as long as this many calls, so a short run skips it


def trace_when_hot(function: Callable, variables: Sequence[keras.Variable]) -> Callable:
    """Returns `function`, which takes tensors and may assign to `variables`.

    The graph has the same kernels, so the results do not depend on when it takes over.
    """
    call_counts: Counter[Any] = Counter()
    graphs: dict[Any, Callable | None] = {}

    def call(*arguments: Any) -> Any:
        paths = keras.tree.flatten_with_path(arguments)
        signature = tuple((path, leaf.shape, leaf.dtype) for path, leaf in paths)
        call_counts[signature] += 1
        if call_counts[signature] == _EAGER_CALLS + 1:
            graphs[signature] = _trace(function, variables, arguments)
        graph = graphs.get(signature)
        return graph([leaf for _, leaf in paths]) if graph else function(*arguments)

    return call


def _trace(function: Callable, variables: Sequence[keras.Variable], arguments: Any) -> Any:
    """Returns None if the function reads a tensor's value in Python."""
    structures = []

    def run_flat(leaves: list[Any]) -> list[Any]:
        results = function(*keras.tree.pack_sequence_as(arguments, leaves))
        structures.append(keras.tree.map_structure(lambda _: 0, results))
        return keras.tree.flatten(results)

    saved = [variable.value.detach().clone() for variable in variables]
    try:
        # Copies, since one tensor that is passed twice would become one input.
        leaves = [leaf.clone() for leaf in keras.tree.flatten(arguments)]
        with wrap_method(keras.layers.SpectralNormalization, "call", _call_without_branch):
            module = make_fx(run_flat)(leaves)
    except RuntimeError:
        return None
    finally:  # tracing runs the function
        for variable, value in zip(variables, saved, strict=True):
            variable.assign(value)
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])  # the gradients are explicit in the graph
    module.graph.eliminate_dead_code()
    module.recompile()
    return lambda leaves: keras.tree.pack_sequence_as(structures[0], module.forward(leaves))


def _call_without_branch(call: Callable, *args: Any, **kwargs: Any) -> Any:
    """Spectral normalization branches on a tensor, but neither branch has a side effect."""

    def select(_: Callable, condition: Any, true_fn: Callable, false_fn: Callable) -> Any:
        return keras.tree.map_structure(partial(torch.where, condition), true_fn(), false_fn())

    with wrap_method(get_layer_ops_module(), "cond", select):
        return call(*args, **kwargs)
