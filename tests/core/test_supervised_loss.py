"""A generator with a loss of its own is never held below the user's rate."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from changing_gan import ChangingGan, minimize
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, RecordingLaw, fit, gan, players, reading_of

import keras_gapctl as gapctl
from keras_gapctl.laws import TravelBudget


def decide(agreement, advantage, user_rate):
    """The law alone would choose 0.033 and 0.0198, at an update ratio of 1 per unit of rate."""
    fields = {
        "payoff": advantage,
        "value": 0.0,
        "payoff_noise": 1.0,
        "gradient_agreement": agreement,
    }
    for role in "generator", "discriminator":
        fields |= {f"{role}_travel": 1.0, f"{role}_user_rate": user_rate}
    law = TravelBudget(hysteresis=0)
    return law.update(law.initial_state(), reading_of(20, 1.0, 1.0, 1.0, **fields))[1]


@pytest.mark.parametrize(
    ("agreement", "expected"), [(-0.3, [3.3e-4] * 2), (0.5, [3.3e-3] * 2), (1.0, [0.033, 0.0198])]
)
def test_the_rates_rise_from_the_users_as_far_as_the_gradients_agree(agreement, expected):
    assert list(decide(agreement, 0.0, 3.3e-4).rates.values()) == pytest.approx(expected)


@given(st.floats(-1, 1), st.floats(-9, 9), st.floats(1e-6, 1))
def test_no_advantage_slows_the_generator_or_decays_the_discriminator(agreement, advantage, rate):
    decision = decide(agreement, advantage, rate)
    assert decision.generator_rate >= rate and decision.softening == 0


class Autoencoder(ChangingGan):
    def __init__(self, compute_term):
        super().__init__()
        self.compute_term = compute_term

    def train_step(self, real):
        def compute_generator_loss():
            fake = self.generator(real)
            return self.compute_term(self, real, fake) - 0.01 * tf.reduce_mean(
                self.discriminator(fake)
            )

        def compute_discriminator_loss():
            on_real, on_fake = map(self.discriminator, (real, self.generator(real)))
            return tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))

        minimize(compute_discriminator_loss, self.discriminator, self.d_optimizer)
        return {"loss": minimize(compute_generator_loss, self.generator, self.g_optimizer)}


def compute_l1(model, real, fake):
    return keras.ops.mean(keras.ops.abs(real - fake))


@pytest.mark.tensorflow
def test_an_autoencoder_reconstructs_better_with_the_controller():
    errors, law = [], RecordingLaw(TravelBudget())
    for callbacks in [], [controller := gapctl.SaddleGapController(law)]:
        fit(model := Autoencoder(compute_l1), DATA, *callbacks, epochs=12, shuffle=False)
        errors.append(np.abs(model.generator(DATA) - DATA).mean())
    assert min(reading.generator_rate for reading in law.readings) == pytest.approx(2e-3)
    assert law.readings[0].gradient_agreement > 0.5 and errors[1] < errors[0]
    first, last = map(float, re.findall(r"loss went from (\S+) to (\S+\d)", controller.verdict)[0])
    assert first == pytest.approx(law.readings[0].supervised_loss, 0.01) and last < first
    assert "for the generator" not in controller.verdict


def test_a_paired_game_reports_its_supervised_loss_and_the_steps_below_the_users_rate():
    generator = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, None, False, "zeros")])
    model = gan((generator, players()[1]), game=gapctl.games.Paired(l1=2.0))
    law, pairs = RecordingLaw(TravelBudget()), np.ones((80, 2), np.float32)
    model.fit(pairs, pairs, 8, 4, 0, [controller := gapctl.SaddleGapController(law)])
    assert law.readings[0].supervised_loss == pytest.approx(2.0, 1e-3)
    held_steps = sum(x.steps for x in law.readings if x.generator_rate < 0.999e-3)
    assert f"The rate was below yours in {held_steps} steps for the generator" in controller.verdict
    assert "The supervised loss went from 2 to" in controller.verdict


@pytest.mark.tensorflow
def test_a_weight_penalty_is_no_supervised_loss():
    model = Autoencoder(lambda model, *_: tf.reduce_sum(model.generator.weights[0] ** 2))
    fit(model, DATA, gapctl.SaddleGapController(law := RecordingLaw(TravelBudget())), epochs=2)
    assert law.readings[0].gradient_agreement is None
    assert law.readings[0].generator_rate == pytest.approx(2e-5)
