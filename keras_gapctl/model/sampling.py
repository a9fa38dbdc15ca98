"""Sampling from a trained generator."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.games.batch import Key
from keras_gapctl.games.data import take_rows
from keras_gapctl.games.input_mapping import create_generator_inputs, get_generator_inputs
from keras_gapctl.games.signatures import Arguments
from keras_gapctl.games.view import NetView, PlayerEvaluation
from keras_gapctl.measurement.meter import IntervalMeter
from keras_gapctl.utils.validation import check_count

_DEFAULT_BATCH_SIZE = 256


def generate(meter: IntervalMeter, count: int, conditions: Any, seed: int, net: Any = None) -> Any:
    """Samples at the generator's current weights, in batches of the size that it trained on."""
    check_count("count", count)
    player = meter.evaluator.generator
    generator = player.get_model(net)
    specs = get_generator_inputs(generator)
    if not isinstance(conditions, Mapping):
        conditions = {} if conditions is None else {specs[-1].name: conditions}
    conditions = {name: np.asarray(field) for name, field in conditions.items()}
    if unknown := set(conditions) - {spec.name for spec in specs}:
        raise ValueError(f"The generator takes {[i.name for i in specs]}, not {min(unknown)!r}.")
    if any(len(field) != count for field in conditions.values()):
        raise ValueError(f"Each condition needs one row for each of the {count} samples.")
    random = np.random.default_rng(seed)
    inputs = create_generator_inputs(
        generator, conditions, lambda shape, _: random.standard_normal((count, *shape), np.float32)
    )
    repack = type(inputs) if isinstance(inputs, Arguments) else lambda parts: parts

    def sample(inputs: Any, counter: Tensor) -> Any:
        # A layer that is random even in inference follows the seed too.
        evaluation = PlayerEvaluation(player, {}, Key(counter, "generate"), False)
        return NetView(evaluation, generator)(repack(inputs))

    size = specs[0].shape[0] or meter.state.batch_size or min(count, _DEFAULT_BATCH_SIZE)
    rows = np.resize(np.arange(count), (-(-count // size), size))
    counters = random.integers(2**30, size=len(rows)).astype(backend.SEED_DTYPE)
    arrays = list(inputs) if isinstance(inputs, Arguments) else inputs
    run = meter.compiler.get_inference_function(f"generate {net}", sample)
    chunks = [run(take_rows(arrays, r), np.array(c)) for r, c in zip(rows, counters, strict=True)]
    return keras.tree.map_structure(
        lambda *parts: np.concatenate(parts)[:count].astype(keras.config.floatx()),
        *backend.fetch(chunks),
    )
