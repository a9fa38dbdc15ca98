"""Batches for `fit` and `evaluate`, from any kind of data and from any position in a run."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_gapctl.compat.models import get_data_adapter
from keras_gapctl.games.data import as_batch, get_batch_size, take_rows
from keras_gapctl.streams.stream import Stream
from keras_gapctl.utils.validation import check_count, check_range

_SAMPLE_ROWS = 64
_EMPTY = "The data set is empty. Check its path and any filter, and that it holds a full batch."


class DataAdapter(ABC):
    """Endless batches, in passes over the data.

    Attributes:
        length: Batches in a pass, if known.
        seeks: Whether it can start anywhere.
        example: The first batch. Looking at it uses nothing up.
    """

    length: int | None = None
    is_seekable = True
    example: Any

    @abstractmethod
    def batches(self, position: int, step: int, restored: bool) -> Iterator[Any]:
        """Batches from `position` in this fit, when the model is at `step`. None ends a pass."""

    def before(self, position: int, step: int) -> Any:
        """The batch before those, once they have begun. None if it cannot be had."""
        return next(self.batches(position - 1, step - 1, False))

    def sample_batch(self) -> Any:
        """A batch from all over the data, if that can be had."""
        return self.example

    def count_new_rows(self, position: int, batch: Any) -> int:
        """How many of a batch's rows are new in its pass."""
        return get_batch_size(batch)

    def phase(self, step: int) -> int | None:
        return None


def prefetch(batches: Iterator[Any], count: int) -> Iterator[Any]:
    """The same batches, each next `count` of them gathered while an accelerator is at work."""

    def gather() -> list[Any]:
        return list(itertools.islice(batches, count))

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(gather)
        while ready := coming.result():
            coming = pool.submit(gather)
            yield from ready


class ArrayAdapter(DataAdapter):
    length: int

    def __init__(self, x: Any, y: Any, size: int, shuffle: bool, seed: int) -> None:
        check_count("batch_size", size)
        # Converted batch by batch, so that a memory-mapped array is never copied whole.
        self._data = keras.tree.map_structure(np.asarray, (x,) if y is None else (x, y))
        counts = {len(part) for part in keras.tree.flatten(self._data)}
        if len(counts) > 1:
            raise ValueError(f"All arrays must have as many samples. They have {sorted(counts)}.")
        self._count, self._size, self._shuffle, self._seed = counts.pop(), size, shuffle, seed
        if not self._count:
            raise ValueError(_EMPTY)
        self.length = -(-self._count // size)
        self.example = as_batch(take_rows(self._data, slice(size)))

    def batches(self, position: int, step: int, restored: bool) -> Iterator[Any]:
        first = position % self.length
        # A pass is shuffled by the step at which it began, so a resumed run repeats it.
        for began in itertools.count(step - first, self.length):
            order = np.arange(self._count)
            if self._shuffle:
                np.random.default_rng([self._seed, abs(began)]).shuffle(order)
            if self._count > self._size:  # a net may accept no other size than the chosen one
                order = np.resize(order, self.length * self._size)
            for start in range(first * self._size, self._count, self._size):
                yield as_batch(take_rows(self._data, order[start : start + self._size]))
            first = 0

    def sample_batch(self) -> Any:
        rows = np.random.default_rng(0).choice(self._count, min(self._count, _SAMPLE_ROWS), False)
        return as_batch(take_rows(self._data, rows))

    def count_new_rows(self, position: int, batch: Any) -> int:
        return min(self._count - position % self.length * self._size, self._size)


class StreamAdapter(DataAdapter):
    def __init__(self, stream: Stream) -> None:
        self._stream, self._offset = stream, 0
        self.example = as_batch(stream.batch(stream.start_step or 0))

    def batches(self, position: int, step: int, restored: bool) -> Iterator[Any]:
        if self._stream.start_step is not None:
            self._offset = self._stream.start_step - step + (position if restored else 0)
        return (as_batch(self._stream.batch(at)) for at in itertools.count(step + self._offset))

    def before(self, position: int, step: int) -> Any:
        return as_batch(self._stream.batch(at)) if (at := step + self._offset - 1) >= 0 else None

    def phase(self, step: int) -> int | None:
        return self._stream.phase(step + self._offset)


class IterableAdapter(DataAdapter):
    """A `tf.data.Dataset`, `PyDataset`, torch loader or generator, read by Keras' own adapters."""

    is_seekable = False

    def __init__(self, x: Any, y: Any, shuffle: bool) -> None:
        if isinstance(x, keras.utils.PyDataset) and x.num_batches == 0:
            raise ValueError(_EMPTY)
        self._adapter = get_data_adapter(x, y, shuffle and isinstance(x, keras.utils.PyDataset))
        self._one_pass = self._adapter.get_numpy_iterator
        if _is_dense_tf_dataset(x):
            self._one_pass = partial(_pass_over, x)
        self._repeats = not isinstance(x, Iterator)
        self.length = self._adapter.num_batches
        self._passes, self._last_skipped = self._read(), None
        self.example = next(self._passes, None)
        if self.example is None:
            raise ValueError(_EMPTY)

    def batches(self, position: int, step: int, restored: bool) -> Iterator[Any]:
        # These cannot seek. After a restored backup, read up to where the run stopped.
        skipped = (position % self.length if self.length else position) if restored else 0
        batches = itertools.chain([self.example], self._passes)
        for batch in itertools.islice((one for one in batches if one is not None), skipped):
            self._last_skipped = batch
        return batches

    def before(self, position: int, step: int) -> Any:
        return self._last_skipped

    def _read(self) -> Iterator[Any]:
        while True:
            self._adapter.on_epoch_begin()
            empty = True
            try:
                for batch in self._one_pass():
                    empty = False
                    yield as_batch(batch)
            finally:
                self._adapter.on_epoch_end()
            if self.length is None:
                yield None
            if empty or not self._repeats:
                return


def create_data_adapter(x: Any, y: Any, size: int | None, shuffle: bool, seed: int) -> DataAdapter:
    if x is None:
        raise ValueError("No data was given. Pass an array, a dataset or a stream as `x`.")
    if isinstance(x, Stream):
        return StreamAdapter(x)
    if _is_arrays(x):
        return ArrayAdapter(x, y, 32 if size is None else size, bool(shuffle), seed)
    adapter = IterableAdapter(x, y, bool(shuffle))
    if any(not part.ndim for part in keras.tree.flatten(adapter.example)):
        raise ValueError("The data set yields single samples. Batch it: `dataset.batch(64)`.")
    if not get_batch_size(adapter.example):
        raise ValueError(_EMPTY)
    return adapter


def split_validation(x: Any, y: Any, share: float) -> tuple[Any, ...]:
    """`(x, y)` without its last `share`, and that share."""
    check_range("validation_split", share, 0, 1)
    if not _is_arrays(x):
        raise ValueError("`validation_split` needs arrays. Pass `validation_data` instead.")
    data = keras.tree.map_structure(np.asarray, (x,) if y is None else (x, y))
    at = int(get_batch_size(data) * (1 - share))
    return tuple((*take_rows(data, rows), None)[:2] for rows in (slice(at), slice(at, None)))


def _is_dense_tf_dataset(x: Any) -> bool:
    specs = keras.tree.flatten(x.element_spec) if hasattr(x, "as_numpy_iterator") else [None]
    return all(type(spec).__name__ == "TensorSpec" for spec in specs)


def _pass_over(dataset: Any) -> Iterator[Any]:
    """A thread frees the iterator, which may wait for its tuner as long as the pass took."""
    held = [dataset.as_numpy_iterator()]
    yield from held[0]
    threading.Thread(target=held.clear).start()


def _is_arrays(x: Any) -> bool:
    return all(hasattr(part, "__array__") for part in keras.tree.flatten(x))
