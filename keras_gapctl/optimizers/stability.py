"""What decides whether an optimizer's step is stable."""

import keras
from keras import ops

from keras_gapctl.backend import Tensor, read_variable
from keras_gapctl.compat.optimizers import get_adam_slots
from keras_gapctl.optimizers.access import Optimizer, get_momentum_settings, unwrap


def get_momentum(optimizer: Optimizer) -> float:
    """Returns the share of an update that is carried into the next."""
    return min(float(next(iter(get_momentum_settings(optimizer).values()), 0.0)), 0.999)


def is_adaptive(optimizer: Optimizer) -> bool:
    """Of Keras' optimizers, only SGD takes steps that grow with the gradient."""
    return not isinstance(unwrap(optimizer), keras.optimizers.SGD)


def get_accumulation_steps(optimizer: Optimizer) -> int:
    return unwrap(optimizer).gradient_accumulation_steps or 1


def get_curvature_limit(optimizer: Optimizer) -> float:
    """The value of rate × top eigenvalue of the preconditioned Hessian at which steps diverge."""
    inner, beta = unwrap(optimizer), get_momentum(optimizer)
    if isinstance(inner, keras.optimizers.Adam):
        return (2 + 2 * beta) / (1 - beta)
    if isinstance(inner, keras.optimizers.SGD):
        return (2 + 2 * beta) / (1 + 2 * beta if inner.nesterov else 1)
    raise ValueError(
        f"The stability limit is known for SGD, Adam and AdamW, not for {type(inner).__name__}. "
        "Use the default observable."
    )


def get_preconditioner(optimizer: Optimizer, variable: keras.Variable) -> Tensor | float:
    """What the optimizer multiplies `variable`'s gradient by, besides the rate."""
    inner = unwrap(optimizer)
    if not isinstance(inner, keras.optimizers.Adam):
        return 1.0
    *_, velocity, peak = get_adam_slots(inner, variable)
    moment = read_variable(peak if inner.amsgrad else velocity)
    count = ops.cast(ops.maximum(inner.iterations, 1), moment.dtype)
    scale = ops.sqrt(1 - inner.beta_2**count) / (ops.sqrt(moment) + inner.epsilon)
    return ops.where(moment > 0, scale, 0.0)  # a weight that never had a gradient does not move
