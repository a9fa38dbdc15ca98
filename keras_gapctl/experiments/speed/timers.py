"""Each way to train a case, as a function from a step count to the seconds of a whole run."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_gapctl import AdversarialModel, CriticalRateController, SaddleGapController
from keras_gapctl.experiments import programs
from keras_gapctl.experiments.speed.cases import Case
from keras_gapctl.experiments.speed.expert_loop import Timer, build_expert_timer
from keras_gapctl.experiments.speed.handwritten import HandWrittenGan

BASELINES = "usual", "expert", "pytorch", "uncontrolled"
_MAX_EPOCH_STEPS = 250


def get_epoch_steps(steps: int) -> int:
    return math.gcd(steps, _MAX_EPOCH_STEPS)


@dataclass
class FitTimer:
    """Times a whole call of `fit`, with new callbacks each time."""

    model: keras.Model
    inputs: Sequence[Any]
    batch_size: int
    build_callbacks: Callable[[], list[Any]] = list

    def __call__(self, steps: int) -> float:
        epoch_steps, callbacks = get_epoch_steps(steps), self.build_callbacks()
        start = time.perf_counter()
        self.model.fit(
            *self.inputs,
            batch_size=self.batch_size if hasattr(self.inputs[0], "shape") else None,
            epochs=steps // epoch_steps,
            steps_per_epoch=epoch_steps,
            callbacks=callbacks,
            verbose=0,
        )
        return time.perf_counter() - start

    def restart_each_run(self, checkpoint: Path) -> Timer:
        """Returns a timer whose runs all begin at step 1, since control costs most early on."""
        self(1)  # a model has no controller state to save before its first step
        self.model.save_weights(checkpoint)

        def time_run(steps: int) -> float:
            self.model.load_weights(checkpoint)
            return self(steps)

        return time_run


@dataclass
class Workload:
    """A case with its data, from which each timer builds its own model."""

    case: Case
    arrays: tuple[np.ndarray, ...]
    directory: Path

    def build_timer(self, name: str) -> Timer | None:
        """`name` is "controlled" or in `BASELINES`. Returns None if it cannot run this case."""
        case = self.case
        if name == "expert":
            model = self._build_handwritten_model(single_pass=True)
            if case.game == "classifier":  # `train_step` needs the state that `fit` would build
                model.optimizer.build(model.trainable_variables)
                model.test_on_batch(*(array[:1] for array in self.arrays))
            return build_expert_timer(model, self.arrays, case.batch_size)
        if name != "pytorch":
            return self.build_fit_timer(name)
        if not (case.has_torch_version and find_spec("torch")):
            return None
        from keras_gapctl.experiments.speed.torch_loop import build_torch_timer

        players, is_wasserstein = case.build_nets(case.shape), case.game == "wasserstein_gp"
        return build_torch_timer(players, self.arrays[0], case.batch_size, is_wasserstein)

    def build_fit_timer(self, name: str, *callback_builders: Callable[[], Any]) -> FitTimer:
        """`name` is "controlled", "usual", or "uncontrolled" for no probe and no controller."""
        case, is_controlled = self.case, name == "controlled"
        if name == "usual" or case.game == "classifier":
            model = self._build_handwritten_model(single_pass=False)
        else:
            options: dict[str, Any] = {} if is_controlled else {"probe": None}
            generator, discriminator = case.build_nets(case.shape)
            game = case.build_game(has_probe=is_controlled)
            model = AdversarialModel(generator, discriminator, game, **options)
            model.compile()
        controller = CriticalRateController if case.critical_rate else SaddleGapController
        builders = [*[controller] * is_controlled, *callback_builders]
        inputs = case.build_fit_inputs(self.arrays, self.directory, use_streams=name != "usual")
        return FitTimer(model, inputs, case.batch_size, lambda: [build() for build in builders])

    def _build_handwritten_model(self, single_pass: bool) -> keras.Model:
        nets = self.case.build_nets(self.case.shape)
        if self.case.game == "classifier":
            return nets
        if self.case.game == "cycle":  # its step has no second pass to save
            return programs.PROGRAMS["cyclegan"].build_custom_model(*nets)
        return HandWrittenGan(nets[0], nets[1], self.case.game, single_pass)
