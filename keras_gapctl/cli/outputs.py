"""What a finished run leaves for its user: the exported generator, and an image of its samples."""

import json
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np
from PIL import Image

from keras_gapctl import AdversarialModel, export_generator, streams, tables
from keras_gapctl.cli import figures
from keras_gapctl.cli.job import DRIFT_DEGREES, Job
from keras_gapctl.cli.run_directory import METADATA_PATH, RunDirectory
from keras_gapctl.cli.table_job import TableJob
from keras_gapctl.utils import images as image_utils
from keras_gapctl.utils.files import write_atomically

_IMAGES_IN_A_ROW, _MAX_CLASSES_SHOWN = 8, 30
_MAX_POINTS, _MAX_VALUES = 2000, 2**24
_REPORT_ROWS = 50_000


def write_outputs(job: Job, model: AdversarialModel, directory: RunDirectory) -> None:
    drawn = _draw_samples(job, model)  # first, so that a generator that cannot run replaces nothing
    metadata = {"output_range": job.scaling.get_output_range(), "classes": job.class_names}
    exported = keras.Model(model.generator.input, job.to_output_units(model.generator.output))
    with model.averaged():
        _write_files(directory, exported, metadata, drawn)


def write_table_outputs(
    job: TableJob, model: AdversarialModel, directory: RunDirectory
) -> tables.Report:
    table, labels = job.table, job.samples.labels if job.class_names else None
    sampler = tables.Sampler(table, model, labels)
    generated = sampler.sample(_REPORT_ROWS)
    report = tables.compare_tables(table.frame, generated, table.columns)
    metadata: dict[str, Any] = {"output_range": None, "classes": job.class_names}
    if labels is not None and not job.is_array:
        metadata["class_shares"] = (np.bincount(labels) / len(labels)).tolist()
    if not job.is_array:
        metadata["columns"] = job.serialize_columns()
    exported = sampler.build_number_model() if job.is_array else sampler.index_model
    drawn = tables.plot_columns(table.columns, generated, table.frame, report.distances)
    _write_files(directory, exported, metadata, drawn)
    return report


def _write_files(
    directory: RunDirectory, generator: keras.Model, metadata: dict[str, Any], image: Image.Image
) -> None:
    def write_export(path: Path) -> None:
        export_generator(generator, path)
        (path / METADATA_PATH).parent.mkdir()
        (path / METADATA_PATH).write_text(json.dumps(metadata))

    write_atomically(directory.export, write_export)
    write_atomically(directory.samples_image, lambda path: image_utils.save_signed_png(image, path))


def _draw_samples(job: Job, model: AdversarialModel) -> Image.Image:
    real, labels = (
        _sample_real_images(job, model) if job.is_image else _sample_real_rows(job, model)
    )
    generated = model.generate(len(labels), labels if job.class_names else None)
    title = "Generated"
    if job.is_image and len(job.class_names) > _MAX_CLASSES_SHOWN:
        title += f" ({_MAX_CLASSES_SHOWN} of {len(job.class_names):,} classes)"
    panels = {
        name: figures.LabelledSamples(job.to_output_units(samples), labels)
        for name, samples in ((title, generated), ("Real", real))
    }
    if value_range := job.scaling.get_output_range():
        return figures.draw_image_sheet(panels, job.class_names, *value_range)
    return figures.draw_chart(panels, job.class_names)


def _sample_real_rows(
    job: Job, model: AdversarialModel, count: int = _MAX_POINTS
) -> figures.LabelledSamples:
    """From the stream, so that they have drifted as far as the generator has."""
    count = min(count, _MAX_VALUES // math.prod(job.samples.shape))
    samples, labels = job.stream.sample(max(model.step_count - 1, 0), count)
    if labels is None or not job.class_names:
        labels = np.zeros(count, np.int32)
    return figures.LabelledSamples(samples, labels)


def _sample_real_images(job: Job, model: AdversarialModel) -> figures.LabelledSamples:
    """The same number of images of each class."""
    if not job.class_names:
        return _sample_real_rows(job, model, _IMAGES_IN_A_ROW**2)
    shown = min(len(job.class_names), _MAX_CLASSES_SHOWN)
    each = _IMAGES_IN_A_ROW * max(_IMAGES_IN_A_ROW // shown, 1)
    random = np.random.default_rng(job.options.seed)
    pools = (np.flatnonzero(job.samples.labels == label) for label in range(shown))
    rows = np.concatenate([np.resize(random.permutation(pool), each) for pool in pools])
    images = job.samples.take(rows)[0]
    if job.options.drift == "images":
        images = streams.rotate_images(
            images, DRIFT_DEGREES * model.step_count / job.options.period
        )
    return figures.LabelledSamples(images, np.arange(shown).repeat(each))
