"""A pretrained BERT encoder in Keras' layers, and SST-2 in its tokens."""

from functools import cache
from pathlib import Path
from typing import Any

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from keras import layers, ops
from safetensors.numpy import load_file

from keras_gapctl.experiments.critical.data import (
    Data,
    pad_rows,
    read_sentences,
    split,
    split_words,
)

_REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
_HEADS, _TOKENS = 12, 20


def load_short_sentences(directory: Path | None) -> Data:
    """The sentences of up to 20 tokens, which keep a step short."""
    _, tokens, labels = _tokenize_sentences(directory)
    return split(tokens, labels)


def classifier(tokens: Any, directory: Path | None, depth: int) -> Any:
    """The first `depth` blocks, their mean over the tokens, and a new head for two classes."""
    weights = load_file(hf_hub_download(_REPOSITORY, "model.safetensors"))

    def apply_loaded(layer: keras.Layer, x: Any, *values: np.ndarray) -> Any:
        x = layer(x)
        layer.set_weights(values)
        return x

    def dense(x: Any, name: str, activation: str | None = None) -> Any:
        kernel, bias = weights[f"{name}.weight"].T, weights[f"{name}.bias"]
        return apply_loaded(layers.Dense(len(bias), activation), x, kernel, bias)

    def apply_layer_norm(x: Any, name: str) -> Any:
        values = (weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return apply_loaded(layers.LayerNormalization(epsilon=1e-12), x, *values)

    def get_embeddings(name: str) -> np.ndarray:
        return weights[f"embeddings.{name}_embeddings.weight"]

    table = get_embeddings("word")[
        _tokenize_sentences(directory)[0]
    ]  # the other rows would never get a gradient
    x = apply_loaded(layers.Embedding(*table.shape), tokens, table)
    x = apply_layer_norm(
        x + get_embeddings("position")[:_TOKENS] + get_embeddings("token_type")[0], "embeddings"
    )
    present, width = tokens > 0, table.shape[1]
    for block in (f"encoder.layer.{index}" for index in range(depth)):
        query, key, value = (
            layers.Reshape((_TOKENS, _HEADS, -1))(dense(x, f"{block}.attention.self.{part}"))
            for part in ("query", "key", "value")
        )
        scores = ops.einsum("bqhd,bkhd->bhqk", query, key) / (width / _HEADS) ** 0.5
        attention = ops.softmax(ops.where(present[:, None, None], scores, -1e9))
        mixed = layers.Reshape((_TOKENS, width))(ops.einsum("bhqk,bkhd->bqhd", attention, value))
        output = f"{block}.attention.output"
        x = apply_layer_norm(x + dense(mixed, f"{output}.dense"), output)
        hidden = dense(x, f"{block}.intermediate.dense", "gelu")
        x = apply_layer_norm(x + dense(hidden, f"{block}.output.dense"), f"{block}.output")
    return layers.Dense(2)(layers.GlobalAveragePooling1D()(x, mask=present))


@cache
def _tokenize_sentences(directory: Path | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ids in use, the sentences as indices into that list (0 pads), and their labels."""
    texts, labels = read_sentences(directory)
    vocabulary = Path(hf_hub_download(_REPOSITORY, "vocab.txt")).read_text().splitlines()
    ids = {piece: index for index, piece in enumerate(vocabulary)}

    def split_pieces(word: str, prefix: str = "") -> list[int]:
        """WordPiece: the longest known start of the word, and then the same for the rest."""
        for end in range(len(word), 0, -1):
            if prefix + word[:end] in ids:
                return [ids[prefix + word[:end]], *split_pieces(word[end:], "##")]
        return [ids["[UNK]"]] if word else []

    rows = [
        [
            ids["[CLS]"],
            *(piece for word in split_words(text) for piece in split_pieces(word)),
            ids["[SEP]"],
        ]
        for text in texts
    ]
    short = [index for index, row in enumerate(rows) if len(row) <= _TOKENS]
    used, tokens = np.unique(pad_rows([rows[i] for i in short], _TOKENS), return_inverse=True)
    return used, tokens.reshape(-1, _TOKENS).astype(np.int32), labels[short]
