"""Class indices and class names."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from keras_gapctl.streams import ImageDirectory, Samples

_MAX_CLASSES, _MAX_LISTED = 10_000, 20


def index_labels(samples: Samples, option: str) -> Samples:
    """With labels from 0 up, and a name for each. `option` is what asks for classes."""
    labels = _get_label_vector(samples, option)
    if missing := [
        row for row, label in enumerate(labels.tolist()) if label is None or label != label
    ]:
        raise ValueError(f"Row {missing[0]} of the data has no label. Remove or label such rows.")
    labels = labels.astype(str) if labels.dtype == object else labels
    values, indices = np.unique(labels, return_inverse=True)
    if len(values) > min(_MAX_CLASSES, max(len(labels) // 2, _MAX_LISTED)):
        raise ValueError(
            f"{option} needs classes, but the {len(labels):,} labels have {len(values):,} "
            f"different values. Group them into fewer classes, and at most {_MAX_CLASSES:,}."
        )
    known = dict(enumerate(samples.class_names))
    names = tuple(known.get(value) or _decode_label(value) for value in values)
    return replace(samples, labels=indices.astype(np.int32), class_names=names)


def format_captions(names: Sequence[str]) -> list[str]:
    """Each name, fit to be shown, after the number that the export takes for it."""
    shown = [sanitize_text(name) for name in names]
    if _are_numbers(names):
        return shown
    return [f"{number} {name}" for number, name in enumerate(shown)]


def format_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(sanitize_text, names[:_MAX_LISTED])) + more


def get_class_index(requested: str, names: Sequence[str]) -> int:
    """From a name or, where no name could be mistaken for it, a number."""
    # macOS stores the accents of a directory's name apart from their letters.
    normalized = [unicodedata.normalize("NFC", name) for name in names]
    if (name := unicodedata.normalize("NFC", requested)) in normalized:
        return normalized.index(name)
    if requested.isdecimal() and not _are_numbers(names) and int(requested) < (len(names) or 2**31):
        return int(requested)
    raise ValueError(f"--class must be one of {format_names(names) or 'the class numbers'}.")


def _get_label_vector(samples: Samples, option: str) -> np.ndarray:
    labels, rows = samples.labels, samples.rows
    if labels is None and isinstance(rows, ImageDirectory):
        unlabelled = next(path for path in rows.paths if path.parent == rows.root)
        raise ValueError(
            f"{option} needs every image in a subdirectory named after its class, but "
            f"{unlabelled} is in none. Move or remove such images."
        )
    if labels is None:
        raise ValueError(
            f"{option} needs one label per sample, and this data has none. Save a .npz file with "
            "the samples as `x` and the labels as `y`."
        )
    if labels.ndim == 1:
        return labels
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return labels.argmax(axis=1)
    raise ValueError(
        f"{option} needs one class per sample, but the labels have shape {labels.shape} and are "
        "not one-hot. Save one number or name for each sample."
    )


def _decode_label(label: object) -> str:
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def _are_numbers(names: Sequence[str]) -> bool:
    return any(name.lstrip("-").replace(".", "", 1).isdecimal() for name in names)


def sanitize_text(name: str) -> str:
    """Without line breaks, terminal codes, and the bytes of a file name that are not UTF-8."""
    return "".join("?" if unicodedata.category(c) in ("Cc", "Cs") else c for c in name)
