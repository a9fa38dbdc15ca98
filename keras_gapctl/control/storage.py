"""Where a model that is not an `AdversarialModel` keeps its `RunState`.

Such a model's file is loaded before any callback exists. So importing this module gives
`keras.Model` one attribute, `critical_rate_memory`, which Keras saves and loads as it does a layer.
It is in the model's state tree too, which is what Orbax saves. Nothing is written for a model
that was never controlled, and Keras alone can still read the files.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, wraps
from typing import Any

import keras
import numpy as np

from keras_gapctl.compat.models import get_seed_states
from keras_gapctl.control.state import RunState, decode_state

ATTRIBUTE = "critical_rate_memory"


class ControlStorage(keras.Layer):
    """What is saved with a model, and what is only cached with it.

    Attributes:
        state: Saved once a controller has written to it.
        arrays: Saved too, by name: variables that are bound, or loaded values that are not yet.
        is_bound: False from loading until the next `bind`.
        cache: Compiled functions that later fits may reuse. They are not saved.
    """

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name=ATTRIBUTE, dtype="float32")
        # Outside Keras' tracking. A name would be written into every model's file.
        self.__dict__.update(model=model, state=RunState(), arrays={}, cache={}, name=None)
        self.is_bound = False

    def bind(self, groups: Mapping[str, Sequence[keras.Variable]]) -> None:
        """Saves these variables from now on. A group that was loaded whole gets those values."""
        loaded = dict(self.arrays)
        self.arrays.clear()
        for group, variables in groups.items():
            named = {f"{group}/{index}": variable for index, variable in enumerate(variables)}
            self.arrays.update(named)
            fits = all(
                name in loaded and loaded[name].shape == v.shape for name, v in named.items()
            )
            # A new optimizer starts afresh, but the weight average outlives `compile`.
            if fits and (not self.is_bound or group == "average"):
                for name, variable in named.items():
                    variable.assign(np.asarray(loaded[name]))
            elif group == "average":
                for variable in variables:
                    variable.assign(np.zeros(variable.shape, variable.dtype))
        self.is_bound = True

    def save_own_variables(self, store: Any) -> None:
        if not (self.state.limiters or self.state.controllers or self.arrays):
            return
        # Keras leaves the random layers' states out of its files.
        seeds = [seed.numpy() for seed in get_seed_states(self.model)]
        store["state"] = self.state.encode(seeds=seeds, arrays=list(self.arrays))
        for index, array in enumerate(self.arrays.values()):  # a name may not suit HDF5
            store[f"array_{index}"] = array

    def load_own_variables(self, store: Any) -> None:
        loaded, extras = decode_state(store) if list(store.keys()) else (RunState(), {})
        if (state := get_run_state(self.model)) is self.state:
            state.assign(loaded)
        elif extras:  # format 2 kept a game's limiters here, apart from the rest of its state
            state.limiters = loaded.limiters
        self.arrays.clear()
        for index, name in enumerate(extras.get("arrays", ())):
            self.arrays[name] = np.array(store[f"array_{index}"])
        self.is_bound = False
        if len(seeds := get_seed_states(self.model)) == len(extras.get("seeds", ())):
            for seed, value in zip(seeds, extras.get("seeds", ()), strict=True):
                seed.assign(np.array(value).astype(seed.dtype))

    def __dir__(self) -> list[str]:
        return []  # or Keras would walk from here back into the model


def get_storage(model: keras.Model) -> ControlStorage:
    return getattr(model, ATTRIBUTE)


def get_run_state(model: keras.Model) -> RunState:
    """An `AdversarialModel` has its own."""
    state = getattr(model, "run_state", None)
    return state if isinstance(state, RunState) else get_storage(model).state


def get_cached(model: keras.Model, name: str, key: Any, create: Callable[[], Any]) -> Any:
    """Returns `create()`, which is reused until `key` or the trainable weights change."""
    cache = get_storage(model).cache
    if name not in cache or cache[name][1:] != (key, *map(id, model.trainable_weights)):
        cache[name] = create(), key, *map(id, model.trainable_weights)
    return cache[name][0]


@wraps(_get_tree := keras.Model.get_state_tree)
def _get_state_tree(model: keras.Model, *args: Any, **kwargs: Any) -> dict[str, Any]:
    tree, store = _get_tree(model, *args, **kwargs), dict[str, Any]()
    get_storage(model).save_own_variables(store)
    if store:  # Keras skips a path that names no variable
        tree["non_trainable_variables"][ATTRIBUTE] = {k: np.array(x) for k, x in store.items()}
    return tree


@wraps(_set_tree := keras.Model.set_state_tree)
def _set_state_tree(model: keras.Model, state_tree: dict[str, Any]) -> None:
    _set_tree(model, state_tree)
    if "non_trainable_variables" in state_tree:
        get_storage(model).load_own_variables(
            state_tree["non_trainable_variables"].get(ATTRIBUTE, {})
        )


keras.Model.critical_rate_memory = cached_property(ControlStorage)
keras.Model.critical_rate_memory.__set_name__(keras.Model, ATTRIBUTE)
keras.Model.get_state_tree, keras.Model.set_state_tree = _get_state_tree, _set_state_tree
