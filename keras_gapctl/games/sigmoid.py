"""A model's last activation, and the logits behind a discriminator's final sigmoid."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

import keras
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.compat.models import get_all_layers
from keras_gapctl.compat.patching import wrap_method
from keras_gapctl.games.signatures import iterate_layers

if TYPE_CHECKING:
    from keras_gapctl.games.view import NetView


def find_last_activation(player: NetView, inputs: Any) -> tuple[str, bool]:
    """Its name, and whether the outputs are no more than a reshaping of its own.

    It is read from the model's layers or its program, so no weight and no sample can change it.
    """
    *_, last = None, *iterate_layers(player.model)
    is_stock, is_recurrent = type(last).__module__.startswith("keras."), hasattr(last, "cell")
    activation = getattr(getattr(last, "cell", last), "activation", None) if is_stock else None
    declared = getattr(activation, "__name__", "")
    if declared and getattr(player.model, "outputs", None):  # its layers are in a known order
        return declared, not is_recurrent
    try:
        return backend.find_last_operation(lambda: player.detached()(inputs))
    except Exception:  # a `call` that needs NumPy cannot be traced
        return declared, False


def find_logit_reader(player: NetView, inputs: Any) -> Callable[[NetView, Any], Tensor]:
    """A function `(player, inputs) -> logits` for this player's model."""
    if not ops.is_tensor(player.detached()(inputs)):
        raise ValueError(
            "A GAN's discriminator must return one tensor of logits. Pass a list of "
            "discriminators, or subclass `gapctl.Game` and say how the outputs combine."
        )
    name, is_direct = find_last_activation(player, inputs)
    if name == "softmax":
        raise ValueError(
            "The discriminator's outputs add up to 1, as a softmax's do. End it in `Dense(1)`."
        )
    if name != "sigmoid":
        return type(player).__call__
    for layer in get_all_layers(player.model) if is_direct else ():
        if getattr(layer, "activation", None) is keras.activations.sigmoid:
            with _bypassed(layer):
                if find_last_activation(player, inputs)[0] != "sigmoid":
                    return partial(_without_activation, layer)
    return _inverted


def _bypassed(layer: keras.Layer) -> AbstractContextManager:
    return wrap_method(layer, "activation", lambda _, logits: logits)


def _without_activation(layer: keras.Layer, player: NetView, inputs: Any) -> Tensor:
    # The sigmoid's own output has lost the logits wherever it is saturated.
    with _bypassed(layer):
        return player(inputs)


def _inverted(player: NetView, inputs: Any) -> Tensor:
    """For a sigmoid that is averaged, or written as a bare operation that cannot be bypassed."""
    probability = player(inputs)
    return ops.log(probability + 1e-30) - ops.log(ops.maximum(1 - probability, 1e-7))
