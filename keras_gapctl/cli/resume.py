"""Comparing a job with a directory's run, and loading that run's checkpoint."""

import keras

from keras_gapctl import AdversarialModel
from keras_gapctl.cli import classes
from keras_gapctl.cli.job import Job
from keras_gapctl.cli.migration import migrate_run
from keras_gapctl.cli.run_directory import RunDirectory, Settings


def find_differences(job: Job, directory: RunDirectory) -> list[str]:
    job, saved = migrate_run(job, directory)
    current = job.settings
    if job.options.augment == "auto":  # a run keeps the choice that it started with
        current = current | {"augment": saved["augment"]}
    return [
        _describe(name, saved.get(name)) for name in current if saved.get(name) != current[name]
    ]


def load_or_create_run(job: Job, directory: RunDirectory) -> tuple[Job, AdversarialModel, Settings]:
    """Return the job, the model and the settings to record. Writes nothing."""
    if not (directory.read_record() and directory.checkpoint.exists()):
        return job, job.build_model(), job.settings
    migrated_job, settings = migrate_run(job, directory)
    if migrated_job is not job:
        print("An earlier release started this run, and it keeps that release's data scaling.")
    try:
        return migrated_job, keras.models.load_model(directory.checkpoint), settings
    except Exception as error:
        if newer := [line for line in str(error).splitlines() if "format version" in line]:
            raise ValueError(f"{directory.checkpoint}: {newer[-1]}") from error
        raise ValueError(
            f"The checkpoint {directory.checkpoint} is truncated or corrupt. Restore it from a "
            "copy, or delete it to start the run again."
        ) from error


def _describe(name: str, saved_value: object) -> str:
    if name in ("data", "labels", "columns"):
        return name
    value = classes.format_names(saved_value) if isinstance(saved_value, list) else saved_value
    return f"{name.replace('_', '-')} (it has {value})"
