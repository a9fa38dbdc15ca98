"""`gapctl bench quality`."""

import argparse
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from keras_gapctl.experiments.quality import (
    ablation,
    comparison,
    composite,
    custom_step,
    plain_rule,
    plots,
    robustness,
    train_command,
)
from keras_gapctl.experiments.quality.data import Sources
from keras_gapctl.experiments.quality.study import SEARCH_SEED, Study
from keras_gapctl.experiments.quality.tasks import (
    HELD_OUT_TASKS,
    LONG_TASKS,
    PERIOD,
    TASKS,
    TUNING_TASKS,
    Task,
)
from keras_gapctl.experiments.store import Store
from keras_gapctl.utils.validation import check_count

DEFAULT_PARTS = ["fixed", "composite", "samples", "modes", "fine-tuning", "deaths", "train"]
DEFAULT_PARTS += ["ablation", "own-step", "augmentation", "rivals", "claims", "sweep"]
_OPTIONAL_PARTS = ["controller", "long-runs", "held-out"]
_SELECTABLE_TASKS = {
    "fixed": list(TUNING_TASKS),
    "controller": [*TUNING_TASKS, *LONG_TASKS],
    "long-runs": list(LONG_TASKS),
    "held-out": list(HELD_OUT_TASKS),
    "composite": list(composite.TASKS),
}


def main(argv: list[str]) -> None:
    options = _parse_arguments(argv)
    sources = Sources(options.mnist, options.fashion_mnist, options.cifar10)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    study = Study(Store(options.out / "runs"), sources, seeds, options.reuse_baselines)
    deadline, reporters = time.time() + 60 * options.minutes, _build_reporters(study, options)
    for part in options.parts:
        study.has_stale_results = False
        text = reporters[part]()
        # A search's result decides which runs come next, so a part may take several rounds.
        while study.missing and time.time() < deadline:
            study.train_missing(options.workers, deadline)
            text = reporters[part]()
        if study.has_stale_results:
            text += "\nSome of these baselines were measured with another version of the code.\n"
        (options.out / f"{part}.md").write_text(text, encoding="utf-8")
        print(text, flush=True)
        if study.missing:
            print(f"Timed out with {len(study.missing)} runs left. Run it again to resume.\n")
            study.missing.clear()


def _build_reporters(study: Study, options: argparse.Namespace) -> dict[str, Callable[[], str]]:
    steps, output_directory = options.steps, options.out

    def get_tasks(names: Iterable[str]) -> dict[str, Task]:
        return {name: replace(TASKS[name], steps=steps or TASKS[name].steps) for name in names}

    def select_tasks(part: str) -> dict[str, Task]:
        return get_tasks(_select_names(part, options.tasks))

    dcgan, thin, rotating = get_tasks(["dcgan", "thin", "rotating"]).values()
    narrow = replace(rotating, net="narrow mlp")
    mixtures = get_tasks(["ring-2", "ring-4", "grid-2", "grid-4"])
    composite_names = _select_names("composite", options.tasks)
    compare = comparison.report_against_fixed
    return {
        "fixed": lambda: compare(study, select_tasks("fixed"), "Tuning tasks"),
        "held-out": lambda: compare(study, select_tasks("held-out"), "Held-out tasks"),
        "controller": lambda: comparison.report_controller(study, select_tasks("controller")),
        "long-runs": lambda: comparison.report_long_runs(study, select_tasks("long-runs")),
        "composite": lambda: composite.report_composite(study, composite_names, output_directory),
        "samples": lambda: plots.plot_samples(study, dcgan, output_directory / "cifar10.png"),
        "modes": lambda: robustness.report_modes(study, mixtures),
        "fine-tuning": lambda: robustness.report_fine_tuning(
            study, get_tasks(["fine-tune", "transfer"])
        ),
        "deaths": lambda: robustness.report_collapses(study, thin),
        "train": lambda: train_command.report_train_command(study, steps or train_command.STEPS),
        "ablation": lambda: ablation.report_ablation(study, get_tasks(ablation.TASKS)),
        "own-step": lambda: custom_step.report_custom_steps(study, steps or custom_step.STEPS),
        "augmentation": lambda: comparison.report_augmentation(study, steps),
        "rivals": lambda: comparison.report_other_methods(study, get_tasks(["rotating", "ring-4"])),
        "claims": lambda: plain_rule.report_claims(study, narrow, replace(narrow, rotating=False)),
        "sweep": lambda: plain_rule.report_sweep(study, narrow),
    }


def _select_names(part: str, requested: list[str] | None) -> list[str]:
    default = TUNING_TASKS if part == "controller" else _SELECTABLE_TASKS[part]
    return [name for name in requested or default if name in _SELECTABLE_TASKS[part]]


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "gapctl bench quality",
        description="Compare the default law with other ways to set the rates, at equal FLOPs. "
        "Finished runs are cached until the code changes, so the same command resumes.",
    )
    add, task_names = parser.add_argument, [*TASKS, *composite.TASKS]
    add(
        "--parts",
        nargs="+",
        choices=DEFAULT_PARTS + _OPTIONAL_PARTS,
        default=DEFAULT_PARTS,
        metavar="PART",
        help=f"default: {' '.join(DEFAULT_PARTS)}; also: {' '.join(_OPTIONAL_PARTS)}",
    )
    add(
        "--tasks",
        nargs="+",
        choices=task_names,
        metavar="TASK",
        help=f"for the parts {', '.join(_SELECTABLE_TASKS)}: {' '.join(task_names)}",
    )
    add("--out", type=Path, default=Path("bench/quality"), help="default: %(default)s")
    add("--seeds", type=int, default=3, help="the number of seeds; default: %(default)s")
    add("--first-seed", type=int, default=SEARCH_SEED + 1, help="default: %(default)s")
    add("--steps", type=int, help="replace each task's length (not composite); a multiple of 500")
    add("--workers", type=int, default=1, help="processes that train; default: %(default)s")
    add("--minutes", type=float, default=math.inf, help="start no run after this long")
    add("--reuse-baselines", action="store_true", help="accept baselines from older code")
    add("--mnist", default="mnist", help="a .npz file to use in place of tfds")
    add("--fashion-mnist", default="fashion_mnist", help="likewise")
    add("--cifar10", default="cifar10", help="likewise, or a directory with train/ and test/")
    options = parser.parse_args(argv)
    for name in ("seeds", "first_seed", "steps", "workers"):
        if getattr(options, name) is not None:
            check_count(f"--{name.replace('_', '-')}", getattr(options, name))
    if options.steps and (options.steps % PERIOD or options.steps < 2 * PERIOD):
        parser.error(f"--steps must be a multiple of {PERIOD}, and at least {2 * PERIOD}")
    for part in options.parts:
        if part in _SELECTABLE_TASKS and not _select_names(part, options.tasks):
            parser.error(
                f"the part {part} takes these --tasks: {' '.join(_SELECTABLE_TASKS[part])}"
            )
    return options
