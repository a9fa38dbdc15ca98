"""An exponential moving average of the generator's weights."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import keras
import numpy as np
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.backend.compiler import Compiler
from keras_gapctl.control.state import RunState


class WeightAverage(keras.Layer):
    """Holds the average during training. Between fits it is swapped with the live weights.

    Its bookkeeping is in weights too, so that `set_weights` always leaves it consistent.

    Args:
        period: The steps from one update of the average to the next.
    """

    def __init__(self, weights: Sequence[keras.Variable], state: RunState, period: int) -> None:
        super().__init__(name="average", dtype="float32")
        floats = [weight for weight in weights if "float" in weight.dtype]
        self._get_originals = lambda: floats  # hidden from Keras' tracking: the generator owns them
        self._state, self._period = state, period
        self._copies = [
            self.add_weight(w.shape, "zeros", dtype=w.dtype, trainable=False) for w in floats
        ]
        self._updated_at, self._swap_checksum = (
            self.add_weight((), "zeros", dtype=backend.SEED_DTYPE, trainable=False)
            for _ in range(2)
        )
        self.built = True

    def update(self, compiler: Compiler, horizon: float) -> None:
        """Mixes in the current weights. A `horizon` of 0 steps drops the average."""
        if horizon <= 0:
            backend.write_variable(self._updated_at, 0)
            return
        share = np.array(-math.expm1(-self._period / horizon), np.float32)
        mix = compiler.get_function("average", self._mix, self.weights)
        mix(share, np.array(self._state.step, backend.SEED_DTYPE))

    def mark_current(self) -> None:
        """Counts an average that was restored from an earlier step as that of the current one."""
        if int(backend.read_to_host(self._updated_at)):
            self._updated_at.assign(self._state.step)

    def copy_from(self, pairs: Sequence[tuple[keras.Variable, keras.Variable]]) -> None:
        """Replaces ours with an optimizer's own `(average, weight)` pairs."""
        if not self._swap_checksum.numpy():
            averages = {id(weight): average for average, weight in pairs}
            for copy, original in zip(self._copies, self._get_originals(), strict=True):
                copy.assign(averages.get(id(original), original).numpy())
            self._updated_at.assign(self._state.step)

    def resume_training(self) -> None:
        if self._swap_checksum.numpy() and not self._is_recent():
            self.mark_current()
        self._restore_weights()

    def swap_in(self) -> bool:
        """Puts the average into the generator, if there is a recent one. Returns whether it did."""
        if self._swap_checksum.numpy() or not self._is_recent():
            return False
        self._swap()
        self._swap_checksum.assign(self._compute_checksum())
        return True

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        was_swapped = self.swap_in()
        try:
            yield
        finally:
            if was_swapped:
                self._restore_weights()

    def _restore_weights(self) -> None:
        """Gives the generator its live weights back, unless the user has replaced its weights."""
        if checksum := self._swap_checksum.numpy():
            if checksum == self._compute_checksum():
                self._swap()
            else:
                self._updated_at.assign(0)
            self._swap_checksum.assign(0)

    def _is_recent(self) -> bool:
        updated_at = int(backend.read_to_host(self._updated_at))
        return updated_at > 0 and 0 <= self._state.step - updated_at <= self._period

    def _mix(self, share: Tensor, step: Tensor) -> dict:
        last = backend.read_variable(self._updated_at)
        is_recent = (last > 0) & (last <= step) & (step <= last + 2 * self._period)
        for copy, original in zip(self._copies, self._get_originals(), strict=True):
            mixed = copy + ops.cast(share, copy.dtype) * (original - copy)
            copy.assign(ops.where(is_recent, mixed, backend.read_variable(original)))
        self._updated_at.assign(step)
        return {}

    def _swap(self) -> None:
        for copy, original in zip(self._copies, self._get_originals(), strict=True):
            value = original.numpy()
            original.assign(copy.numpy())
            copy.assign(value)

    def _compute_checksum(self) -> int:
        checksum = 0
        for original in self._get_originals():
            checksum = zlib.crc32(original.numpy().tobytes(), checksum)
        return checksum >> 1 | 1
