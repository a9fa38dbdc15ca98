"""Everything that is measured at the end of an interval, as one program for the device."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gapctl import games
from keras_gapctl.backend import Tensor
from keras_gapctl.games.augment import is_adaptive_augmentation
from keras_gapctl.games.data import as_batch, get_batch_size, take_rows
from keras_gapctl.games.evaluator import LossEvaluator, create_replica_batch
from keras_gapctl.measurement import diversity
from keras_gapctl.measurement.probe import Probe, compute_baseline, compute_best_response


def select_batches(latest: Any, last_two: Sequence[Any], size: int) -> tuple[Any, Any]:
    """Returns the batches to fit on and to score on.

    Both have the usual size: a net may accept no other, and the probe is compiled once.
    """
    if len(last_two) == 2:
        parts = [(one, np.arange(get_batch_size(one))) for one in map(as_batch, last_two)]
    else:
        count = get_batch_size(batch := as_batch(latest))
        parts = [(batch, np.arange(max(count // 2, 1))), (batch, np.arange(count // 2, count))]
    fit, score = (take_rows(one, np.resize(rows, size)) for one, rows in parts)
    return fit, score


def compute_measurements(
    evaluator: LossEvaluator,
    probe: Probe,
    fit: Any,
    score: Any,
    counter: Tensor,
    step_sizes: Tensor,
) -> dict[str, Any]:
    fit, score = (
        create_replica_batch(fit, counter, "fit"),
        create_replica_batch(score, counter, "score"),
    )
    baseline = compute_baseline(evaluator, probe, fit, score)
    results = {
        "payoff": (baseline.on_fit + baseline.on_score) / 2,
        "payoff_noise": ops.abs(baseline.on_fit - baseline.on_score) / math.sqrt(2),
        "players": [
            compute_best_response(
                evaluator, net, probe, fit, score, baseline, step_sizes[n]
            )._asdict()
            | {"variable_norms": ops.stack(baseline.norms[net])}
            for n, net in enumerate(evaluator.nets)
        ],
    }
    return results | evaluator.call_game(partial(_measure_samples, evaluator.game), score, {})


def compute_gap(results: dict[str, Any], game: games.Game) -> float:
    # A saturated discriminator leaves both regrets at zero. The game's value still bounds the
    # true best responses: max f ≥ value ≥ min f.
    (down, up), payoff = (side["regret"] for side in results["players"]), results["payoff"]
    bounds = [] if game.value is None else [game.value]
    return max([payoff + up, *bounds]) - min([payoff - down, *bounds])


def _measure_samples(game: games.Game, generator: Any, discriminator: Any, batch: Any) -> dict:
    results, samples = {}, game.samples(generator, discriminator, batch)
    if samples is not None and samples[0].shape[0] > 1:
        results["spacings"] = ops.stack(list(map(diversity.compute_spacing, samples)))
    for name in "discriminator_penalty", "supervised_loss":
        if (terms := getattr(game, name)(generator, discriminator, batch)) is not None:
            results[name] = sum(keras.tree.flatten(terms))
    if isinstance(game, games.GanGame) and is_adaptive_augmentation(game.augment):
        results["separation"] = game.separation(generator, discriminator, batch)
    return results
