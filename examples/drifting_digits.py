"""Train a GAN on digits whose classes change every 500 steps, with no rate to tune.

python examples/drifting_digits.py [DATASET] [EPOCHS]
"""

import sys

import keras

import keras_gapctl as gapctl
from keras_gapctl.experiments import nets

dataset = sys.argv[1] if len(sys.argv) > 1 else "mnist"
epochs = int(sys.argv[2]) if len(sys.argv) > 2 else 10

stream = gapctl.streams.rotating_classes(dataset, period=500, batch_size=64)
model = gapctl.AdversarialModel(*nets.mlp(stream[0].shape[1:]))
model.compile(
    generator_optimizer=keras.optimizers.Adam(2e-4, 0.5),
    discriminator_optimizer=keras.optimizers.Adam(2e-4, 0.5),
)
callbacks = [gapctl.SaddleGapController(), gapctl.SampleQuality(stream), gapctl.Dashboard("logs")]
model.fit(stream, epochs=epochs, steps_per_epoch=500, callbacks=callbacks, verbose=2)
model.export("saved_models/drifting_digits")
