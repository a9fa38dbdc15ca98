"""One fault per run, at a random step, against the same seed's clean run."""

import logging
import statistics
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_gapctl import AdversarialModel, SaddleGapController, metrics, streams
from keras_gapctl.experiments import markdown, nets
from keras_gapctl.experiments.store import Store
from keras_gapctl.laws import Reading
from keras_gapctl.optimizers import get_rate, set_rate

# The nudge, a factor of 1.001, is the control: it shows how far two healthy runs diverge.
FAULTS = ("NaN batch", "Inf batch", "1000x rate", "1000x layer", "nudge")
_FIRST_SEED = 100


class _FaultInjector(keras.callbacks.Callback):
    """Injects the fault, and scores the last third of the run."""

    def __init__(self, fault: str, random: np.random.Generator, steps: int, score: Any) -> None:
        super().__init__()
        self.fault, self._random, self._steps, self._score = fault, random, steps, score
        self.step = int(random.integers(steps // 10, steps // 2))
        self.distances: list[float] = []
        self._previous_step = 0

    def corrupt_batch(self, batch: np.ndarray, step: int) -> np.ndarray:
        if step == self.step and self.fault.endswith("batch"):
            batch[0] = np.nan if self.fault == "NaN batch" else np.inf
        return batch

    def on_block_end(self, reading: Reading) -> None:
        model, previous_step = self.model, self._previous_step
        self._previous_step = reading.step
        if previous_step < self.step <= reading.step:
            role = str(self._random.choice(["generator", "discriminator"]))
            if self.fault == "1000x rate":
                optimizer = getattr(model, f"{role}_optimizer")
                set_rate(optimizer, 1000 * get_rate(optimizer))
            elif self.fault in ("1000x layer", "nudge"):
                kernels = [w for w in getattr(model, role).weights if w.ndim == 2]
                kernel = kernels[self._random.integers(len(kernels))]
                kernel.assign(kernel.numpy() * (1.001 if self.fault == "nudge" else 1000))
        if 3 * reading.step > 2 * self._steps and reading.step // 100 > previous_step // 100:
            self.distances.append(self._score(model))


class _Harness:
    def __init__(self, steps: int) -> None:
        self._steps, self._digits = steps, streams.load("digits")
        images, labels = self._digits.take(np.arange(len(self._digits)))
        self._classifier = metrics.Classifier(images, labels)
        self._reference = self._classifier.features(images)
        self._model = AdversarialModel(*nets.mlp(self._digits.shape, 0.25), seed=0)
        self._model.compile()
        self._initial_state = self._model.get_state_tree("numpy_array")

    def run_trial(self, seed: int, fault: str) -> dict[str, Any]:
        model, clean = self._model, streams.stationary(self._digits, seed=seed)
        model.set_state_tree(self._initial_state)
        keras.utils.set_random_seed(seed)
        initial_players = nets.mlp(self._digits.shape, 0.25)
        for player, initial in zip(
            (model.generator, model.discriminator), initial_players, strict=True
        ):
            player.set_weights(initial.get_weights())
        random = np.random.default_rng([seed, *fault.encode()])
        injector = _FaultInjector(fault, random, self._steps, self._compute_distance)
        controller = SaddleGapController()
        stream = streams.Stream(
            lambda _, step, count: (injector.corrupt_batch(clean[step], step), None)
        )
        model.fit(stream, steps_per_epoch=self._steps, callbacks=[controller, injector], verbose=0)
        return {
            "distance": statistics.fmean(injector.distances),
            "rollbacks": controller.tally["rollback"],
            "finite": all(bool(np.isfinite(weights).all()) for weights in model.get_weights()),
        }

    def _compute_distance(self, model: AdversarialModel) -> float:
        features = self._classifier.features(model.generate(2000))
        return metrics.frechet_distance(self._reference, features)


def report_faults(store: Store, seeds: int, steps: int) -> None:
    logging.getLogger("keras_gapctl").setLevel(logging.ERROR)
    harness = _Harness(steps)

    def get_results(fault: str) -> list[dict[str, Any]]:
        return [
            store.get_or_run(
                {"fault": fault, "seed": s, "steps": steps}, partial(harness.run_trial, s, fault)
            )
            for s in range(_FIRST_SEED, _FIRST_SEED + seeds)
        ]

    clean = get_results("none")
    print(f"Rollbacks in {seeds} clean runs: {sum(run['rollbacks'] for run in clean)}")
    rows = []
    for fault in FAULTS:
        faulty = get_results(fault)
        ratios = [a["distance"] / b["distance"] for a, b in zip(faulty, clean, strict=True)]
        counts = (
            sum(run["finite"] for run in faulty),
            sum(run["rollbacks"] > 0 for run in faulty),
            sum(ratio <= 1.25 for ratio in ratios),
        )
        summary = f"{statistics.median(ratios):.2f}", f"{max(ratios):.2f}"
        rows.append([fault, *(f"{count} of {seeds}" for count in counts), *summary])
    header = ["Fault", "Finite", "Rolled back", "Within 1.25x", "Median ratio", "Worst"]
    print(markdown.table(header, rows))
