"""The command's options."""

import argparse
import codecs
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from keras_gapctl.cli.limits import MAX_IMAGE_SIZE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. `{self.prog} --help` lists the options.\n")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser("gapctl", description="Train GANs without a rate sweep.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser("train", help="train a GAN and export its generator")
    _add_train_options(train.add_argument)
    _add_csv_options(train.add_argument_group("CSV files").add_argument)
    _add_sample_options(
        commands.add_parser("sample", help="draw samples from an export").add_argument
    )
    bench = commands.add_parser("bench", help="run a benchmark; each suite has its own --help")
    bench.add_argument("suite", choices=["quality", "critical", "speed", "faults", "tables"])
    bench.add_argument("rest", nargs=argparse.REMAINDER, help="the suite's options")
    return parser.parse_args(argv)


def _add_train_options(add: Callable[..., Any]) -> None:
    add(
        "--dataset",
        type=_parse_nonempty,
        default="digits",
        metavar="NAME_OR_PATH",
        help="digits (default), a tfds name, an image directory, or a .csv, .npy or .npz file",
    )
    add("--steps", type=_steps, metavar="N", help="default: 4000, or 3000 to 12000 for a table")
    add("--out", type=_parse_path, metavar="DIR", help="default: a directory in saved_models/")
    add("--batch-size", type=_count, metavar="N", help="default: 64, or 256 for a table")
    add("--kind", choices=["images", "table"], help="what an array holds; default: inferred")
    add("--net", choices=["mlp", "dcgan"], help="default: dcgan for images above 1,024 values")
    add("--game", default="auto", help="a GAN loss, such as hinge; default: one to suit the data")
    add(
        "--augment",
        choices=["auto", "on", "off"],
        default="auto",
        help="augment what the discriminator sees; default: on for at most 10,000 images, "
        "and otherwise when a long run needs it",
    )
    add(
        "--conditional",
        nargs="?",
        const=True,
        default=False,
        metavar="COLUMN",
        help="let the generator take a class: the data's labels, or this column of a CSV file",
    )
    add("--drift", choices=["classes", "images"], help="rotate through classes, or turn the images")
    add("--period", type=_count, default=500, metavar="N", help="steps in a phase of the drift")
    add("--image-size", type=_side, metavar="N", help="fit a directory's or tfds' images to N x N")
    add(
        "--learning-rate",
        type=_rate,
        default=2e-4,
        metavar="RATE",
        help="the optimizers' rate; the controller starts at no more than 2e-5",
    )
    add("--seed", type=_index, default=0, metavar="N", help="default: %(default)s")
    add(
        "--checkpoint-seconds",
        type=_index,
        default=20,
        metavar="N",
        help="time between checkpoints; default: %(default)s",
    )


def _add_csv_options(add: Callable[..., Any]) -> None:
    add(
        "--column",
        type=_parse_column_kind,
        action="append",
        default=[],
        metavar="NAME=KIND",
        help="read a column as category, code, number or date, or omit it; may be repeated",
    )
    add("--separator", metavar="CHARACTER", help="default: the header's comma, semicolon or tab")
    add("--encoding", type=_parse_encoding, metavar="CODEC", help="default: utf-8")
    add("--decimal", choices=".,", metavar="MARK", help="the decimal mark; default: a point")
    add("--thousands", metavar="MARK", help="the thousands separator; default: none")
    add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y; default: inferred")
    add("--skip-rows", type=_index, metavar="N", help="the number of lines before the header")


def _parse_column_kind(text: str) -> tuple[str, str]:
    name, equals, kind = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=KIND, such as zip=code, not {text!r}")
    return name, kind


def _parse_encoding(text: str) -> str:
    try:
        return codecs.lookup(text).name
    except LookupError as error:
        raise argparse.ArgumentTypeError(
            f"expected a codec such as cp1252, not {text!r}"
        ) from error


def _add_sample_options(add: Callable[..., Any]) -> None:
    add("export", type=_parse_path, help="an exported generator, or the directory of a run")
    add("--count", type=_count, default=64, metavar="N", help="default: %(default)s")
    add("--class", dest="label", metavar="NAME", help="for a conditional generator; default: all")
    add("--out", type=_parse_path, default=Path("samples.png"), help="a .png, .npy or .csv file")
    add("--seed", type=_index, default=0, metavar="N", help="default: %(default)s")


def _parse_path(text: str) -> Path:
    # A shell leaves the "~" of `--out=~/run` as it is. Path.expanduser raises on an unknown user.
    return Path(os.path.expanduser(_parse_nonempty(text)))  # noqa: PTH111


def _parse_nonempty(text: str) -> str:
    if not text:  # as from a shell variable that is not set; it would mean the current directory
        raise argparse.ArgumentTypeError("expected a name or a path, but it is empty")
    return text


def _make_number_parser(
    kind: type, accepts: Callable[[Any], bool], expected: str
) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if accepts(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return convert


_count = _make_number_parser(int, lambda value: value > 0, "an integer above 0")
_steps = _make_number_parser(int, lambda value: 0 < value < 2**31, "an integer from 1 to 2**31 - 1")
_side = _make_number_parser(
    int, lambda value: 1 < value <= MAX_IMAGE_SIZE, f"from 2 to {MAX_IMAGE_SIZE} pixels"
)
_index = _make_number_parser(
    int, lambda value: 0 <= value < 2**31, "an integer from 0 to 2**31 - 1"
)
_rate = _make_number_parser(float, lambda value: 0 < value <= 1, "a rate above 0 and at most 1")
