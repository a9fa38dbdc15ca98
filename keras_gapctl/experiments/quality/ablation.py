"""What each part of the default law adds."""

from collections.abc import Mapping

from keras_gapctl.experiments.quality import tables
from keras_gapctl.experiments.quality.comparison import get_controlled_results
from keras_gapctl.experiments.quality.methods import build_controlled_method
from keras_gapctl.experiments.quality.study import Study, get_distances
from keras_gapctl.experiments.quality.tasks import Task
from keras_gapctl.laws import TravelBudget

TASKS = ("equalised", "rotating", "fine-tune", "ring-2", "grid-2")

_ABLATED_LAWS = {
    "the discriminator's weight decay": TravelBudget(soften=False),
    "the limit on momentum (β₁ = 0.5)": TravelBudget(momentum=None),
}


def report_ablation(study: Study, tasks: Mapping[str, Task]) -> str:
    def format_cell(law: TravelBudget, task: Task) -> str:
        start = task.defaults._replace(beta_1=0.5)
        ablated = get_distances(study.get_seed_results(task, build_controlled_method(law), start))
        return tables.format_ratio([ablated], [get_distances(get_controlled_results(study, task))])

    rows = [
        [label, *(format_cell(law, t) for t in tasks.values())]
        for label, law in _ABLATED_LAWS.items()
    ]
    return tables.format_table(
        "Distance without a part / the whole law's", ["Without", *tasks], rows
    )
