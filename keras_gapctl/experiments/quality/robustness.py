"""What the final distance does not show: lost modes, a degraded generator and collapse."""

from collections.abc import Mapping
from dataclasses import replace

from keras_gapctl.experiments.quality import tables
from keras_gapctl.experiments.quality.comparison import get_controlled_results
from keras_gapctl.experiments.quality.methods import FIXED
from keras_gapctl.experiments.quality.runner import Result
from keras_gapctl.experiments.quality.study import Study, get_distances, get_mode_counts
from keras_gapctl.experiments.quality.tasks import Task
from keras_gapctl.games import BY_NAME

_COLLAPSE_SEED_COUNT = 20
_COLLAPSED_VARIANCE = 0.1  # of the data's, in the evaluator's features


def report_modes(study: Study, tasks: Mapping[str, Task]) -> str:
    """The rings are played in every named game, and the grids in their own."""

    def format_cell(task: Task, game: str) -> str:
        played = task.data == "ring" or game == task.game
        return (
            tables.format_with_range(
                get_mode_counts(get_controlled_results(study, replace(task, game=game)))
            )
            if played
            else ""
        )

    rows = [[game, *(format_cell(task, game) for task in tasks.values())] for game in BY_NAME]
    baseline = (
        get_mode_counts(study.get_seed_results(task, FIXED, task.defaults))
        for task in tasks.values()
    )
    rows.append(
        ["non_saturating, at the default hyperparameters", *map(tables.format_with_range, baseline)]
    )
    return tables.format_table("Modes covered", ["Game", *tasks], rows)


def report_fine_tuning(study: Study, tasks: Mapping[str, Task]) -> str:
    def format_worst_ratio(runs: list[Result]) -> str:
        series = (run["series"]["distance"] for run in runs)
        return tables.format_with_range([max(later) / first for first, *later in series])

    rows = [
        [
            name,
            format_worst_ratio(study.get_seed_results(task, FIXED, task.defaults)),
            format_worst_ratio(get_controlled_results(study, task)),
        ]
        for name, task in tasks.items()
    ]
    return tables.format_table(
        "Worst distance / first distance", ["Task", "Defaults", "Controller"], rows
    )


def report_collapses(study: Study, task: Task) -> str:
    runs = get_controlled_results(study, task, _COLLAPSE_SEED_COUNT)
    failed = sum(run["failed"] for run in runs)
    collapsed = sum(
        run["series"]["variance"][-1] < _COLLAPSED_VARIANCE for run in runs if not run["failed"]
    )
    rolled_back = sum(run["rollbacks"] > 0 for run in runs)
    header = ["Seeds", "Collapsed", "Raised `TrainingFailed`", "Rolled back", "Distance"]
    row = [len(runs), collapsed, failed, rolled_back, tables.format_with_range(get_distances(runs))]
    return tables.format_table("The thin net", header, [row])
