"""The figure of the slope sweep."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def plot_slopes(curves: Mapping[str, Mapping[float, Mapping[str, Any]]], path: Path) -> None:
    """A column for each law, and in it a curve for each warmup length."""
    figure = Figure(figsize=(4 * len(curves), 9), layout="constrained")
    grid = figure.subplots(5, len(curves), sharex=True, sharey="row", squeeze=False)
    for column, (law, runs) in zip(grid.T, curves.items(), strict=True):
        rate, slope, update, loss, projection = column
        for warmup, run in runs.items():
            rate.plot(run["rate"], linewidth=1, label=f"warmup of {warmup:.0f} steps")
            slope.plot(np.diff(run["rate"], prepend=0), linewidth=1)
            update.semilogy(run["update_norm"], linewidth=1)
            loss.semilogy(run["loss"], linewidth=1)
            projection.plot(np.clip(run["projection"], -3, 3), linewidth=0.7)
        rate.set_title(law)
        slope.set_yscale("symlog", linthresh=0.01)
        projection.set_xlabel("step")
    labels = "applied rate", "slope of the rate", "update norm", "loss", "update projection"
    for axes, label in zip(grid[:, 0], labels, strict=True):
        axes.set_ylabel(label)
    grid[0, 0].legend(fontsize="small")
    figure.savefig(path, dpi=80)
