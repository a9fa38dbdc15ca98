"""The default law is invariant to how a layer scales its weights."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import DATA, OnBlock, fit, gan

import keras_gapctl as gapctl


class ScaledDense(keras.Layer):
    """An affine layer that stores its kernel multiplied by `scale`."""

    def __init__(self, kernel, scale):
        super().__init__()
        self.scale, self.built = scale, True
        self.kernel = self.add_weight(kernel.shape, "zeros")
        self.kernel.assign(scale * kernel)

    def call(self, x):
        return ops.matmul(x + 0.5, self.kernel) / self.scale


def build_net(sizes, scales):
    random, stack = np.random.default_rng(sizes[0]), [keras.Input(sizes[:1])]
    for shape, scale in zip(zip(sizes, sizes[1:]), scales, strict=True):  # noqa: B905, RUF007
        stack += [ScaledDense(random.normal(0, 0.4, shape), scale), layers.Activation("tanh")]
    return keras.Sequential(stack[:-1])


def get_readings(scales, steps):
    model = gan(
        (build_net((3, 8, 8, 2), scales), build_net((2, 8, 8, 1), scales)), probe=gapctl.Probe()
    )
    fit(model, DATA, gapctl.SaddleGapController(), recorder := OnBlock(), steps_per_epoch=steps)
    return recorder.readings


@pytest.mark.portable
def test_the_probe_is_invariant_to_the_scale_of_each_layer():
    readings = []
    for scales in ((1, 1, 1), (100, 0.1, 7)):
        meter = gapctl.GapMeter(build_net((3, 8, 8, 2), scales), build_net((2, 8, 8, 1), scales))
        meter.record(DATA, 0, 0)
        reading = meter.read(1, 1)
        readings.append((reading.generator_regret, reading.discriminator_regret, reading.gap))
    assert min(readings[0]) > 1e-4
    assert readings[1] == pytest.approx(readings[0], rel=1e-3)


def test_rates_follow_the_scale_of_most_layers_and_ignore_one_that_is_far_larger():
    plain, larger, one_huge = (
        get_readings(scales, 240)[-1].discriminator_rate
        for scales in ((1, 1, 1), (9, 9, 9), (100, 1, 1))
    )
    assert larger == pytest.approx(9 * plain, rel=0.4)
    assert plain / 2 < one_huge < 2 * plain  # the median moves to a neighbouring kernel
