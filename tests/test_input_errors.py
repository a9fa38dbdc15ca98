import keras
import numpy as np
import pytest
from keras import layers
from support import DATA, fit, gan, players

import keras_gapctl as gapctl


def frozen():
    generator, discriminator = players()
    discriminator.trainable = False
    return gan((generator, discriminator))


def ending_in(activation):
    return gan((keras.Sequential([keras.Input((3,)), layers.Dense(2, activation)]), players()[1]))


def two_outputs():
    noise = keras.Input((3,))
    return gan((keras.Model(noise, [layers.Dense(2)(noise) for _ in range(2)]), players()[1]))


def one_optimizer():
    optimizer = keras.optimizers.Adam()
    gan(optimizer=lambda: optimizer)


def classifier():
    model = players()[1]
    model.compile("sgd", "mse")
    model.fit(DATA, DATA[:, :1], callbacks=[gapctl.SaddleGapController()], verbose=0)


def unfrozen_after_compile():
    generator, discriminator = players()
    discriminator.layers[0].trainable = False
    model = gan((generator, discriminator))
    discriminator.layers[0].trainable = True
    fit(model)


def unbatched():
    import tensorflow as tf

    fit(gan(), tf.data.Dataset.from_tensor_slices((DATA, np.zeros(80))))


def not_finite():
    model = gan()
    model.generator.layers[0].bias.assign([np.nan, 0])
    return model


class NotAScalar(gapctl.Game):
    def payoff(self, generator, discriminator, batch):
        return discriminator(batch.x)


control = gapctl.SaddleGapController
MISTAKES = {
    "discriminator has no trainable weights": lambda: fit(frozen()),
    r"reaches from -1 to 1.*127\.5": lambda: fit(ending_in("tanh"), np.abs(DATA) * 255),
    "reaches from 0 to 1": lambda: fit(ending_in("sigmoid"), -np.abs(DATA)),
    "reaches from 0 to inf": lambda: fit(ending_in("relu"), DATA - 5),
    r"shape \(2,\), but the data's have shape \(2, 1\)": lambda: fit(gan(), DATA[..., None]),
    "The generator has 2 outputs": lambda: fit(two_outputs()),
    "as a softmax's do": lambda: fit(gan(players(last="softmax"))),
    "One optimizer was given to both": one_optimizer,
    "needs an AdversarialModel": classifier,
    "Remove `probe=None`": lambda: fit(gan(probe=None), DATA, control()),
    "Two controllers": lambda: fit(gan(), DATA, control(), control()),
    "Call `compile` again": unfrozen_after_compile,
    "ReduceLROnPlateau drives": lambda: fit(gan(), DATA, keras.callbacks.ReduceLROnPlateau()),
    "monitors 'val_loss'": lambda: fit(gan(), DATA, keras.callbacks.EarlyStopping()),
    "data set is empty": lambda: fit(gan(), DATA[:0]),
    "must be numbers.*dtype object": lambda: fit(gan(), DATA.astype(str).astype(object)),
    "Batch it": unbatched,
    "never ends. Pass `steps_per_epoch`": lambda: fit(gan(), gapctl.streams.ring()),
    "no sample or class weights": lambda: fit(gan(), sample_weight=np.ones(80)),
    "must be a scalar": lambda: fit(gan(game=NotAScalar())),
    "not finite to begin with": lambda: fit(not_finite(), DATA, control()),
    "not finite, so nothing was exported": lambda: not_finite().export("never-written"),
    "declares no input": lambda: fit(gan((keras.Sequential([layers.Dense(2)]), players()[1]))),
    "Unknown game 'wgan'.*wasserstein_gp": lambda: gan(game="wgan"),
    "`every` must be an integer": lambda: gapctl.Probe(every=0),
    r"`discount` must be a number in \[0, 1\)": lambda: gapctl.laws.PlainRule(discount=1),
    "`max_rate` must be": lambda: control(min_rate=1e-2, max_rate=1e-3),
    "`law` must be one of": lambda: control("seed"),
    "`r1` must be": lambda: gapctl.games.Hinge(r1=float("nan")),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_mistake_is_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()
