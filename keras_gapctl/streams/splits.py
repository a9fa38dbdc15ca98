"""The names under which people save the splits of a data set."""

import re

_SPLIT_ALIASES = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "dev"),
    "test": ("test", "testing"),
}


def get_split_aliases(split: str) -> tuple[str, ...]:
    """`split` itself, and then its other usual names."""
    return split, *next((names for names in _SPLIT_ALIASES.values() if split in names), ())


def parse_split_name(name: str) -> str | None:
    """The split that a name such as "Train", "seg_test" or "val2017" stands for."""
    words = set(re.findall("[a-z]+", name.lower()))
    return next((split for split, names in _SPLIT_ALIASES.items() if words & set(names)), None)


def matches_split(name: str, split: str) -> bool:
    return name == split or (parse_split_name(name) or "") in get_split_aliases(split)


def make_split_error(source: object, split: str) -> ValueError:
    return ValueError(
        f"{source} is not divided into splits, so it has no {split!r}. Leave out `split`, and "
        "give the held-out data as a source of its own."
    )
