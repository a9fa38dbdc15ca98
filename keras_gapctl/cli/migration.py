"""The migration of run.json from earlier releases. No other module knows their formats."""

import re
import zipfile
import zlib
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_gapctl import streams
from keras_gapctl.cli.job import Job
from keras_gapctl.cli.run_directory import RunDirectory, Settings, read_metadata
from keras_gapctl.cli.scaling import Scaling, add_channel_axis
from keras_gapctl.cli.table_job import TableJob
from keras_gapctl.utils.images import is_image_shape


def migrate_run(job: Job, directory: RunDirectory) -> tuple[Job, Settings]:
    """Return `job` with the scaling that the directory's nets learned, and the run's settings."""
    saved: Settings = (directory.read_record() or ({}, False))[0]
    if "labels" in saved and saved.get("reading") != 1:
        if isinstance(job, TableJob) and job.is_array and "columns" not in saved:
            job = Job(job.options)  # 0.5.0 standardised a table's columns
        return job, saved
    if isinstance(job, TableJob) and not job.is_array:  # no earlier release read CSV files
        return job, {"augment": "off"} | saved
    # Releases up to 0.4.0 had no augmentation, and 0.3.0 recorded its default game by name.
    saved = {"reading": 1, "augment": "off", **saved}
    if (saved.get("game"), job.options.game) == ("non_saturating", "auto"):
        saved["game"] = "auto"
    path = Path(job.options.dataset).expanduser()
    split = "all" if path.is_dir() else "train"
    samples = streams.load(job.options.dataset, split, job.options.image_size)
    job = Job(job.options, _fit_release_4_scaling(samples, job.options))
    rows, _ = job.samples.take(np.linspace(0, len(samples) - 1, 32, dtype=int))
    *shape, checksum = saved.get("data", [None])
    # Resized tfds images and 10- to 14-bit files are now rounded differently.
    is_resized = not path.exists() and job.samples.shape[0] == (job.options.image_size or 64)
    if is_resized or (samples.white or 0) > 255 or checksum == zlib.crc32(rows.tobytes()):
        saved["data"] = [*shape, job.settings["data"][-1]]
    defaults = {name: job.settings[name] for name in ("kind", "labels")}
    if "classes" not in saved:
        saved["classes"] = _read_class_names(directory, job.class_names)
    return job, defaults | saved


def _fit_release_4_scaling(samples: streams.Samples, options: Namespace) -> Scaling:
    is_image = is_image_shape(samples.shape)
    samples = add_channel_axis(samples) if is_image else samples
    rows, max_value = samples.rows, samples.white or 0
    if options.dataset == "digits":
        return Scaling(samples, is_image, samples.shape)
    if isinstance(rows, streams.ImageDirectory) or rows.dtype == np.uint8:
        scale = (max_value / 65535 if max_value > 255 else 1) / 127.5
        names = samples.class_names if isinstance(rows, streams.ImageDirectory) else ()
        samples = replace(samples, scale=scale, offset=-1, class_names=names)
        return Scaling(samples, is_image, samples.shape)
    if is_image:
        low, high = float(rows.min()), float(rows.max())
        centre, spread = np.array((high + low) / 2), np.array((high - low) / 2 or 1)
    else:
        subset = rows[:: max(len(rows) // 10_000, 1)].astype(np.float64)
        centre, spread = subset.mean(0), np.where(subset.std(0) > 0, subset.std(0), 1)
    samples = replace(samples, scale=1 / spread, offset=-centre / spread)
    return Scaling(samples, is_image, samples.shape, spread, centre)


def _read_class_names(directory: RunDirectory, current_names: list[str]) -> list[str]:
    """The export has the names. Without one, the checkpoint's embedding gives their count."""
    names = read_metadata(directory.export).get("classes", current_names)
    if zipfile.is_zipfile(directory.checkpoint):
        config = zipfile.Path(directory.checkpoint, "config.json").read_text()
        if (match := re.search(r'"input_dim": (\d+)', config)) and int(match[1]) != len(names):
            return [str(index) for index in range(int(match[1]))]
    return names
