"""The private names of Keras' optimizers."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
from keras.optimizers import Optimizer

from keras_gapctl.compat import get_private_attribute
from keras_gapctl.compat.patching import patch_attribute

_RATE_GETTER = "_get_current_learning_rate"
# Second moments are left out: cleared without the step count, they make Adam's next step many times
# the rate. So is ScheduleFreeAdamW, whose "momentum" is a copy of the weights.
_MOMENTUM = {
    keras.optimizers.Adam: "_momentums",
    keras.optimizers.Adamax: "_m",
    keras.optimizers.Lamb: "_momentums",
    keras.optimizers.Lion: "_momentums",
    keras.optimizers.Muon: "momentums",
    keras.optimizers.Nadam: "_momentums",
    keras.optimizers.RMSprop: "_momentums",
    keras.optimizers.SGD: "momentums",
}


def get_momentum_slots(optimizer: Optimizer) -> list[keras.Variable]:
    names = [name for kind, name in _MOMENTUM.items() if isinstance(optimizer, kind)]
    slots = [get_private_attribute(optimizer, name) for name in names] if optimizer.built else []
    return [slot for slot in keras.tree.flatten(slots) if slot is not None]


def get_adam_slots(adam: Optimizer, variable: keras.Variable) -> tuple:
    """`(index, momentum, second moment, its peak or None)`."""
    index = get_private_attribute(adam, "_get_variable_index")(variable)
    peak = get_private_attribute(adam, "_velocity_hats")[index] if adam.amsgrad else None
    return (
        index,
        get_private_attribute(adam, "_momentums")[index],
        get_private_attribute(adam, "_velocities")[index],
        peak,
    )


def get_ema_pairs(optimizer: Optimizer) -> list[tuple[keras.Variable, keras.Variable]]:
    """Each `(average, weight)` of an optimizer with `use_ema`."""
    return (
        _pair_with_weights(optimizer, "_model_variables_moving_average")
        if optimizer.use_ema
        else []
    )


def get_weight_copies(optimizer: Optimizer) -> list[tuple[keras.Variable, keras.Variable]]:
    """Each `(slot, weight)` where the slot is a version of the weight itself."""
    is_free = isinstance(optimizer, keras.optimizers.ScheduleFreeAdamW)
    return get_ema_pairs(optimizer) + (
        _pair_with_weights(optimizer, "_momentums") if is_free else []
    )


def get_accumulators(optimizer: Optimizer) -> list[keras.Variable]:
    accumulates = optimizer.gradient_accumulation_steps and optimizer.built
    return get_private_attribute(optimizer, "_accumulated_gradients") if accumulates else []


def get_iteration_counter(optimizer: Optimizer) -> keras.Variable:
    """The public `iterations` counts updates, which differs when gradients are accumulated."""
    return get_private_attribute(optimizer, "_iterations")


def get_built_variables(optimizer: Optimizer) -> list[keras.Variable]:
    return get_private_attribute(optimizer, "_trainable_variables")


def get_rate_source(optimizer: Optimizer) -> Any:
    """Returns its learning rate as it was given: a variable, a schedule or a callable."""
    return get_private_attribute(optimizer, "_learning_rate")


def compute_user_rate(optimizer: Optimizer) -> Any:
    """Returns its current learning rate, also inside `override_rate`."""
    return get_private_attribute(type(optimizer), _RATE_GETTER)(optimizer)


def override_rate(optimizer: Optimizer, rate: Any) -> AbstractContextManager:
    """Within this context, updates use `rate`. The optimizer's own setting is not changed."""
    get_private_attribute(optimizer, _RATE_GETTER)
    # Replicas update in one merged call, and the first one's patch serves them all.
    is_patched = _RATE_GETTER in vars(optimizer)
    return nullcontext() if is_patched else patch_attribute(optimizer, _RATE_GETTER, lambda: rate)


def _pair_with_weights(
    optimizer: Optimizer, name: str
) -> list[tuple[keras.Variable, keras.Variable]]:
    if not optimizer.built:
        return []
    pairs = zip(get_private_attribute(optimizer, name), get_built_variables(optimizer), strict=True)
    return [pair for pair in pairs if pair[0] is not None]
