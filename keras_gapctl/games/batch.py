"""A game's input for one step: the data and reproducible random numbers."""

import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor


class Key(NamedTuple):
    """Identifies a random stream. Seeds are stateless, so one sample affects no other."""

    counter: Tensor
    purpose: str

    @classmethod
    def fixed(cls, purpose: str) -> "Key":
        return cls(ops.convert_to_tensor(0, backend.SEED_DTYPE), purpose)

    def seed(self, name: str) -> Tensor:
        salt = zlib.crc32(f"{self.purpose}/{name}".encode()) >> 2
        return ops.stack([self.counter, ops.convert_to_tensor(salt, backend.SEED_DTYPE)])


class Batch:
    """One minibatch.

    Attributes:
        x, y: The data as given to `fit`; `y` is None without labels.
        size: The number of samples.
        augmentation: The strength of augmentation, from 0 to 1. None in `evaluate`.
        metrics: What the game has logged.
    """

    def __init__(self, data: Any, key: Key, augmentation: Tensor | None = None) -> None:
        self.x, self.y = data[0], data[1] if len(data) > 1 else None
        self.size: int = keras.tree.flatten(self.x)[0].shape[0]
        self.key, self.augmentation = key, augmentation
        self.metrics: dict[str, Tensor] = {}
        self._cache: dict[Hashable, Any] = {}

    def normal(self, shape: Sequence[int] = (), name: str = "noise") -> Tensor:
        """Samples standard normal numbers, which are the same for a `name` within a step.

        Returns:
            A tensor of shape `(size, *shape)`.
        """
        return self._sample(backend.normal, shape, f"normal/{name}")

    def uniform(self, shape: Sequence[int] = (), name: str = "noise") -> Tensor:
        """Like `normal`, but uniform in [0, 1)."""
        return self._sample(backend.uniform, shape, f"uniform/{name}")

    def log(self, name: str, value: Tensor) -> None:
        """Logs the mean of `value` under `name`, also in the dashboard. It is part of no loss."""
        self.metrics[name] = ops.mean(ops.cast(value, "float32"))

    def memoize(self, name: Hashable, create: Callable[[], Any]) -> Any:
        """Returns one object per `name`, since a generator caches outputs by input identity."""
        if name not in self._cache:
            self._cache[name] = create()
        return self._cache[name]

    def _sample(self, sampler: Callable, shape: Sequence[int], name: str) -> Tensor:
        def create() -> Tensor:
            return ops.cast(
                sampler((self.size, *shape), self.key.seed(name)), keras.config.floatx()
            )

        return self.memoize((name, *shape), create)
