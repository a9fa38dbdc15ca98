"""A custom `train_step` with and without the controller, and as an `AdversarialModel`."""

from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import keras
import numpy as np

import keras_gapctl as gapctl
from keras_gapctl.experiments import programs
from keras_gapctl.experiments.quality import data, tables
from keras_gapctl.experiments.quality.data import Sources
from keras_gapctl.experiments.quality.runner import Result
from keras_gapctl.experiments.quality.study import Study, get_distances
from keras_gapctl.nets import LATENT_DIM

STEPS = 2000
_DATASETS = {
    "dcgan": "mnist-unit",
    "conditional": "fashion_mnist",
    "wgan-gp": "digits",
    "cyclegan": "digits",
}
_EPOCHS, _SCORED_EPOCHS = 10, 4
_BATCH_SIZE, _SAMPLE_COUNT = 32, 1500
_UNCONTROLLED_SOURCES = (
    *("streams/", "metrics/", "nets", "experiments/nets", "experiments/programs"),
    *(f"experiments/quality/{name}" for name in ("architectures", "custom_step", "data")),
    "experiments/custom_steps",
)


@dataclass(frozen=True)
class ProgramRun:
    program: str
    has_custom_step: bool
    is_controlled: bool
    steps: int
    seed: int

    @property
    def compilation_key(self) -> str:
        return self.program

    @property
    def baseline_sources(self) -> tuple[str, ...]:
        return () if self.is_controlled else _UNCONTROLLED_SOURCES

    def get_settings(self) -> dict[str, Any]:
        return asdict(self)

    def train(self, sources: Sources) -> Result:
        keras.utils.set_random_seed(self.seed)
        name, program, scores = _DATASETS[self.program], programs.PROGRAMS[self.program], []
        train, test = (data.load_dataset(name, split, sources) for split in ("train", "test"))
        random, extract = np.random.default_rng(self.seed), data.get_extractor(name, sources)
        nets = program.build_nets(train.shape)
        if self.has_custom_step:
            model = program.build_custom_model(*nets)
        else:
            model = program.build_adversarial_model(*nets)
        generator = keras.tree.flatten(nets[0])[0]
        real, labels = test.take(np.arange(_SAMPLE_COUNT))

        def score_generator(epoch: int, logs: Any) -> None:
            if epoch >= _EPOCHS - _SCORED_EPOCHS:
                noise = random.standard_normal((_SAMPLE_COUNT, LATENT_DIM), np.float32)
                inputs = {
                    "conditional": [noise, labels],
                    "cyclegan": programs.reduce_contrast(real),
                }
                # A controlled custom model holds the averaged weights when an epoch ends.
                with nullcontext() if self.has_custom_step else model.averaged():
                    fake = np.asarray(generator(inputs.get(self.program, noise)))
                scores.append(gapctl.metrics.frechet_distance(extract(real), extract(fake)))

        steps = self.steps // _EPOCHS
        rows = random.integers(len(train), size=steps * _BATCH_SIZE * _EPOCHS)
        arrays = program.get_arrays(*train.take(rows))
        batches = (
            tuple(array[start : start + _BATCH_SIZE] for array in arrays)
            for start in range(0, len(rows), _BATCH_SIZE)
        )
        callbacks = [gapctl.SaddleGapController()] if self.is_controlled else []
        callbacks.append(keras.callbacks.LambdaCallback(on_epoch_end=score_generator))
        model.fit(batches, None, None, _EPOCHS, 0, callbacks, shuffle=False, steps_per_epoch=steps)
        return {"distance": float(np.mean(scores))}


def report_custom_steps(study: Study, steps: int) -> str:
    rows = []
    for name in programs.PROGRAMS:
        columns = [
            get_distances(
                study.get_results(ProgramRun(name, *flags, steps, n) for n in study.seeds)
            )
            for flags in ((True, False), (True, True), (False, True))
        ]
        ratio = tables.format_ratio([columns[1]], [columns[0]])
        rows.append([name, *map(tables.format_with_range, columns), ratio])
    header = ["Program", "Without the callback", "With it", "`AdversarialModel`", "With / without"]
    return tables.format_table("A custom `train_step`", header, rows)
