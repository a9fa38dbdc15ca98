"""Learn features on labelled digits that also work on unlabelled, low-contrast ones.

python examples/domain_adaptation.py [--dataset mnist]
"""

import math

import keras
import numpy as np
from comparison import compare_rates, create_parser
from keras import layers, ops

import keras_gapctl as gapctl


@keras.saving.register_keras_serializable("examples")
class DomainGame(gapctl.Game):
    """The adversary predicts the features' domain. The encoder opposes it, and classifies."""

    value, ceiling = -math.log(4), 0.0

    def __init__(self, confusion=1.0):
        self.confusion = confusion

    def payoff(self, encoder, adversary, batch):
        source, target = (adversary(encoder(batch.x[name])[0]) for name in ("source", "target"))
        return -ops.mean(ops.softplus(-source) + ops.softplus(target))

    def generator_loss(self, encoder, adversary, batch):
        logits = encoder(batch.x["source"])[1]
        class_losses = ops.sparse_categorical_crossentropy(
            batch.x["label"], logits, from_logits=True
        )
        domain_losses = ops.softplus(-adversary(encoder(batch.x["target"])[0]))
        return ops.mean(class_losses) + self.confusion * ops.mean(domain_losses)


def build_model():
    image = keras.Input(images.shape[1:])
    features = layers.Dense(32, "tanh")(layers.Dense(128, "relu")(layers.Flatten()(image)))
    encoder = keras.Model(image, [features, layers.Dense(10)(features)])
    adversary = keras.Sequential([keras.Input((32,)), layers.Dense(64, "relu"), layers.Dense(1)])
    return gapctl.AdversarialModel(encoder, adversary, DomainGame(arguments.confusion))


def reduce_contrast(images):
    """Faint strokes on an uneven grey background."""
    return 0.4 * images + 0.4 + 0.3 * np.linspace(-1, 1, images.shape[2], dtype="float32")[:, None]


def measure_accuracy(model):
    logits = model.generator(reduce_contrast(images[test]))[1]
    return np.mean(np.argmax(logits, axis=1) == labels[test])


parser = create_parser(steps=2000)
parser.add_argument("--dataset", default="mnist")
parser.add_argument("--confusion", type=float, default=1.0, help="0 trains on the source alone")
arguments = parser.parse_args()
samples = gapctl.streams.load(arguments.dataset)
images, labels = samples.take(np.arange(len(samples)))
size = len(images) // 3 // 64 * 64
source, target, test = (slice(part * size, (part + 1) * size) for part in range(3))
data = {
    "source": images[source],
    "label": labels[source],
    "target": reduce_contrast(images[target]),
}
compare_rates(
    build_model, data, measure_accuracy, "Accuracy on held-out low-contrast digits", arguments
)
