"""`gapctl train` with its built-in nets and game, scored on the output of `gapctl sample`."""

import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from keras_gapctl import metrics
from keras_gapctl.experiments.launcher import run_gapctl
from keras_gapctl.experiments.quality import data, tables
from keras_gapctl.experiments.quality.data import Sources
from keras_gapctl.experiments.quality.runner import Result
from keras_gapctl.experiments.quality.study import Study, get_distances

STEPS = 3000
_SAMPLE_COUNTS = {"cifar10": 1500, "table": 20_000}
_CASES = {
    "CIFAR-10: distance": ("cifar10", False),
    "CIFAR-10 with `--conditional`: distance": ("cifar10", True),
    "The table: the largest error in a class's frequency, in points": ("table", False),
}


@dataclass(frozen=True)
class CommandRun:
    data: str
    conditional: bool
    steps: int
    seed: int

    @property
    def compilation_key(self) -> Self:
        return self

    @property
    def baseline_sources(self) -> tuple[str, ...]:
        return ()

    def get_settings(self) -> dict[str, Any]:
        return asdict(self)

    def train(self, sources: Sources) -> Result:
        real = data.load_dataset(self.data, "train", sources)
        arrays: list[Any] = [real.rows, *[real.labels] * self.conditional]
        with tempfile.TemporaryDirectory() as directory:
            dataset, run, output = (Path(directory, n) for n in ("data.npz", "run", "samples.npy"))
            np.savez(dataset, *arrays)
            options = [f"--dataset={dataset}", f"--steps={self.steps}", f"--seed={self.seed}"]
            run_gapctl("train", f"--out={run}", *options, *["--conditional"] * self.conditional)
            run_gapctl("sample", run, f"--count={_SAMPLE_COUNTS[self.data]}", f"--out={output}")
            fake = np.load(output)
        if self.data == "table":
            errors = _count_class_frequencies(fake) - _count_class_frequencies(real.rows)
            return {"distance": 100 * float(np.abs(errors).max())}
        extract = data.get_extractor(self.data, sources)
        test = data.load_dataset(self.data, "test", sources)
        reference = extract(test.take(np.arange(min(len(test), 5000)))[0])
        return {"distance": metrics.frechet_distance(reference, extract(fake))}


def report_train_command(study: Study, steps: int) -> str:
    rows = []
    for label, case in _CASES.items():
        results = study.get_results(CommandRun(*case, steps, seed) for seed in study.seeds)
        rows.append([label, tables.format_with_range(get_distances(results))])
    return tables.format_table(f"`gapctl train --steps {steps}`", ["Data", "Result"], rows)


def _count_class_frequencies(rows: Any) -> np.ndarray:
    sizes = list(map(len, data.CLASS_FREQUENCIES))
    columns = np.split(rows[:, -sum(sizes) :], np.cumsum(sizes)[:-1], axis=1)
    return np.hstack([np.eye(column.shape[1])[column.argmax(1)].mean(0) for column in columns])
