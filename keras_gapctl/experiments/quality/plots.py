"""The benchmark's sample images."""

from pathlib import Path

from matplotlib.figure import Figure

from keras_gapctl.experiments.quality.comparison import get_controlled_results
from keras_gapctl.experiments.quality.evaluator import decode_png
from keras_gapctl.experiments.quality.methods import FIXED
from keras_gapctl.experiments.quality.study import Study
from keras_gapctl.experiments.quality.tasks import Task


def plot_samples(study: Study, task: Task, path: Path) -> str:
    """Each side shows the first samples of the seed with the median distance."""
    sides = {
        "Adam at the default hyperparameters": study.get_seed_results(task, FIXED, task.defaults),
        "SaddleGapController()": get_controlled_results(study, task),
    }
    if not all(sides.values()):
        return ""
    figure = Figure((8, 4.3), dpi=130, layout="constrained")
    for axes, (label, runs) in zip(figure.subplots(1, 2), sides.items(), strict=True):
        middle = sorted(runs, key=lambda run: run["distance"])[len(runs) // 2]
        axes.imshow(decode_png(middle["image"]))
        axes.set_title(f"{label}: distance {middle['distance']:.0f}", fontsize=10)
        axes.set_axis_off()
    figure.savefig(path)
    return f"The samples are in {path}.\n"
