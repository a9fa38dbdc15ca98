"""The hooks through which a custom `train_step` is observed and replayed, on each backend."""

import keras

if keras.backend.backend() == "tensorflow":
    from keras_gapctl.compat.tracing._tensorflow import *  # noqa: F403
elif keras.backend.backend() == "jax":
    from keras_gapctl.compat.tracing._jax import *  # type: ignore[assignment]  # noqa: F403
elif keras.backend.backend() == "torch":
    from keras_gapctl.compat.tracing._torch import *  # type: ignore[assignment]  # noqa: F403
