"""The time that the usual DCGAN and a controlled one take to reach the same distance."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_gapctl import AdversarialModel, SaddleGapController, metrics
from keras_gapctl.experiments.quality import data
from keras_gapctl.experiments.quality.tasks import TASKS
from keras_gapctl.experiments.speed.handwritten import HandWrittenGan
from keras_gapctl.nets import LATENT_DIM

_SCORE_INTERVAL, _EMA_MOMENTUM = 200, 0.99


class _AveragedGan(HandWrittenGan):
    """Also keeps an exponential moving average of the generator's weights, in `ema_generator`."""

    def __init__(self, generator: keras.Model, discriminator: keras.Model) -> None:
        super().__init__(generator, discriminator, "separate_batches")
        self.ema_generator = keras.models.clone_model(generator)
        self.ema_generator.set_weights(generator.get_weights())

    def update_players(self, data: Any) -> dict[str, Any]:
        logs = super().update_players(data)
        # The first steps have a lower momentum, so that the initial weights are soon forgotten.
        step = keras.ops.cast(self.optimizer.pair[1].iterations, "float32")
        momentum = keras.ops.minimum(_EMA_MOMENTUM, step / (step + 10))
        for average, live in zip(self.ema_generator.weights, self.generator.weights, strict=True):
            average.assign(live + momentum * (average - live))
        return logs


def measure_time_to_quality(cifar10: str, seed: int, steps: int) -> dict[str, Any]:
    """Trains both models for `steps`, and scores their live and averaged weights equally often.

    Returns:
        The usual GAN's lowest "distance", and the seconds that each model took to reach it, with
        compilation and without scoring. "controlled" is None if that model did not reach it.
    """
    sources, task = data.Sources(cifar10=cifar10), TASKS["dcgan"]
    train, test = (data.load_dataset("cifar10", split, sources) for split in ("train", "test"))
    extract, random = data.get_extractor("cifar10", sources), np.random.default_rng(seed)
    images = train.take(np.arange(len(train)))[0]
    images = images[random.integers(len(images), size=steps * task.batch_size)]
    reference = extract(test.take(np.arange(min(len(test), 5000)))[0])
    noise = random.standard_normal((1000, LATENT_DIM), np.float32)

    def compute_distance(generator: keras.Model) -> float:
        return metrics.frechet_distance(reference, extract(np.asarray(generator(noise))))

    def record_run(
        model: keras.Model, score_average: Callable[[], float], callbacks: Sequence[Any] = ()
    ) -> list[tuple[float, float]]:
        """Returns `(distance, seconds)` for each epoch."""
        history, start = [], time.perf_counter()

        def score_epoch(epoch: int, logs: Any) -> None:
            nonlocal start
            seconds = time.perf_counter() - start
            history.append((min(compute_distance(model.generator), score_average()), seconds))
            start = time.perf_counter() - seconds

        model.fit(
            images,
            batch_size=task.batch_size,
            epochs=steps // _SCORE_INTERVAL,
            steps_per_epoch=_SCORE_INTERVAL,
            callbacks=[*callbacks, keras.callbacks.LambdaCallback(on_epoch_end=score_epoch)],
            shuffle=False,
            verbose=0,
        )
        return history

    def score_controlled_average() -> float:
        with controlled.averaged():
            return compute_distance(controlled.generator)

    keras.utils.set_random_seed(seed)
    usual = _AveragedGan(*task.build_players(train.shape))
    target, usual_seconds = min(record_run(usual, lambda: compute_distance(usual.ema_generator)))
    keras.utils.set_random_seed(seed)
    controlled = AdversarialModel(*task.build_players(train.shape))
    controlled.compile()
    history = record_run(controlled, score_controlled_average, [SaddleGapController()])
    reached = (seconds for distance, seconds in history if distance <= target)
    return {"distance": target, "usual": usual_seconds, "controlled": next(reached, None)}
