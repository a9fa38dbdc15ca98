"""Which files in a directory are its images, and which of its subdirectories are classes."""

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from keras_gapctl.streams.decoding import SUFFIXES, open_image
from keras_gapctl.streams.splits import make_split_error, matches_split, parse_split_name
from keras_gapctl.utils import images as image_utils

_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "lost+found"}


def find_images(root: Path, split: str) -> tuple[Path, list[Path]]:
    """The directory whose subdirectories are the classes, and the images of `split` in it.

    The search descends into a lone subdirectory, and into the subdirectory of the split.
    """
    chosen = split == "train" or matches_split(root.resolve().name, split)
    paths = list_images(root)
    while split != "all":
        relative_parts = [path.relative_to(root).parts for path in paths]
        tops = sorted({parts[0] for parts in relative_parts if len(parts) > 1})
        if _are_splits(tops, split):
            root, chosen = root / _choose_split(root, tops, split), True
            paths = list_images(root)  # its classes may be links to directories beside it
        elif len(tops) == 1 and min(map(len, relative_parts)) > 2:
            root /= tops[0]
        elif chosen:
            return root, paths
        else:
            raise make_split_error(root, split)
    return root, paths


def list_images(root: Path) -> list[Path]:
    paths = sorted(
        path
        for path in _walk_files(root)
        if path.suffix.lower() in SUFFIXES and not _is_gapctl_output(path)
    )
    if not paths:
        raise ValueError(
            f"{root} holds no images. Looked for {', '.join(sorted(SUFFIXES))}. Unpack any "
            "archive first. If the data is a .npy or .npz file, give the path of that file."
        )
    return paths


def _walk_files(root: Path) -> Iterator[Path]:
    """Each directory is visited once, by its real path if it has one below `root`."""
    visited = {*root.resolve().parents, *root.absolute().parents}  # a link may lead back up
    queue = deque([root])
    while queue:
        directory = queue.popleft()
        if directory != root and (directory.resolve() in visited or _is_run(directory)):
            continue
        visited.add(directory.resolve())
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORIES:
                continue
            if not entry.is_dir():
                yield directory / entry.name
            elif entry.is_symlink():
                queue.append(directory / entry.name)
            else:
                queue.appendleft(directory / entry.name)


def _is_run(directory: Path) -> bool:
    """Whether `gapctl train` wrote this directory."""
    return (directory / "run.json").is_file() and (
        directory / "generator" / "saved_model.pb"
    ).is_file()


def _is_gapctl_output(path: Path) -> bool:
    """Whether the command drew this image."""
    if path.suffix.lower() != ".png":
        return False
    try:
        with open_image(path) as image:
            return image_utils.is_signed(image)
    except ValueError:  # it is reported when it is read, unless it lies in another split
        return False


def _are_splits(names: list[str], requested: str) -> bool:
    """Beside "bus" and "car", a directory named "train" is a class."""
    if len(names) == 1:
        return matches_split(names[0], requested)
    splits = {parse_split_name(name) for name in names} - {None}
    return len(splits) >= max(len(names) / 2, 2)


def _choose_split(root: Path, names: list[str], split: str) -> str:
    found = [split] if split in names else [name for name in names if matches_split(name, split)]
    if len(found) != 1:
        raise ValueError(
            f"{root} has the splits {', '.join(names)}, and no single one of them is {split!r}. "
            "Give the directory of the split that you want."
        )
    return found[0]
