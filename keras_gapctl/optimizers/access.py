"""Reading and setting an optimizer's rate, momentum and slots."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import keras
import numpy as np
from keras import ops
from keras.optimizers import Optimizer

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.compat import optimizers as internals
from keras_gapctl.compat.models import deduplicate
from keras_gapctl.compat.patching import patch_attribute

_MOMENTUM_ATTRIBUTES = "momentum", "beta_1", "adam_beta_1"


def unwrap(optimizer: Optimizer) -> Optimizer:
    """Returns the optimizer that holds the slots, under whatever name a wrapper keeps it."""
    while len(inner := _get_wrapped(optimizer)) == 1:
        optimizer = inner[0]
    return optimizer


def get_rate_owner(optimizer: Optimizer) -> Optimizer:
    """A wrapper either delegates `learning_rate`, or has a rate of its own that it passes on."""
    delegates = type(optimizer).learning_rate is not Optimizer.learning_rate
    return unwrap(optimizer) if delegates else optimizer


def get_optimizer_variables(optimizer: Optimizer) -> list[keras.Variable]:
    return deduplicate([*optimizer.variables, *unwrap(optimizer).variables])


def get_iteration(optimizer: Optimizer) -> int:
    """Returns the step that Keras gives a schedule, which counts every accumulated batch."""
    return int(backend.read_to_host(internals.get_iteration_counter(unwrap(optimizer))))


def read_rate(optimizer: Optimizer) -> Tensor:
    """Returns the user's current rate as a tensor. For a `MultiOptimizer` it is the highest."""
    if parts := getattr(unwrap(optimizer), "optimizers", None):
        return ops.max(ops.stack(list(map(read_rate, parts))))
    rate = ops.cast(internals.compute_user_rate(get_rate_owner(optimizer)), keras.config.floatx())
    return ops.reshape(rate, ())


def get_rate(optimizer: Optimizer) -> float:
    """Reads an optimizer's learning rate, also through a wrapper such as `LossScaleOptimizer`.

    Args:
        optimizer: A Keras optimizer.

    Returns:
        The rate that the user set, or the current value of its schedule. A controller does not
        change it: the applied rate is in the logs.
    """
    return float(read_rate(optimizer))


def set_rate(optimizer: Optimizer, rate: float) -> None:
    """Sets an optimizer's learning rate, also through a wrapper such as `LossScaleOptimizer`.

    Args:
        optimizer: A Keras optimizer without a schedule.
        rate: The new learning rate.
    """
    for owner in deduplicate([get_rate_owner(optimizer), unwrap(optimizer)]):
        owner.learning_rate = rate


def check_controllable(optimizer: Optimizer, name: str) -> None:
    inner = unwrap(optimizer)
    if hasattr(inner, "optimizers") or _get_wrapped(inner):
        raise ValueError(f"`{name}` has several rates. Give each player one plain optimizer.")
    if isinstance(inner, keras.optimizers.Ftrl):
        raise ValueError(
            f"`{name}` is Ftrl, whose rate scales the weights themselves and not their updates, so "
            "it cannot be changed during a run. Use Adagrad, or leave the controller out."
        )
    with internals.override_rate(inner, sentinel := object()):
        if inner.learning_rate is not sentinel:
            raise ValueError(
                f"`{name}` overrides the `learning_rate` property, so its rate cannot be "
                "controlled. Pass the rate or its schedule to `Optimizer.__init__` instead."
            )


def reset_slots(optimizer: Optimizer, accumulators: bool = False) -> None:
    """Zeroes an optimizer's momentum. Second moments, averages and the step count are kept.

    Args:
        optimizer: A built-in Keras optimizer, or a wrapper of one.
        accumulators: Whether to zero accumulated gradients too.
    """
    for slot in _get_transient_slots(unwrap(optimizer), accumulators):
        slot.assign(np.zeros(tuple(slot.shape), slot.dtype))


def initialize_weight_copies(optimizer: Optimizer) -> None:
    """Before an optimizer's first update, sets its own copies of the weights to the weights."""
    inner = unwrap(optimizer)
    for part in getattr(inner, "optimizers", [inner]):
        if (copies := internals.get_weight_copies(part)) and not get_iteration(part):
            for copy, weight in copies:
                copy.assign(weight.numpy())


def get_momentum_settings(optimizer: Optimizer) -> dict[str, float]:
    """Returns them by attribute. ScheduleFreeAdamW's `beta_1` mixes weights, and is not one."""
    inner = unwrap(optimizer)
    if isinstance(inner, keras.optimizers.ScheduleFreeAdamW):
        return {}
    return {name: getattr(inner, name) for name in _MOMENTUM_ATTRIBUTES if hasattr(inner, name)}


@contextmanager
def limit_momentum(optimizers: Iterable[Optimizer], limit: float | None) -> Iterator[None]:
    """Updates that are traced or run within this context have no more momentum than `limit`."""
    with ExitStack() as stack:
        for optimizer in optimizers:
            for name, momentum in get_momentum_settings(optimizer).items():
                if limit is not None and momentum > limit:
                    stack.enter_context(patch_attribute(unwrap(optimizer), name, limit))
        yield


def get_persistent_slots(optimizer: Optimizer) -> list[keras.Variable]:
    """Returns the float state, except for the rate and for what `reset_slots` clears."""
    inner = unwrap(optimizer)
    skipped = set(map(id, [internals.get_rate_source(inner), *_get_transient_slots(inner, True)]))
    # Adafactor's int32 placeholders live on the host, where XLA on a GPU cannot read them.
    return [slot for slot in inner.variables if "float" in slot.dtype and id(slot) not in skipped]


def build_optimizer(optimizer: Optimizer, variables: Sequence[keras.Variable], name: str) -> None:
    """Builds it now, because an unbuilt optimizer silently ignores the state loaded into it."""
    for part in optimizer, unwrap(optimizer):
        if not part.built:
            part.build(list(variables))
    if not set(map(id, variables)) <= set(
        map(id, internals.get_built_variables(unwrap(optimizer)))
    ):
        raise ValueError(
            f"`{name}` was built for other weights than the ones now trainable. "
            "Call `compile` again with a new optimizer."
        )


def finalize_weights(optimizer: Optimizer) -> None:
    """Ends a fit as Keras does: with `use_ema`, the weights become their average."""
    inner = unwrap(optimizer)
    inner.finalize_variable_values(internals.get_built_variables(inner))


def _get_wrapped(optimizer: Optimizer) -> list[Optimizer]:
    return deduplicate(value for value in vars(optimizer).values() if isinstance(value, Optimizer))


def _get_transient_slots(inner: Optimizer, accumulators: bool) -> list[keras.Variable]:
    slots = [*internals.get_momentum_slots(inner), *getattr(inner, "previous_steps", [])]
    return [*slots, *internals.get_accumulators(inner)] if accumulators else slots
