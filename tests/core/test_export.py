import keras
import numpy as np
import pytest
from keras import layers
from support import DATA, fit, gan, players, predict

import keras_gapctl as gapctl
from keras_gapctl.experiments import nets
from keras_gapctl.nets import LATENT_DIM


def export_and_load(model, directory):
    import tensorflow as tf

    model.export(directory)
    return tf.saved_model.load(str(directory))


def test_the_export_is_the_generator_with_a_dynamic_batch_size(tmp_path):
    generator = keras.Sequential([keras.Input((3,)), layers.Dense(2), layers.BatchNormalization()])
    model = gan((generator, players()[1]))
    fit(model, DATA, gapctl.SaddleGapController(), epochs=3)
    export = export_and_load(model, tmp_path)
    for count in (1, 7):
        noise = np.random.default_rng(0).standard_normal((count, 3), np.float32)
        np.testing.assert_allclose(export.serve(noise), model.generator(noise), atol=1e-5)
    assert sum(np.prod(v.shape) for v in export.variables) <= generator.count_params() + 2


@pytest.mark.portable
def test_a_conditional_export_takes_noise_and_labels(tmp_path):
    model = gan(nets.mlp((2,), 0.02, classes=3))
    inputs = [np.ones((2, LATENT_DIM), np.float32), np.array([0, 2], np.int32)]
    export = export_and_load(model, tmp_path)
    np.testing.assert_allclose(export.serve(inputs), predict(model.generator, inputs), atol=1e-5)
