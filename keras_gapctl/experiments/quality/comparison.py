"""The main tables: the default law against default hyperparameters, a sweep and other methods."""

from collections.abc import Mapping
from dataclasses import replace

from keras_gapctl.experiments.quality import tables
from keras_gapctl.experiments.quality.data import CENTRES
from keras_gapctl.experiments.quality.methods import (
    BASELINES,
    DEFAULT,
    FIXED,
    build_controlled_method,
)
from keras_gapctl.experiments.quality.runner import Result
from keras_gapctl.experiments.quality.study import Study, get_distances
from keras_gapctl.experiments.quality.tasks import Hyperparameters, Task
from keras_gapctl.laws import TravelBudget

_AUGMENTATION_STEPS = {"cifar10-300": 6000, "cifar10-2000": 21_000, "cifar10": 3000}


def get_controlled_results(study: Study, task: Task, seed_count: int = 0) -> list[Result]:
    """The default law, given the task's default optimizers as a user would give them."""
    return study.get_seed_results(task, DEFAULT, task.defaults, seed_count)


def report_controller(study: Study, tasks: Mapping[str, Task]) -> str:
    """The controller alone, which needs no sweep."""
    rows = []
    for name, task in tasks.items():
        distances = get_distances(get_controlled_results(study, task))
        worst = tables.format_ratio([[max(distances)] if distances else []], [distances])
        rows.append([name, tables.format_with_range(distances), worst])
    return tables.format_table("The controller", ["Task", "Distance", "Worst / median seed"], rows)


def report_against_fixed(study: Study, tasks: Mapping[str, Task], title: str) -> str:
    """The 2-D mixtures have their own table, because their ratios would dominate any mean."""
    mixtures = {name: task for name, task in tasks.items() if task.data in CENTRES}
    others = {name: task for name, task in tasks.items() if name not in mixtures}
    groups = {title: others, "2-D mixtures": mixtures}
    return "\n".join(_report_group(study, group, label) for label, group in groups.items() if group)


def report_long_runs(study: Study, tasks: Mapping[str, Task]) -> str:
    def format_decay(results: list[Result]) -> str:
        series = (result["series"]["distance"] for result in results if not result["failed"])
        return tables.format_with_range([distances[-1] / min(distances) for distances in series])

    rows = [
        [
            name,
            format_decay(study.get_seed_results(task, FIXED, study.find_best_fixed(task))),
            format_decay(get_controlled_results(study, task)),
        ]
        for name, task in tasks.items()
    ]
    header = ["Task", "Best setting", "Controller"]
    decay = tables.format_table("Final distance / the run's lowest distance", header, rows)
    return f"{report_against_fixed(study, tasks, 'Long runs')}\n{decay}"


def report_augmentation(study: Study, steps: int | None) -> str:
    """The DCGAN, in runs that are long enough for the small sets to be memorised."""
    rows = []
    for name, default_steps in _AUGMENTATION_STEPS.items():
        task = Task("dcgan", name, steps=steps or default_steps)
        method = build_controlled_method(TravelBudget(augment=False))
        plain = get_distances(study.get_seed_results(task, method, task.defaults))
        augmented = get_distances(get_controlled_results(study, replace(task, game="augmented")))
        cells = map(tables.format_with_range, (plain, augmented))
        rows.append([name, task.steps, *cells, tables.format_ratio([augmented], [plain])])
    header = ["Data", "Steps", "Without", '"auto"', "Ratio"]
    return tables.format_table("Augmentation", header, rows)


def report_other_methods(study: Study, tasks: Mapping[str, Task]) -> str:
    """Each starts at the task's best setting. Decay, which halves its mean, at twice that."""

    def format_cell(label: str, task: Task) -> str:
        if label not in BASELINES:
            return tables.format_with_range(get_distances(get_controlled_results(study, task)))
        start = study.find_best_fixed(task)
        if start and label == "Linear decay":
            start = Hyperparameters(2 * start[0], 2 * start[1], start.beta_1)
        results = study.get_seed_results(task, BASELINES[label], start)
        return tables.format_with_range(get_distances(results))

    labels = "Controller", *BASELINES
    rows = [[label, *(format_cell(label, task) for task in tasks.values())] for label in labels]
    return tables.format_table("Other methods", ["Method", *tasks], rows)


def _report_group(study: Study, tasks: Mapping[str, Task], title: str) -> str:
    rows, defaults, swept, controlled = [], {}, {}, {}
    for name, task in tasks.items():
        best = study.find_best_fixed(task)
        defaults[name] = get_distances(study.get_seed_results(task, FIXED, task.defaults))
        swept[name] = get_distances(study.get_seed_results(task, FIXED, best))
        controlled[name] = get_distances(get_controlled_results(study, task))
        cells = [tables.format_with_range(column[name]) for column in (defaults, swept, controlled)]
        cells += [tables.format_ratio([controlled[name]], [c[name]]) for c in (defaults, swept)]
        rows.append([name, tables.format_hyperparameters(best), *cells])
    summaries = [tables.summarize_ratios(controlled, column) for column in (defaults, swept)]
    rows += [[label, *[""] * 4, *(cells[label] for cells in summaries)] for label in summaries[0]]
    header = ["Task", "Best setting (G, D, β₁)", "Defaults", "Best setting", "Controller"]
    return tables.format_table(title, [*header, "Controller / defaults", "Controller / best"], rows)
