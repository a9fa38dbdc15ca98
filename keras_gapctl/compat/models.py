"""The private names of Keras' models, callbacks and data adapters."""

import io
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import keras

from keras_gapctl.compat import get_private_attribute, import_internal
from keras_gapctl.compat.patching import wrap_method


def get_all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns `model` and every layer inside it."""
    return get_private_attribute(model, "_flatten_layers")()


def deduplicate(items: Iterable[Any]) -> list[Any]:
    """Keeps the order. Variables compare by value, so a set cannot do it."""
    return list({id(item): item for item in items}.values())


def get_state_variables(models: Iterable[keras.Layer]) -> list[keras.Variable]:
    """Returns the weights, and the states of stateful recurrent layers, which no model lists."""
    found = []
    for model in models:
        stateful = (layer for layer in get_all_layers(model) if getattr(layer, "stateful", False))
        found += [
            *model.weights,
            *keras.tree.flatten([getattr(one, "states", ()) for one in stateful]),
        ]
    return deduplicate(one for one in found if isinstance(one, keras.Variable))


def get_seed_states(model: keras.Layer) -> list[keras.Variable]:
    """Returns the seed states of random layers such as dropout, in their saved order."""
    return [
        one.state
        for layer in get_all_layers(model)
        for one in get_private_attribute(layer, "_seed_generators")
    ]


def draw_seed(seed: Any) -> Any:
    """Returns the next seed of a `SeedGenerator`, of the global one for None, or an integer's."""
    return import_internal("keras.src.random.seed_generator", "draw_seed")(seed)


def get_random_module() -> Any:
    """Returns the module from which `keras.random` and random layers take their samplers."""
    return import_internal("keras.src.backend", "random")


def get_global_seed_state() -> keras.Variable:
    """Unseeded `keras.random` calls draw from it, and no model tracks it."""
    return import_internal("keras.src.random.seed_generator", "global_seed_generator")().state


@cache
def get_isolated_seed_generator() -> keras.random.SeedGenerator:
    """Replaces Keras' global one, which differs by thread and with each new seed."""
    return keras.random.SeedGenerator(0, name="unseeded_draws")


def isolate_global_seed() -> AbstractContextManager:
    """Within this context, unseeded `keras.random` calls use the isolated seed generator."""
    module = import_internal("keras.src.random", "seed_generator")
    get_private_attribute(module, "global_seed_generator")
    return wrap_method(module, "global_seed_generator", lambda _: get_isolated_seed_generator())


def before_epoch_end(model: keras.Model, hook: Callable[[dict, Callable], dict]) -> None:
    """Routes the epoch's last logs through `hook(logs, finalize)`, which returns the epoch's logs.

    `fit` calls it after the last step, before validation and every `on_epoch_end`. It is removed
    at its first call, which `evaluate` also makes.
    """
    name = "_get_metrics_result_or_logs"
    original = partial(get_private_attribute(type(model), name), model)

    def call_once(logs: dict) -> dict:
        del vars(model)[name]
        return hook(logs, original)

    vars(model)[name] = call_once


def supports_jit(model: keras.Layer) -> bool:
    """Keras' own test, which also rules XLA out under op determinism and on an Apple GPU."""
    return import_internal("keras.src.trainers.trainer", "model_supports_jit")(model)


def serialize_weights(model: keras.Model) -> bytes:
    """Returns the contents of a `.weights.h5` file. HDF5 can crash on a full disk."""
    store_class, buffer = import_internal("keras.src.saving.saving_lib", "H5IOStore"), io.BytesIO()
    get_private_attribute(store_class, "_get_h5_file")
    with wrap_method(store_class, "_get_h5_file", lambda open_file, x, *_: open_file(x, buffer)):
        model.save_weights("buffer.weights.h5")
    return buffer.getvalue()


def get_layer_ops_module() -> Any:
    """Returns the module from which built-in layers take their operations."""
    return import_internal("keras.src", "ops")


def build_on_batch(model: keras.Model, batch: Any) -> None:
    get_private_attribute(model, "_symbolic_build")(data_batch=batch)


def get_loss_tracker(model: keras.Model) -> keras.metrics.Metric:
    return get_private_attribute(model, "_loss_tracker")


def pop_restored_epoch(model: keras.Model) -> int | None:
    """Returns and clears the epoch that `BackupAndRestore` has set on the model."""
    epoch, model._initial_epoch = get_private_attribute(model, "_initial_epoch"), None
    return epoch


def overrides_hook(callback: keras.callbacks.Callback, hook: str) -> bool:
    get_private_attribute(getattr(keras.callbacks.Callback, hook), "_is_default")
    return not getattr(getattr(callback, hook), "_is_default", False)


def get_data_adapter(x: Any, y: Any, shuffle: bool) -> Any:
    return import_internal("keras.src.trainers.data_adapters", "get_data_adapter")(
        x, y, shuffle=shuffle
    )


def is_partial_execution(stack: Any) -> bool:
    """On JAX, an epoch's last batches come as a list if they do not fill an execution."""
    module = "keras.src.trainers.data_adapters.data_adapter_utils"
    return isinstance(stack, import_internal(module, "PartialBatchList"))


def assign_unchecked(variable: keras.Variable, value: Any) -> None:
    """On JAX, `assign` costs more than a small net's step, and fails once `fit` has begun."""
    get_private_attribute(variable, "_direct_assign")(value)


def read_unchecked(variables: Iterable[keras.Variable]) -> list[Any]:
    """Returns their values, whatever scope is open. `value` takes several times as long."""
    return [get_private_attribute(variable, "_value") for variable in variables]


def clear_fit_state(model: keras.Model) -> None:
    """Stops JAX's `fit` from writing back the state that it last saw."""
    get_private_attribute(model, "_jax_state_synced")
    model._jax_state, model._jax_state_synced = None, True
