"""`gapctl bench tables`: the command at its defaults, beside CTGAN and TVAE at theirs."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from keras_gapctl.experiments.tables.datasets import TARGETS, write_splits
from keras_gapctl.experiments.tables.scores import score_table

_METHODS = ["gapctl", "ctgan", "tvae"]


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("gapctl bench tables", description=__doc__)
    parser.add_argument("--adult", type=Path, help="the UCI Adult table, as CSV with a header")
    parser.add_argument("--ctgan-python", help="the Python of an environment that has `ctgan`")
    parser.add_argument("--tables", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--methods", nargs="+", choices=_METHODS, default=_METHODS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("bench", "tables"))
    parser.add_argument("--resume", action="store_true", help="keep the tables already in --out")
    options = parser.parse_args(argv)
    if options.methods != ["gapctl"] and not options.ctgan_python:
        parser.error("the baselines need --ctgan-python. Or pass --methods gapctl")

    for name in options.tables:
        write_splits(name, options.adult, directory := options.out / name)
        train, test = (pd.read_csv(directory / f"{split}.csv") for split in ("train", "test"))
        medians = {}
        for method in options.methods:
            runs = []
            for seed in range(options.seeds):
                output = directory / f"{method}-{seed}.csv"
                if not (options.resume and output.with_suffix(".json").exists()):
                    _run_method(method, output, len(train), seed, options.ctgan_python)
                scores = score_table(train, test, pd.read_csv(output), TARGETS[name])
                runs.append(scores | json.loads(output.with_suffix(".json").read_text()))
            medians[method] = pd.DataFrame(runs).median()
        medians["real rows"] = _score_real_rows(train, test, TARGETS[name])
        print(f"\n{name}: median of {options.seeds} seeds")
        print(pd.DataFrame(medians).loc[list(runs[-1])].T.round(3).to_string(na_rep=""), flush=True)


def _score_real_rows(train: pd.DataFrame, test: pd.DataFrame, target: str) -> pd.Series:
    """What sampling noise alone gives, and how often unseen real rows equal training rows."""
    resampled = score_table(train, test, train.sample(frac=1, replace=True, random_state=0), target)
    scores = pd.Series(resampled)[["distance", "lowest share", "highest share"]]
    scores["copies %"] = score_table(train, test, test, target)["copies %"]
    return scores


def _run_method(method: str, output: Path, row_count: int, seed: int, ctgan_python: str) -> None:
    """The time runs from the first process's start to the last row written."""
    source, start = output.with_name("train.csv"), os.times()
    gapctl = Path(sys.executable).with_name("gapctl")
    with tempfile.TemporaryDirectory() as run:
        commands: list[list[object]] = [
            [gapctl, "train", "--dataset", source, "--out", run, "--seed", seed],
            [gapctl, "sample", run, "--count", row_count, "--out", output, "--seed", seed],
        ]
        if method != "gapctl":
            script = Path(__file__).with_name("baseline.py")
            commands = [[ctgan_python, script, method, source, output, seed]]
        with output.with_suffix(".log").open("w") as log:
            for command in commands:
                subprocess.run(list(map(str, command)), stdout=log, stderr=log, check=True)
    end = os.times()
    cpu = end.children_user + end.children_system - start.children_user - start.children_system
    times = {"wall s": end.elapsed - start.elapsed, "CPU s": cpu}
    output.with_suffix(".json").write_text(json.dumps(times))
