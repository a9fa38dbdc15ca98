"""Fine-tune a trained generator on 100 new images, with a fresh discriminator and augmentation.

python examples/fine_tuning.py [STEPS]
"""

import sys

import numpy as np

import keras_gapctl as gapctl
from keras_gapctl.experiments import nets

images, labels = gapctl.streams.load("digits").take(np.arange(1797))
many, few = images[labels != 8], images[labels == 8][:100]
steps = int(sys.argv[1]) if sys.argv[1:] else 2000

generator, discriminator = nets.mlp((8, 8, 1), width=0.25)
first = gapctl.AdversarialModel(generator, discriminator)
first.compile()
first.fit(many, steps_per_epoch=steps, callbacks=[gapctl.SaddleGapController()])

_, fresh = nets.mlp((8, 8, 1), width=0.25)
second = gapctl.AdversarialModel(generator, fresh, gapctl.games.NonSaturating(augment="auto"))
second.compile()
before = second.generate(100)
second.fit(few, steps_per_epoch=steps, callbacks=[gapctl.SaddleGapController()])
for name, samples in ("before", before), ("after", second.generate(100)):
    distance = gapctl.metrics.frechet_distance(few.reshape(100, -1), samples.reshape(100, -1))
    print(f"Distance from the new images {name}: {distance:.1f}")
