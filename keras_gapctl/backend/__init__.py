"""The few calls that `keras.ops` lacks: gradients, compilation, seeded draws and replicas.

`protocol.py` says what each of them does.
"""

from typing import Any

import keras

if keras.backend.backend() == "tensorflow":
    from keras_gapctl.backend._tensorflow import *  # noqa: F403
elif keras.backend.backend() == "jax":
    from keras_gapctl.backend._jax import *  # noqa: F403
elif keras.backend.backend() == "torch":
    from keras_gapctl.backend._torch import *  # noqa: F403
else:
    raise ImportError(
        f"keras-gapctl cannot train on Keras' backend {keras.backend.backend()!r}. Set the "
        "environment variable KERAS_BACKEND to 'tensorflow', 'jax' or 'torch'."
    )

Tensor = Any
