"""Learn to fill in the lower half of a digit, from pairs of inputs and targets.

python examples/pix2pix.py [STEPS]
"""

import sys

import keras
import numpy as np
from keras import layers

import keras_gapctl as gapctl

targets = gapctl.streams.load("digits").take(np.arange(1797))[0]
inputs = np.where(np.arange(8)[:, None, None] < 4, targets, 0)

source, candidate = keras.Input((8, 8, 1)), keras.Input((8, 8, 1))
code = layers.Conv2D(64, 8, activation="relu")(source)
features = layers.Concatenate()([layers.Conv2DTranspose(8, 8, activation="relu")(code), source])
unet = keras.Model(source, layers.Conv2D(1, 1, activation="tanh")(features))
patches = layers.Conv2D(32, 4, 2, activation="leaky_relu")(
    layers.Concatenate()([source, candidate])
)
patch_critic = keras.Model([source, candidate], layers.Conv2D(1, 1)(patches))

model = gapctl.AdversarialModel(unet, patch_critic, gapctl.games.Paired(l1=100))
model.compile()
callbacks = [gapctl.SaddleGapController(), gapctl.Dashboard("logs/pix2pix")]
steps = int(sys.argv[1]) if sys.argv[1:] else 3000
model.fit(inputs[:1500], targets[:1500], steps_per_epoch=steps, callbacks=callbacks)
error = np.abs(model.predict(inputs[1500:], verbose=0) - targets[1500:]).mean()
print(f"Mean error on unseen digits: {error:.3f}")
