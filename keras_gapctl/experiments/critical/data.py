"""The data of the critical-rate benchmarks."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_diabetes

from keras_gapctl import streams

Pair = tuple[np.ndarray, np.ndarray]

WORDS, CHARACTERS = 4000, 96
_SCORED_ROWS = 4000


class Data(NamedTuple):
    train: Pair
    validation: Pair
    test: Pair

    def map(self, change: Callable[[np.ndarray, np.ndarray], Pair]) -> "Data":
        return Data(*(change(*pair) for pair in self))


def split(x: np.ndarray, y: np.ndarray) -> Data:
    """A seeded shuffle, of which two equal parts are held out."""
    order, held_count = np.random.default_rng(0).permutation(len(x)), min(len(x) // 6, _SCORED_ROWS)
    parts = order[2 * held_count :], order[:held_count], order[held_count : 2 * held_count]
    return Data(*((x[rows], y[rows]) for rows in parts))


def load_images(name: str, halve: bool = True) -> Data:
    """Labelled images in [0, 1]. `halve` averages them down to half their height and width."""
    pixels, labels = streams.load(name, "train").take(slice(None))
    if labels is None or pixels.ndim < 3:
        raise ValueError(f"{name!r} must hold labelled images, such as mnist or cifar10.")
    pixels = (pixels.reshape(*pixels.shape[:3], -1) + 1) / 2
    if halve:
        count, height, width, _ = pixels.shape
        pixels = pixels.reshape(count, height // 2, 2, width // 2, 2, -1).mean((2, 4))
    return split(pixels, labels.astype(np.int32))


def load_diabetes_data() -> Data:
    x, y = load_diabetes(return_X_y=True)
    return split((x / x.std(0)).astype("float32"), y[:, None].astype("float32"))


def generate_synthetic(target: Callable[[np.ndarray, np.random.Generator], np.ndarray]) -> Data:
    """Ten normal inputs. `target` draws from a smooth signal of them, with unit variance."""
    random = np.random.default_rng(0)
    x = random.normal(size=(24000, 10))
    signal = x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 2] * x[:, 3] / 2 + np.abs(x[:, 4])
    y = target((signal - signal.mean()) / signal.std(), random)
    return split(x.astype("float32"), y[:, None].astype("float32"))


def read_sentences(directory: Path | None) -> tuple[list[str], np.ndarray]:
    """SST-2's sentences and labels, from the lines "sentence<tab>label" of its two files."""
    if directory is None:
        raise ValueError("This job needs `--sst2`, a directory with SST-2's train.tsv and dev.tsv.")
    text = "".join((directory / f"{part}.tsv").read_text() for part in ("train", "dev"))
    texts, labels = zip(*(line.rsplit("\t", 1) for line in text.splitlines()), strict=True)
    return list(texts), np.array(labels, np.int32)


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+|\S", text.lower())


def pad_rows(rows: list[list[int]], length: int) -> np.ndarray:
    return np.array([(row + [0] * length)[:length] for row in rows], np.int32)


def load_bags_of_words(directory: Path | None) -> Data:
    texts, labels = read_sentences(directory)
    common = Counter(word for text in texts for word in split_words(text)).most_common(WORDS - 1)
    ids = {word: index for index, (word, _) in enumerate(common, 1)}
    rows = [[ids[word] for word in split_words(text) if word in ids] for text in texts]
    return split(pad_rows(rows, 32), labels)


def load_next_characters(directory: Path | None, length: int = 16) -> Data:
    text = " ".join(read_sentences(directory)[0]).encode("ascii", "ignore")
    codes = np.frombuffer(text, np.uint8).astype(np.int32) - ord(" ")
    rows = codes[: len(codes) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    return split(rows[:, :-1], rows[:, 1:])
