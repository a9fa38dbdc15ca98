"""Trains one run through `fit`, and scores it."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache
from typing import Any

import keras
import numpy as np

import keras_gapctl as gapctl
from keras_gapctl.experiments.quality.cost import compute_relative_cost
from keras_gapctl.experiments.quality.data import PHOTOGRAPHS, Sources
from keras_gapctl.experiments.quality.evaluator import HELD_OUT_SEED, Evaluator
from keras_gapctl.experiments.quality.methods import FIXED, Method
from keras_gapctl.experiments.quality.tasks import PERIOD, Hyperparameters, Task
from keras_gapctl.laws import Law, PlayerReading, Reading
from keras_gapctl.laws.averaging import Averaged
from keras_gapctl.laws.baselines import FixedRates
from keras_gapctl.optimizers import get_rate, set_rate

Result = dict[str, Any]
"""A run's "distance", the series behind it, and facts about the run."""

_PRETRAINING = Hyperparameters(6e-4, 6e-4, 0.0)
_PRETRAINING_STEPS, _PRETRAINING_SEED = 8000, 100
_LONG_RUN_STEPS = 24_000
_AUDIT_PROBE = gapctl.Probe(steps=5, discount=0.7)
_ROLES = "generator", "discriminator"
_FIXED_RATE_SOURCES = (
    *("", "!cli/", "!dashboard/", "!observables/", "!experiments/"),
    *("!laws/", "laws/averaging", "laws/baselines"),
    *(f"experiments/quality/{name}" for name in ("architectures", "held_out", "cost", "data")),
    *(f"experiments/quality/{name}" for name in ("evaluator", "methods", "runner", "tasks")),
)


@dataclass(frozen=True)
class Run:
    """`audit` adds `SampleQuality`'s figures for the live weights, with an independent probe."""

    task: Task
    method: Method
    hyperparameters: Hyperparameters
    seed: int
    audit: bool = False

    @property
    def compilation_key(self) -> tuple[Task, str, gapctl.Probe, float]:
        return self.task, self.method.update, self.method.probe, self.hyperparameters.beta_1

    @property
    def baseline_sources(self) -> tuple[str, ...]:
        """A fixed-rate run uses the model and its weight average, but no law that reads the gap."""
        return _FIXED_RATE_SOURCES if isinstance(self.method.law, FixedRates) else ()

    def get_settings(self) -> dict[str, Any]:
        return {**asdict(self), "method": repr(self.method)}

    def train(self, sources: Sources) -> Result:
        return train_run(self, sources)


def train_run(run: Run, sources: Sources) -> Result:
    """Trains on the task's budget of FLOPs. The distance is a mean over the run's last third.

    Data that changes does so after equal FLOPs too, so every method meets the same changes.
    """
    task, method = run.task, run.method
    pretrained_weights = _pretrain_generator(task, sources) if task.trained_on else None
    model = _reset_model(run, sources)
    cost = compute_relative_cost(
        model.generator,
        model.discriminator,
        method.update,
        method.probe if method.reads_gap else None,
        PERIOD if task.rotating else task.steps,
    )
    is_long = task.steps >= _LONG_RUN_STEPS
    if task.rotating or task.trained_on:  # these have short transients
        epochs = task.steps // 100
    else:  # photographs are slow to score
        epochs = 6 if task.data in PHOTOGRAPHS and not is_long else 12
    interval, first_counted = int(task.steps / epochs / cost), math.ceil(epochs * 2 / 3) - 1
    period = interval * epochs // max(task.steps // PERIOD, 1)
    first_scored = 0 if task.trained_on or is_long else first_counted
    evaluator = Evaluator(task, sources, period, range(first_scored, epochs))
    if pretrained_weights:
        model.generator.set_weights(pretrained_weights)
        evaluator.set_model(model)
        evaluator.score_generator()
    callbacks = [*_build_controllers(task, method, interval * epochs), evaluator]
    if run.audit:
        held_out = task.build_stream(sources, "test", period, HELD_OUT_SEED)
        callbacks.append(gapctl.SampleQuality(held_out, probe=_AUDIT_PROBE, averaged=False))

    stream = task.build_stream(sources, "train", period, run.seed)
    try:
        model.fit(stream, epochs=epochs, steps_per_epoch=interval, callbacks=callbacks, verbose=0)
        distances = evaluator.series["distance"][first_counted - epochs :]
    except gapctl.TrainingFailed:
        distances = []
    return {
        "distance": float(np.mean(distances or math.inf)),
        "failed": not distances,
        "image": evaluator.image,
        "series": evaluator.series,
        "readings": evaluator.readings,
        "audit": callbacks[-1].history if run.audit else [],
        "rollbacks": callbacks[0].tally["rollback"],
        "cost": cost,
        "period": period,
    }


class _PerStepScheduler(keras.callbacks.Callback):
    """Applies a law that needs no probe after each step, as a Keras user would."""

    def __init__(self, law: Law, game_value: float | None) -> None:
        super().__init__()
        self._law, self._state, self._game_value = law, law.initial_state(), game_value
        self._loss_sums = dict.fromkeys(_ROLES, 0.0)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        optimizers = {role: getattr(self.model, f"{role}_optimizer") for role in _ROLES}
        # The logs hold running means over the epoch.
        sums = {role: (batch + 1) * logs[f"{role}_loss"] for role in _ROLES}
        players = {
            role: PlayerReading(
                get_rate(optimizer), losses=(sums[role] - (self._loss_sums[role] if batch else 0),)
            )
            for role, optimizer in optimizers.items()
        }
        reading = Reading(step=0, players=players, gap=math.nan, value=self._game_value)
        self._state, decision = self._law.update(self._state, reading)
        self._loss_sums = sums
        for role, rate in decision.rates.items():
            set_rate(optimizers[role], rate)


def _build_controllers(task: Task, method: Method, steps: int) -> list[keras.callbacks.Callback]:
    if method.is_default:
        return [gapctl.SaddleGapController(method.law)]
    law = Averaged(FixedRates() if method.every_step else method.law)
    controller = gapctl.SaddleGapController(law, min_rate=1e-30, total_steps=steps, recover=False)
    if method.every_step:
        return [controller, _PerStepScheduler(method.law, task.build_game().value)]
    return [controller]


@cache
def _pretrain_generator(task: Task, sources: Sources) -> Sequence[np.ndarray]:
    """Returns the averaged weights after a long run at fixed rates, for all methods and seeds."""
    task = replace(task, data=task.trained_on, trained_on="")
    model = _reset_model(Run(task, FIXED, _PRETRAINING, _PRETRAINING_SEED), sources)
    stream = task.build_stream(sources, "train", PERIOD, _PRETRAINING_SEED)
    callbacks = _build_controllers(task, FIXED, _PRETRAINING_STEPS)
    model.fit(stream, steps_per_epoch=_PRETRAINING_STEPS, callbacks=callbacks, verbose=0)
    return model.generator.get_weights()


def _build_model(run: Run, sources: Sources) -> gapctl.AdversarialModel:
    task, method = run.task, run.method
    batch: Any = task.build_stream(sources, "train", PERIOD, 0).sample(0, 1)
    shape = np.shape(batch[1] if task.game == "translation" else batch[0])[1:]
    keras.utils.set_random_seed(run.seed)
    players, game = task.build_players(shape), task.build_game()
    model = gapctl.AdversarialModel(
        *players, game, method.probe, update=method.update, seed=run.seed
    )
    model.compile(*run.hyperparameters.build_optimizers())
    return model


@lru_cache(maxsize=3)
def _get_shared_model(
    task: Task, update: str, probe: gapctl.Probe, beta_1: float, sources: Sources
) -> gapctl.AdversarialModel:
    method = replace(FIXED, update=update, probe=probe)
    return _build_model(Run(task, method, task.defaults._replace(beta_1=beta_1), 0), sources)


def _reset_model(run: Run, sources: Sources) -> gapctl.AdversarialModel:
    """Returns a model in the run's initial state. It keeps the code that earlier runs compiled."""
    model = _get_shared_model(*run.compilation_key, sources)
    model.set_state_tree(_build_model(run, sources).get_state_tree("numpy_array"))
    return model
