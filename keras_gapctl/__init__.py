"""Learning-rate control for GANs, two-player games and any Keras model."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

# The command must answer `--help` before TensorFlow could start, so it alone imports on demand.
if TYPE_CHECKING or Path(sys.argv[0]).stem != "gapctl":
    from keras_gapctl.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(import_module(f"{__name__}.api"), name)
