"""Steps whose updates are conditional, late, lazy, repeated or accumulated."""

import math
import tempfile
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from changing_gan import ChangingGan, Features, minimize
from hypothesis import example, given, settings
from hypothesis import strategies as st
from keras import layers
from support import DATA, RecordingLaw, fit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_gapctl as gapctl
from keras_gapctl.games.batch import Key
from keras_gapctl.laws import TravelBudget
from keras_gapctl.laws.baselines import FixedRates
from keras_gapctl.measurement.custom_step.trace import StepTrace

pytestmark = pytest.mark.tensorflow
PROBE = gapctl.Probe(every=5)
BATCHES = np.split(DATA, 10)


def run_loop(function, step_count, law="budget", to_index=int, **options):
    with gapctl.ControlledLoop(function, law=law, probe=PROBE, verbose=False, **options) as step:
        for index in range(step.steps, step_count):
            step(BATCHES[index % 10], to_index(index))
    return step


@settings(max_examples=3)
@example(Features(7, 0, 2, 2, 4, True, True, True, 2))
@given(
    st.builds(
        Features,
        start_step=st.integers(0, 9),
        loss_start_step=st.integers(0, 9),
        generator_interval=st.integers(1, 3),
        discriminator_repeats=st.integers(1, 2),
        penalty_interval=st.integers(0, 5),
        has_separate_penalty=st.booleans(),
        has_schedule=st.booleans(),
        has_shared_layer=st.booleans(),
        accumulation_steps=st.sampled_from([None, 2]),
    )
)
def test_fixed_rates_give_the_weights_of_the_uncontrolled_run(features):
    law, states = RecordingLaw(FixedRates()), []
    for callbacks in [], [gapctl.SaddleGapController(law, probe=PROBE)]:
        fit(model := ChangingGan(features), DATA, *callbacks, shuffle=False, epochs=2)
        states.append(model.flatten_state())
    np.testing.assert_array_equal(*states)
    assert law.readings[-1].value == pytest.approx(-math.log(4), abs=1e-4)


@pytest.mark.parametrize(
    ("features", "reason"),
    [
        (Features(start_step=20), "the discriminator has not been updated yet"),
        (Features(loss_start_step=20), "the discriminator's loss does not depend on its scores"),
    ],
)
def test_control_waits_for_a_late_game_and_then_takes_over(features, reason, caplog):
    plain, model, law = ChangingGan(features), ChangingGan(features), RecordingLaw(TravelBudget())
    controller = gapctl.SaddleGapController(law, probe=PROBE)
    fit(plain, DATA[:72], shuffle=False, epochs=2)
    history = fit(model, DATA[:72], controller, shuffle=False, epochs=2)
    np.testing.assert_array_equal(model.flatten_state(), plain.flatten_state())
    assert history["generator_learning_rate"] == pytest.approx([2e-3] * 2) and not law.readings
    assert reason in controller.decision.reason and reason in caplog.text
    assert controller.verdict.startswith("Too early to tell")

    fit(model, DATA, controller, epochs=4)
    assert law.readings[0].discriminator_rate == pytest.approx(2e-5)
    assert law.readings[-1].discriminator_rate > 1e-3 and controller.tally["start"] == 1
    assert (law.readings[-1].value, law.readings[-1].ceiling) == (pytest.approx(-math.log(4)), 0)


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_generator_that_is_updated_at_every_fifth_index_resumes_exactly(is_traced, tmp_path):
    def train(step_counts, name):
        for seed, step_count in enumerate(step_counts):
            model = ChangingGan(Features(generator_interval=5), seed)
            function = tf.function(model.run_step) if is_traced else model.run_step
            with fix_noise():
                step = run_loop(function, step_count, to_index=to_index, backup=tmp_path / name)
        return model, step

    to_index = tf.constant if is_traced else int
    model, step = train([25], "unbroken.weights.h5")
    assert [int(x.iterations) for x in (model.d_optimizer, model.g_optimizer)] == [25, 5]
    assert step.controller.decision.signals["generator_travel"] > 0
    resumed, _ = train([15, 25], "resumed.weights.h5")
    np.testing.assert_allclose(resumed.flatten_state(), model.flatten_state(), atol=1e-6)


def fix_noise():
    """A loop's backup does not hold the user's random state."""
    return mock.patch("keras.random.normal", lambda shape, seed: tf.constant(DATA[:8] * 3))


@pytest.mark.parametrize(
    ("is_separate", "to_index"), [(True, int), (False, int), (False, tf.constant)]
)
def test_a_lazy_penalty_is_excluded_from_the_payoff(is_separate, to_index):
    model = ChangingGan(Features(penalty_interval=4, has_separate_penalty=is_separate))
    function = model.run_step if to_index is int else tf.function(model.run_step)
    run_loop(function, 10, law := RecordingLaw(FixedRates()), to_index)  # the first probe is at 4
    assert [reading.payoff for reading in law.readings] == pytest.approx(
        [-math.log(4)] * 2, abs=0.3
    )


def test_a_loop_whose_second_optimizer_appears_late_is_controlled_from_then_on(caplog):
    model, law = ChangingGan(Features(start_step=20)), RecordingLaw(TravelBudget())
    step = run_loop(model.run_step, 35, law)
    assert "only one optimizer so far" in caplog.text
    assert (step.steps, int(model.d_optimizer.iterations)) == (35, 15)
    assert law.readings[-1].discriminator_rate == pytest.approx(6e-5)


def test_the_value_follows_a_weight_that_python_changes():
    model, law = ChangingGan(Features(loss_start_step=7)), RecordingLaw(FixedRates())
    run_loop(model.run_step, 15, law)
    assert [(r.step, r.value) for r in law.readings] == [(15, pytest.approx(-math.log(4)))]


def test_a_shared_layer_may_have_both_gradients_taken_before_either_update():
    class Simultaneous(ChangingGan):
        def train_step(self, real):
            with tf.GradientTape(persistent=True) as tape:
                on_real, on_fake = map(self.discriminator, (real, self.generator(-real)))
                g_loss = tf.reduce_mean(tf.nn.softplus(-on_fake))
                d_loss = tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))
            nets = self.generator.trainable_weights, self.discriminator.trainable_weights
            gradients = list(map(tape.gradient, (g_loss, d_loss), nets))
            self.g_optimizer.apply(gradients[0], nets[0])
            self.d_optimizer.apply(gradients[1], nets[1])
            with writer.as_default():
                tf.summary.scalar("d_loss", d_loss, self.d_optimizer.iterations)
            return {"loss": d_loss}

    with tempfile.TemporaryDirectory() as directory:
        writer, law = tf.summary.create_file_writer(directory), RecordingLaw(TravelBudget())
        model = Simultaneous(Features(has_shared_layer=True))
        fit(model, DATA, gapctl.SaddleGapController(law, probe=PROBE))
        writer.close()
        events = EventAccumulator(directory, {"tensors": 0}).Reload().Tensors("d_loss")
    assert [event.step for event in events] == list(range(1, 11)), "a dry run wrote a summary"
    first, last = law.readings[0].discriminator_losses[0], law.readings[-1]
    assert first == pytest.approx(math.log(4), abs=0.2) and last.generator_rate > 2e-5


class Accumulating(keras.Model):
    """It has no `call`, its encoder is not built, and it accumulates gradients under `tf.cond`."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.counter = encoder, tf.Variable(0)
        self.totals = [tf.Variable(tf.zeros(shape)) for shape in ((2, 1), (1,))]

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.encoder(data) - data[:, :1]) ** 2)
        weights = self.encoder.trainable_weights
        for total, gradient in zip(self.totals, tape.gradient(loss, weights), strict=True):
            total.assign_add(gradient / 2)

        def update():
            self.optimizer.apply([tf.identity(total) for total in self.totals], weights)
            for total in self.totals:
                total.assign(tf.zeros_like(total))

        tf.cond(self.counter.assign_add(1) % 2 == 0, update, lambda: None)
        return {"loss": loss}


def test_the_critical_rate_of_manual_accumulation_on_an_unbuilt_encoder_is_controlled():
    keras.utils.set_random_seed(0)
    (model := Accumulating(layers.Dense(1))).compile(keras.optimizers.SGD(100.0))
    history = fit(model, DATA, gapctl.CriticalRateController(), epochs=20)
    assert int(model.optimizer.iterations) == 100 and history["rollbacks"][-1] == 0
    assert history["loss"][-1] < 0.2 * DATA[:, 0].var()


def test_an_iterator_or_a_nested_train_on_batch_is_rejected_with_what_to_pass():
    model, batches = ChangingGan(), iter(BATCHES)
    with pytest.raises(ValueError, match=r"Pass `step\(next\(iterator\)\)`"):
        gapctl.ControlledLoop(lambda source: model.run_step(next(source), 0))(batches)
    assert len(list(batches)) == 10
    model.discriminator.compile("adam", "mse")
    with pytest.raises(ValueError, match=r"`Model.train_on_batch`.*AdversarialModel"):
        gapctl.ControlledLoop(lambda x: model.discriminator.train_on_batch(x, x[:, :1]))(DATA)


class DomainAdapter(keras.Model):
    def __init__(self, optimizer_count):
        super().__init__()
        self.nets = [keras.Sequential([keras.Input((2,)), layers.Dense(n)]) for n in (2, 1, 1)]
        self.adams = [keras.optimizers.Adam() for _ in range(optimizer_count)]
        self.compile(None)

    def train_step(self, source):
        encoder, head, critic = self.nets

        def compute_task_loss():
            return tf.reduce_mean(tf.nn.softplus(head(encoder(source))))

        def compute_domain_loss():
            return tf.reduce_mean(
                tf.nn.softplus(critic(encoder(source)) - critic(encoder(-source)))
            )

        if len(self.adams) == 1:
            return {
                "loss": minimize(
                    lambda: compute_task_loss() + compute_domain_loss(), self, self.adams[0]
                )
            }
        minimize(lambda: compute_task_loss() - compute_domain_loss(), encoder, self.adams[0])
        minimize(compute_task_loss, head, self.adams[1])
        return {"loss": minimize(compute_domain_loss, critic, self.adams[2])}


def test_a_task_head_is_not_taken_for_a_discriminator():
    with pytest.raises(ValueError, match=r"players=\{'generator': \['adams_0', 'adams_1'\]"):
        fit(DomainAdapter(3), DATA, gapctl.SaddleGapController())


def test_one_optimizer_is_rejected_with_an_example_that_works():
    with pytest.raises(ValueError, match=r"gradient-reversal.*examples/domain_adaptation\.py"):
        fit(DomainAdapter(1), DATA, gapctl.SaddleGapController())


def test_dry_runs_advance_a_counter_in_a_keras_variable_and_then_restore_it():
    model, trace = ChangingGan(Features(start_step=3)), StepTrace()
    trace.record(model, DATA[:8], Key.fixed("test"), runs=range(5))
    assert sum(update.optimizer is model.d_optimizer for update in trace.updates) == 2
    assert model.counter.numpy() == 0
