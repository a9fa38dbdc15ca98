"""Optax's optimizers that need no tuned rate, on a job's own net, batches and steps."""

from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
import optax

from keras_gapctl.experiments.critical.benchmark import WARMUP_DIVISOR
from keras_gapctl.experiments.critical.harness import Harness, RunResult, build_warmup_cosine

_STATISTICS_BATCHES = 50


def build_optimizer(name: str, updates: int) -> Any:
    """Optax's defaults. All get the tuned schedule's warmup, and its decay if they take one."""
    warmup = max(updates // WARMUP_DIVISOR, 1)
    shape = np.fromiter(map(build_warmup_cosine(1.0, warmup, updates), range(updates)), np.float32)

    def get_multiplier(step: Any) -> Any:
        return jax.numpy.asarray(shape)[step]

    if name == "Prodigy":
        return optax.contrib.prodigy(get_multiplier)
    if name == "Schedule-Free":
        return optax.contrib.schedule_free_adamw(warmup_steps=warmup)
    if name == "Mechanic":
        return optax.contrib.mechanize(optax.adam(get_multiplier))
    adam = optax.adam(lambda step: 1e-3 * get_multiplier(step))
    return optax.chain(optax.clip_by_global_norm(1.0), adam)


def compile_baseline(harness: Harness, name: str) -> Callable[[int], RunResult]:
    """Returns a function from a seed to the result of the baseline `name`."""
    if keras.backend.backend() != "jax":
        raise ValueError("The Optax baselines need `KERAS_BACKEND=jax`.")
    model, job = harness.model, harness.job
    updates = job.steps // (job.accumulation or 1)
    optimizer, loss_function = build_optimizer(name, updates), keras.losses.get(job.loss)

    def compute_loss(weights: Any, statistics: Any, batch: Any) -> tuple[Any, Any]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        outputs, statistics, penalties = model.stateless_call(
            weights, statistics, x, training=True, return_losses=True
        )
        losses = loss_function(y, outputs) * (1.0 if sample_weight is None else sample_weight)
        return losses.mean() + sum(penalties), statistics

    @jax.jit
    def train(weights: Any, statistics: Any, arrays: Any, indices: Any) -> tuple[Any, Any]:
        def compute_mean_loss(weights: Any, statistics: Any, rows: Any) -> tuple[Any, Any]:
            batches = tuple(part[rows] for part in arrays)
            if not job.accumulation:
                return compute_loss(weights, statistics, tuple(part[0] for part in batches))
            losses, each = jax.vmap(compute_loss, (None, None, 0))(weights, statistics, batches)
            return losses.mean(), [value[-1] for value in each]

        def take_step(carry: Any, rows: Any) -> tuple[Any, None]:
            weights, statistics, state = carry
            gradient, statistics = jax.grad(compute_mean_loss, has_aux=True)(
                weights, statistics, rows
            )
            update, state = optimizer.update(gradient, state, weights)
            return (optax.apply_updates(weights, update), statistics, state), None

        start = weights, statistics, optimizer.init(weights)
        (weights, statistics, state), _ = jax.lax.scan(take_step, start, indices)
        if name == "Schedule-Free":  # it is evaluated at other weights, which need new statistics
            weights = optax.contrib.schedule_free_eval_params(state, weights)
            statistics, _ = jax.lax.scan(
                lambda statistics, rows: (compute_mean_loss(weights, statistics, rows)[1], None),
                statistics,
                indices[-_STATISTICS_BATCHES:],
            )
        return weights, statistics

    def run_seed(seed: int) -> RunResult:
        harness.reset(seed)
        groups = model.trainable_variables, model.non_trainable_variables
        indices = harness.draw_indices(seed)[: updates * (job.accumulation or 1)]
        indices = indices.reshape(updates, -1, indices.shape[-1])
        values = train(*([v.value for v in group] for group in groups), harness.data.train, indices)
        for variable, value in zip(
            keras.tree.flatten(groups), jax.tree.leaves(values), strict=True
        ):
            variable.assign(value)
        return harness.score_model(seed)

    return run_seed
