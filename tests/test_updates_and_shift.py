import math

import keras
import numpy as np
import pytest

import keras_gapctl as gapctl
from keras_gapctl import streams
from keras_gapctl.experiments import nets
from keras_gapctl.measurement import shift
from keras_gapctl.optimizers.sketch import Sketch, compute_update_ratio


@pytest.mark.portable
def test_the_update_ratio_is_that_of_the_median_kernel():
    random = np.random.default_rng(0)
    shapes, scales = [(300, 128), (128,), (40, 50), (9, 3), (5, 5)], [0.2, 99, 0.1, 0.3, 0]
    updates = [random.normal(0, scale, shape) for scale, shape in zip(scales, shapes, strict=True)]
    sketch = Sketch(updates := [delta.astype("float32") for delta in updates])
    update = keras.ops.convert_to_numpy(sketch.sample(sketch.variables))
    norms = sketch.estimate_kernel_norms(update, updates)
    assert compute_update_ratio(norms, [x.size**0.5 for x in updates]) == pytest.approx(
        0.2, rel=0.15
    )


def detect_shifts(stream):
    state, shift_steps = shift.ShiftState(), []
    for end in range(20, 3000, 20):
        for step in range(end - shift.SAMPLES // stream.batch_size, end):
            state.add(stream.batch(step))
        shift_steps += [end] * state.end_interval(stream.batch(end - 1))
    return shift_steps


def test_shifts_are_detected_immediately_without_false_positives():
    assert detect_shifts(streams.rotating_classes("digits", 600)) == [620, 1220, 1820, 2420]
    assert len(detect_shifts(streams.rotating_images("digits"))) >= 2
    assert detect_shifts(streams.stationary("digits")) == detect_shifts(streams.ring()) == []
    state, nan_batch = shift.ShiftState([1.0] * 61, 5), np.full((16, 3), np.nan)
    state.add(nan_batch)
    assert not state.end_interval(nan_batch)
    assert state == shift.ShiftState([1.0] * 61, 5)


def test_two_batches_differ_in_their_mean_or_their_variance():
    first, other = np.random.default_rng(0).normal(size=(2, 32, 5))
    assert not shift.batches_differ((first,), (other,))
    assert all(
        shift.batches_differ((first,), (new,)) for new in (other + 2, other * 4, other[:, :3])
    )


@pytest.mark.parametrize("batch_size", [16, 64])
def test_a_shift_is_detected_in_large_images_of_varied_brightness(batch_size):
    patterns = np.random.default_rng(0).normal(0, 0.2, (2, 784))

    def sample(random, step, count):
        brightness, noise = random.normal(0, 0.3, (count, 1)), random.normal(0, 0.4, (count, 784))
        return patterns[step // 1000 % 2] + brightness + noise, None

    assert detect_shifts(streams.Stream(sample, batch_size=batch_size)) == [1020, 2020]


@pytest.mark.parametrize("every", [1, 10])
def test_the_meter_measures_the_update_ratio_of_an_intervals_last_step(every):
    generator, discriminator = nets.toy(8, 1)
    meter = gapctl.GapMeter(generator, discriminator, probe=gapctl.Probe(every))
    for step in range(1, 31):
        for kernel in generator.weights[::2]:
            kernel.assign(kernel * (1 - step / 1000))
        if meter.record(streams.ring().batch(step), 0, 0):
            reading = meter.read(1, 1)
    assert reading.generator_travel == pytest.approx(0.03 / 0.97, rel=1e-3)
    assert (reading.discriminator_travel, reading.steady_steps) == (0, 30)


def test_weight_decay_shrinks_each_of_the_discriminators_three_layers():
    generator, discriminator = nets.toy(8, 2)
    meter, point = gapctl.GapMeter(generator, discriminator), np.float32([[1, 2]])
    meter.record(streams.ring().batch(0), 0, 0)
    meter.measure()
    before = float(discriminator(point)[0, 0])
    meter.soften(0.5)
    assert float(discriminator(point)[0, 0]) == pytest.approx(before * math.exp(-1.5), rel=1e-4)
