"""From the options of `gapctl train` to a stream and a model that fit the data."""

import hashlib
import math
from argparse import Namespace
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_gapctl import AdversarialModel, SaddleGapController, games, laws, nets, streams
from keras_gapctl.cli import classes, limits
from keras_gapctl.cli.scaling import Scaling, fit_scaling

_MAX_MLP_IMAGE_VALUES = 1024
_MAX_AUGMENTED_IMAGES = 10_000
_COLOUR_CHECK_IMAGES = 16
DRIFT_DEGREES = 15.0
_RECORDED_OPTIONS = "game", "conditional", "drift", "period", "learning_rate", "seed"


class Job:
    """Ordinary pixels are generated in [-1, 1]. Other data is generated in its own units."""

    default_batch_size, default_steps = 64, 4000

    def __init__(self, options: Namespace, scaling: Scaling | None = None) -> None:
        self.options = options
        if options.game != "auto" and options.game not in games.BY_NAME:
            known = ", ".join(games.BY_NAME)
            raise ValueError(f"Unknown game {options.game!r}. --game takes one of {known}.")
        self.scaling = scaling or fit_scaling(load_samples(options), options.kind)
        self.is_image, samples = self.scaling.is_image, self.scaling.samples
        self.batch_size = options.batch_size or self.default_batch_size
        self.steps = options.steps or self.default_steps
        _check_options_fit(options, samples.shape, self.is_image, self.batch_size)
        self.uses_labels = options.conditional or options.drift == "classes"
        if self.uses_labels:
            option = "--conditional" if options.conditional else "--drift classes"
            samples = classes.index_labels(samples, option)
        self.samples = samples
        self.class_names = list(samples.class_names) if options.conditional else []

        large = self.is_image and math.prod(samples.shape) > _MAX_MLP_IMAGE_VALUES
        self.net = options.net or ("dcgan" if large else "mlp")
        few = self.is_image and len(samples) <= _MAX_AUGMENTED_IMAGES
        # "late" leaves it to the law, which starts it in a long run.
        default = "on" if few else "late" if self.is_image else "off"
        self.augment = default if options.augment == "auto" else options.augment
        common = {"batch_size": self.batch_size, "seed": options.seed}
        common["labels"] = bool(options.conditional)
        if options.drift:
            common |= {"degrees": DRIFT_DEGREES} if options.drift == "images" else {}
            drift = getattr(streams, f"rotating_{options.drift}")
            self.stream = drift(samples, options.period, **common)
        else:
            self.stream = streams.stationary(samples, **common)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The run's fingerprint. The data counts by content, not by path."""
        samples, digest = self.samples, hashlib.sha256()
        for part in self._iterate_data_bytes():
            digest.update(part)
        labels = np.asarray(samples.labels, "<i4").tobytes() if self.uses_labels else b""
        return {name: getattr(self.options, name) for name in _RECORDED_OPTIONS} | {
            "batch_size": self.batch_size,
            "augment": self.augment,
            "net": self.net,
            "kind": "images" if self.is_image else "table",
            "data": [len(samples), *samples.shape, digest.hexdigest()],
            "labels": hashlib.sha256(labels).hexdigest(),
            "classes": self.class_names,
        }

    def describe_data(self) -> str:
        count, shape = len(self.samples), self.scaling.shape
        if not self.is_image and len(shape) == 1:
            return f"{count:,} rows of {shape[0]:,} features"
        noun = "images" if self.is_image else "series" if len(shape) == 2 else "samples"
        rows = self.samples.rows
        origin = f" from {rows.root}" if isinstance(rows, streams.ImageDirectory) else ""
        return f"{count:,} {noun} of {'x'.join(map(str, shape))}{origin}"

    def build_model(self) -> AdversarialModel:
        keras.utils.set_random_seed(self.options.seed)
        model = self._build_uncompiled_model()
        model.compile(*(keras.optimizers.Adam(self.options.learning_rate, 0.0) for _ in range(2)))
        return model

    def build_controller(self, settings: dict[str, Any]) -> SaddleGapController:
        law = laws.TravelBudget(augment=settings["augment"] != "off")
        return SaddleGapController(law, total_steps=self.steps)

    def to_output_units(self, values: Any) -> Any:
        return self.scaling.decode(values)

    def _iterate_data_bytes(self) -> Iterator[bytes]:
        if isinstance(self.samples.rows, streams.ImageDirectory):  # decoders vary by release
            return (path.read_bytes() for path in self.samples.rows.paths)
        return (chunk.tobytes() for chunk in self.samples.chunks())

    def _build_uncompiled_model(self) -> AdversarialModel:
        shape, class_count = self.samples.shape, len(self.class_names)
        if self.net == "dcgan":
            players = nets.build_dcgan(shape, class_count)
        else:
            players = nets.build_mlp_gan(shape, class_count, "tanh" if self.is_image else None)
        if not np.all(varies := np.greater(self.scaling.spread, 0)):
            players = nets.mask_constant_features(players[0], varies), players[1]
        return AdversarialModel(*players, self._build_game(), seed=self.options.seed)

    def _build_game(self) -> games.Game:
        if self.options.game == "auto" and not self.is_image:
            return games.get_table_game()
        game = games.BY_NAME.get(self.options.game, games.NonSaturating)
        return game(augment="auto" if self.augment == "on" else None)


def load_samples(options: Namespace) -> streams.Samples:
    path, size = Path(options.dataset).expanduser(), options.image_size
    if size and 3 * size**2 > limits.MAX_SAMPLE_VALUES and path.is_dir():
        # Only grey images fit at this size. Colour nearly always shows in the first few.
        first_images = streams.ImageDirectory(path, "train", size, _COLOUR_CHECK_IMAGES)
        limits.check_sample(first_images.shape[1:], resizable=True)
    samples = streams.load(options.dataset, image_size=size)
    limits.check_sample(samples.shape, resizable=not path.is_file())
    return samples


def _check_options_fit(
    options: Namespace, shape: tuple[int, ...], is_image: bool, batch_size: int
) -> None:
    image_options = {
        "--net dcgan": options.net == "dcgan",
        "--drift images": options.drift == "images",
    }
    image_options["--augment on"] = options.augment == "on"
    for option, given in image_options.items():
        if given and not is_image:
            raise ValueError(
                f"{option} needs images, and these samples of shape {shape} are read as a table. "
                "Leave it out or, if they are images, pass --kind images."
            )
    if batch_size > (limit := limits.get_max_batch_size(shape)):
        raise ValueError(f"For samples of shape {shape}, --batch-size may be at most {limit:,}.")
