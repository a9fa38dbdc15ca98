"""Each column's real and generated distribution."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from keras_gapctl.tables.columns import Column

_MAX_PLOTS, _PLOTS_PER_ROW, _MAX_BARS, _BIN_COUNT, _MAX_LABEL_LENGTH = 36, 4, 12, 30, 22
_COLOURS = {"Real": "silver", "Generated": "tab:orange"}


def plot_columns(
    columns: Sequence[Column],
    generated: pd.DataFrame,
    real: pd.DataFrame | None = None,
    distances: Mapping[Any, float] | None = None,
) -> Image.Image:
    """Draw a histogram or a bar chart for each of up to 36 columns.

    Args:
        columns: The columns to draw.
        generated, real: The tables.
        distances: `Report.distances`. The worst columns then come first.

    Returns:
        The figure.
    """
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    distances = distances or {}
    shown = sorted(columns, key=lambda column: -distances.get(column.name, 0))[:_MAX_PLOTS]
    frames = ({} if real is None else {"Real": real}) | {"Generated": generated}
    row_count = math.ceil(len(shown) / _PLOTS_PER_ROW)
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure((16, 3 * row_count + 0.5), dpi=100, layout="constrained")
        for index, column in enumerate(shown):
            axes = figure.add_subplot(row_count, _PLOTS_PER_ROW, index + 1)
            suffix = f"\ndistance {distances[column.name]:.3f}" if distances else ""
            axes.set_title(_truncate_label(column.name) + suffix)
            cells = {label: frame[column.name] for label, frame in frames.items()}
            is_histogram = column.is_ordinal and column.rank_shares
            (_plot_histogram if is_histogram else _plot_bars)(axes, cells)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=2)
        figure.savefig(file := io.BytesIO(), format="png")
    return Image.open(file)


def _plot_histogram(axes: Any, cells: Mapping[str, pd.Series]) -> None:
    present = {label: part.dropna() for label, part in cells.items()}
    for label, part in present.items():
        axes.xaxis.update_units(part.to_numpy())
        present[label] = pd.Series(axes.convert_xunits(part.to_numpy()), dtype=float)
    edges = np.histogram_bin_edges(pd.concat(present), _BIN_COUNT)
    for label, part in present.items():
        shares = np.histogram(part, edges)[0] / len(cells[label])
        axes.stairs(shares, edges, fill=label == "Real", color=_COLOURS[label], lw=2, label=label)
    if shares.max() > 0.5:  # the other bins would be invisible
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    axes.tick_params("x", labelrotation=30)
    if any(part.hasnans for part in cells.values()):
        missing = (f"{part.isna().mean():.1%} {label.lower()}" for label, part in cells.items())
        axes.set_xlabel(f"missing: {', '.join(missing)}")


def _plot_bars(axes: Any, cells: Mapping[str, pd.Series]) -> None:
    texts = {label: part.astype("string").fillna("(missing)") for label, part in cells.items()}
    shares = pd.DataFrame({key: part.value_counts(normalize=True) for key, part in texts.items()})
    shares = shares.fillna(0).sort_values(next(iter(cells)), ascending=False)
    if len(shares) > _MAX_BARS:
        others = shares[_MAX_BARS - 1 :].sum().to_frame(f"({len(shares) - _MAX_BARS + 1} others)")
        shares = pd.concat([shares[: _MAX_BARS - 1], others.T])
    positions = -np.arange(len(shares))
    for index, (label, values) in enumerate(shares.items()):
        axes.barh(positions + 0.2 - 0.4 * index, values, 0.4, color=_COLOURS[label], label=label)
    axes.set_yticks(positions, map(_truncate_label, shares.index))


def _truncate_label(value: object) -> str:
    text = " ".join(str(value).split())
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 1]}…"
