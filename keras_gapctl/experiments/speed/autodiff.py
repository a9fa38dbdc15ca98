"""Reverse-mode differentiation of Keras layers on each backend, for the baselines."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

Pullback = Callable[[Any], list[Any]]


def compute_vjp(
    model: keras.Model,
    function: Callable[..., Any],
    weights: Sequence[keras.Variable] = (),
    inputs: Sequence[Any] = (),
) -> tuple[Any, Pullback]:
    """Calls `function(*inputs)`, which may read and update the variables of `model`.

    Returns:
        The output, and a function from its cotangent to the gradients of `[*weights, *inputs]`.
    """
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(list(inputs))
            output = function(*inputs)
        return output, lambda cotangent: tape.gradient(output, [*weights, *inputs], cotangent)

    if keras.backend.backend() == "torch":
        import torch

        sources = [x if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        output = function(*sources)
        sources = [*(weight.value for weight in weights), *sources]
        # An input's gradient may be differentiated again, as a penalty is.
        options = {"create_graph": bool(inputs), "materialize_grads": True}
        return output, lambda cotangent: [
            *torch.autograd.grad(output, sources, cotangent, **options)
        ]

    import jax

    current = [(variable, variable.value) for variable in model.variables]

    def call_stateless(values: list[Any]) -> tuple[Any, list[Any]]:
        with keras.StatelessScope([*current, *zip(weights, values, strict=False)]):
            output = function(*values[len(weights) :])
            return output, [variable.value for variable in model.non_trainable_variables]

    primals = [*(weight.value for weight in weights), *inputs]
    output, pullback, state = jax.vjp(call_stateless, primals, has_aux=True)
    for variable, value in zip(model.non_trainable_variables, state, strict=True):
        variable.assign(value)
    return output, lambda cotangent: pullback(cotangent)[0]
