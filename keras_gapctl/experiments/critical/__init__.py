"""`gapctl bench critical`: the benchmarks of `CriticalRateController`."""

import argparse
import importlib
from pathlib import Path

_SUITES = {
    "grid": "26 jobs on healthy schedules, and on schedules that peak too high",
    "slopes": "the overshoot boundary of warmup slopes, against its prediction",
    "faults": "recovery from NaN and Inf batches, rate spikes and exploding layers",
    "overhead": "time per step with and without the controller",
}
_IMAGES = {"mnist": "mnist", "fashion": "fashion_mnist", "cifar10": "cifar10"}


def main(argv: list[str]) -> None:
    options = _build_parser().parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    report = importlib.import_module(f"{__name__}.{options.suite}").run(options)
    (options.out / f"{options.suite}.md").write_text(report + "\n")
    print(report)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gapctl bench critical", description=__doc__)
    choices = parser.add_subparsers(dest="suite", required=True)
    suites = {name: choices.add_parser(name, help=text) for name, text in _SUITES.items()}
    for name, suite in suites.items():
        suite.add_argument("--out", type=Path, default=Path("saved_models/bench-critical"))
        steps = {"slopes": 240, "overhead": 180}.get(name)
        suite.add_argument("--steps", type=_parse_count, default=steps, help="in each run")
        for option in _IMAGES if name in ("grid", "faults") else ["mnist"]:
            suite.add_argument(f"--{option}", default=_IMAGES[option], help="a tfds name, or .npz")
    for name in ("grid", "faults"):
        suites[name].add_argument(
            "--sst2", type=Path, help="a directory with train.tsv and dev.tsv"
        )
        suites[name].add_argument("--jobs", nargs="+", help="names, or tuning, or held-out")
    for name in ("grid", "slopes", "faults"):
        seeds = [11] if name == "faults" else [11, 12, 13]
        suites[name].add_argument("--seeds", nargs="+", type=int, default=seeds)
    suites["overhead"].add_argument("--rounds", type=_parse_count, default=7)
    return parser


def _parse_count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)
