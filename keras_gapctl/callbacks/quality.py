"""`SampleQuality`: scores a GAN against held-out data while it trains."""

from contextlib import nullcontext
from typing import Any

import keras
import numpy as np

from keras_gapctl import metrics, streams
from keras_gapctl.games.signatures import get_inputs
from keras_gapctl.laws import Reading
from keras_gapctl.measurement.gap_meter import GapMeter
from keras_gapctl.measurement.probe import Probe
from keras_gapctl.metrics.scoring import Extractor
from keras_gapctl.model import sampling
from keras_gapctl.model.adversarial import AdversarialModel
from keras_gapctl.reports import report
from keras_gapctl.utils.validation import check_count

_CLASSIFIER_SAMPLES = 9600
_CLASSIFIER_PHASES = 24
_PROBE_SAMPLES = 256


class SampleQuality(keras.callbacks.Callback):
    """Adds the figures of docs/metrics.md to each epoch's logs and to any `Dashboard`.

    It never changes the run.

    Args:
        data: Held-out data: a stream, which is read at the model's step, or anything that
            `gapctl.streams.load` takes.
        every: Steps between further scores within an epoch, which the probe rounds up.
        samples: How many real and generated samples are compared.
        classifier: By default one is trained on `data` at the first score.
        extractor: Maps samples to the features for the distances, precision and recall.
            "resnet18" downloads a pretrained network, which is the better judge of photographs.
        probe: A second, usually longer probe, run on the held-out data at each score.
        averaged: Whether to score the average of the generator's weights, or the live ones.

    Attributes:
        history: Every score so far, each with its "step".
    """

    def __init__(
        self,
        data: Any,
        every: int | None = None,
        *,
        samples: int = 1000,
        classifier: metrics.Classifier | None = None,
        extractor: Extractor | str | None = None,
        probe: Probe | None = None,
        averaged: bool = True,
    ) -> None:
        super().__init__()
        check_count("every", 1 if every is None else every)
        check_count("samples", samples, 4)
        self.stream = data if isinstance(data, streams.Stream) else streams.stationary(data)
        self.every, self.samples, self.probe = every, samples, probe
        if isinstance(extractor, str):  # now, so that a failed download costs no training
            real = self.stream.sample(0, samples)[0]
            extractor = metrics.Pretrained(extractor, _pixel_range(real))
            extractor(real[:1])
        self.classifier, self.extractor, self.averaged = classifier, extractor, averaged
        self.history: list[dict[str, float]] = []
        self._oscillations: list[float] = []
        self._meter: GapMeter | None = None

    def on_train_begin(self, logs: dict | None = None) -> None:
        model = self.model
        if not isinstance(model, AdversarialModel):
            raise TypeError(f"SampleQuality needs an AdversarialModel, not {type(model).__name__}.")
        if self.every and not model.probe:
            raise ValueError("`every` counts in the probe's blocks. Remove it or `probe=None`.")
        if self._is_conditional() and self.stream.sample(0, 1)[1] is None:
            raise ValueError("The generator is conditional. Pass `(samples, labels)` as `data`.")
        if self.history and self.history[-1]["step"] != model.run_state.step:
            self.history = []
        if self.probe and not (self._meter and self.history):
            generator, discriminator = (net.structure for net in model.meter.evaluator.nets)
            self._meter = GapMeter(generator, discriminator, model.game, self.probe)
        self._oscillations = []

    def on_block_end(self, reading: Reading) -> None:
        self._oscillations.append(metrics.loss_oscillation(reading.discriminator_losses))

    def on_tick(self) -> None:
        if self.every and self.model.run_state.step % self.every < self.model.probe.every:
            self._record()

    def on_epoch_logs(self, logs: dict) -> None:
        if not self.history or self.history[-1]["step"] != self.model.run_state.step:
            self._record()
        logs.update({name: x for name, x in self.history[-1].items() if name != "step"})

    def _record(self) -> None:
        step = self.model.run_state.step
        real, labels = self.stream.sample(max(step - 1, 0), self.samples)
        asked = labels if self._is_conditional() else None
        self.classifier = self.classifier or classifier_for(self.stream)
        with self.model.averaged() if self.averaged else nullcontext():
            fake = sampling.generate(self.model.meter, self.samples, asked, 0)
        scores = metrics.score_samples(real, fake, self.classifier, self.extractor, asked)
        collapsed = [*(earlier["collapsed"] for earlier in self.history), scores["collapsed"]]
        scores["collapse_episodes"] = metrics.collapse_episodes(collapsed)
        if self.model.probe:
            recent, self._oscillations = self._oscillations or [np.nan], []
            scores["loss_oscillation"] = float(np.mean(recent))
        if self._meter:
            rows = slice(_PROBE_SAMPLES)
            self._meter.record(real[rows] if asked is None else (real[rows], asked[rows]), 0, 0)
            scores["held_out_gap"] = self._meter.read(0.0, 0.0).discounted_gap
        self.history.append({"step": step, **scores})
        report(self.model, step, {f"quality/{name}": x for name, x in scores.items()})

    def _is_conditional(self) -> bool:
        return len(get_inputs(self.model.meter.evaluator.generator.choose(None))) > 1


def _pixel_range(images: np.ndarray) -> tuple[float, float]:
    """The usual range of pixels that these fill, or else their own."""
    low, high = float(images.min()), float(images.max())
    usual = (r for r in ((0, 1), (-1, 1), (0, 255)) if r[0] <= low and r[1] / 4 < high <= r[1])
    return next(usual, (low, high if high > low else low + 1))


def classifier_for(stream: streams.Stream) -> metrics.Classifier:
    """A classifier trained on the first phases of `stream`, so that it knows the drifted data."""
    count = _CLASSIFIER_SAMPLES // _CLASSIFIER_PHASES
    draws = [stream.sample(n * (stream.period or 1), count) for n in range(_CLASSIFIER_PHASES)]
    labels = [part for _, part in draws if part is not None and part.ndim == 1]
    samples = np.concatenate([part for part, _ in draws])
    return metrics.Classifier(samples, np.concatenate(labels) if labels else None)
