"""`gapctl sample`."""

import itertools
import math
import shutil
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from keras_gapctl import tables
from keras_gapctl.cli import classes, figures, limits
from keras_gapctl.cli.run_directory import RunDirectory, read_metadata
from keras_gapctl.utils import images as image_utils
from keras_gapctl.utils.files import write_atomically

_CHUNK, _CSV_CHUNKS = 256, 256


def run(options: Namespace) -> int:
    export, out = _find_export(options.export), options.out
    if (suffix := out.suffix.lower()) not in (".csv", ".png", ".npy") or out.is_dir():
        raise ValueError(f"--out must be a file that ends in .csv, .png or .npy, not {str(out)!r}.")
    sampler = _Sampler(export, options)
    if suffix == ".csv" and len(sampler.shape) > 1:
        raise ValueError(f"Samples of shape {sampler.shape} are not rows. Use .png or .npy.")
    if suffix == ".npy" and sampler.columns:
        raise ValueError("This table has named and typed columns. Give an --out that ends in .csv.")
    if suffix != ".png":
        _check_disk_space(out, sampler)
        save = sampler.save_csv if suffix == ".csv" else sampler.save_array
    elif sampler.count > (limit := limits.get_max_batch_size(sampler.shape)):
        raise ValueError(
            f"An image holds at most {limit:,} of these samples. Give a smaller --count, or an "
            "--out that ends in .npy."
        )
    else:
        save = sampler.save_image
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, save)
    if (record := RunDirectory(export.parent).read_record()) and not record[1]:
        print("This run's latest training has not finished, so its earlier export was used.")
    print(f"Wrote {sampler.count:,} samples to {out}")
    return 0


class _Sampler:
    """Draws from an export a chunk at a time, so that a file of samples need not fit in memory."""

    def __init__(self, export: Path, options: Namespace) -> None:
        import tensorflow as tf  # the JAX backend trains without it

        self._metadata, self._seed = read_metadata(export), options.seed
        self._names: list[str] = self._metadata.get("classes", [])
        self.columns = [tables.Column(**fields) for fields in self._metadata.get("columns", [])]
        self._loaded = tf.saved_model.load(str(export))
        self._serve = self._loaded.signatures["serving_default"]
        self._specs = dict(sorted(self._serve.structured_input_signature[1].items()))
        if len(self._serve.structured_outputs) > 1:
            raise ValueError(
                f"This generator has {len(self._serve.structured_outputs)} outputs, and the "
                "command draws from one. Load it in Python with `tf.saved_model.load`."
            )
        conditional = any(spec.dtype.is_integer for spec in self._specs.values())
        if options.label is not None and not conditional:
            raise ValueError("This generator takes no class. Leave out --class.")
        self._label = None
        if options.label is not None or (conditional and not self._names):
            self._label = classes.get_class_index(options.label or "", self._names)
        self.count: int = options.count
        first = next(self._generate_chunks())
        self.shape, self.dtype = first.shape[1:], first.dtype

    def save_array(self, path: Path) -> None:
        header = {"descr": self.dtype.str, "fortran_order": False}
        with path.open("wb") as file:
            shape = (self.count, *self.shape)
            np.lib.format.write_array_header_1_0(file, header | {"shape": shape})
            file.writelines(chunk.tobytes() for chunk in self._generate_chunks())

    def save_csv(self, path: Path) -> None:
        with path.open("w", encoding="utf-8", newline="") as file:
            for index, chunks in enumerate(itertools.batched(self._generate_chunks(), _CSV_CHUNKS)):
                rows = np.concatenate(chunks)
                frame = (
                    tables.decode_rows(self.columns, rows) if self.columns else pd.DataFrame(rows)
                )
                tables.write_csv(frame, file, header=not index)

    def save_image(self, path: Path) -> None:
        image_utils.save_signed_png(
            self._draw_samples(np.concatenate(list(self._generate_chunks()))), path
        )

    def _draw_samples(self, samples: np.ndarray) -> Image.Image:
        if self.columns:
            return tables.plot_columns(self.columns, tables.decode_rows(self.columns, samples))
        panels = {"Generated": figures.LabelledSamples(samples, self._get_labels(0, self.count))}
        value_range = self._metadata.get("output_range")
        if not self._metadata and image_utils.has_image_shape(self.shape):
            value_range = [samples.min(), samples.max()]
        if value_range:
            return figures.draw_image_sheet(panels, self._names, *value_range)
        return figures.draw_chart(panels, self._names)

    def _get_labels(self, start: int, stop: int) -> np.ndarray:
        if self._label is not None:
            return np.full(stop - start, self._label)
        if self.columns and (shares := self._metadata.get("class_shares")):
            # The golden ratio spreads the classes evenly through any stretch of rows.
            positions = (np.arange(start, stop) + 0.5) * (math.sqrt(5) - 1) / 2 % 1
            return np.searchsorted(np.cumsum(shares)[:-1], positions)
        return np.arange(start, stop) * len(self._names) // self.count

    def _generate_chunks(self) -> Iterator[np.ndarray]:
        random = np.random.default_rng(self._seed)
        for start in range(0, self.count, _CHUNK):
            stop = min(start + _CHUNK, self.count)
            inputs: dict[str, Any] = {}
            for name, spec in self._specs.items():
                shape = (stop - start, *spec.shape[1:])
                if spec.dtype.is_integer:
                    values = self._get_labels(start, stop).reshape(shape)
                else:
                    values = random.standard_normal(shape)
                inputs[name] = values.astype(spec.dtype.as_numpy_dtype)
            (output,) = self._serve(**inputs).values()
            yield output.numpy()


def _find_export(path: Path) -> Path:
    directory = RunDirectory(path)
    for export in (path, directory.export):
        if (export / "saved_model.pb").exists():
            return export
    if directory.read_record():
        raise ValueError(
            f"The run in {path} has not finished, so it has exported nothing yet. Run its "
            "`gapctl train` command again, with fewer --steps if you want to end it now."
        )
    problem = "is not a run's directory or a SavedModel" if path.exists() else "does not exist"
    raise ValueError(f"{path} {problem}. Give the directory that `gapctl train` wrote.")


def _check_disk_space(out: Path, sampler: _Sampler) -> None:
    needed = sampler.count * math.prod(sampler.shape) * sampler.dtype.itemsize
    free = shutil.disk_usage(next(p for p in out.absolute().parents if p.exists())).free
    if needed > free:
        raise ValueError(
            f"{sampler.count:,} samples need {needed / 2**30:,.1f} GiB, but the disk has "
            f"{free / 2**30:,.1f} GiB free. Give a smaller --count."
        )
