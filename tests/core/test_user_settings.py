"""An optimizer's rate, schedule and momentum are inputs to control, and stay the user's."""

import resource
import signal
from importlib import import_module

import keras
import numpy as np
import pytest
import tensorflow as tf
from changing_gan import ChangingGan
from keras import optimizers
from keras.optimizers import schedules
from support import DATA, OnBlock, RecordingLaw, fit, gan, players, state

import keras_gapctl as gapctl
from keras_gapctl.backend.compiler import Compiler
from keras_gapctl.laws import Decision, TravelBudget
from keras_gapctl.laws.baselines import BaselineState, FixedRates
from keras_gapctl.optimizers import get_rate

EAGER = {"run_eagerly": True}


class ConstantLaw:
    momentum = 0.0

    def __init__(self, rate):
        self.rate = self.opening_rate = rate

    def initial_state(self):
        return BaselineState()

    def update(self, state, reading):
        return BaselineState(1), Decision(self.rate, self.rate, "test: constant")


@pytest.mark.portable
def test_rate_and_momentum_are_the_users_again_after_control_even_after_an_error(tmp_path):
    def interrupt(model, reading):
        if reading.step == 40:
            raise KeyboardInterrupt

    model = gan(optimizer=lambda: optimizers.Adam(2e-4))
    with pytest.raises(KeyboardInterrupt):
        fit(model, DATA, gapctl.SaddleGapController(), watch := OnBlock(interrupt), epochs=9)
    assert watch.readings[-1].discriminator_rate > 2e-3
    assert get_rate(model.discriminator_optimizer) == pytest.approx(2e-4)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.discriminator_optimizer.beta_1 == 0.9
    histories = [fit(one) for one in (model, loaded)]
    np.testing.assert_allclose(state(model), state(loaded), atol=1e-6)
    assert histories[0]["discriminator_learning_rate"] == pytest.approx([2e-4])


@pytest.mark.tensorflow
def test_the_ratio_between_a_sides_optimizers_is_kept():
    class FineTuned(ChangingGan):
        def train_step(self, real):
            with tf.GradientTape(persistent=True) as tape:
                on_real, on_fake = map(self.discriminator, (real, self.generator(-real)))
                g_loss = tf.reduce_mean(tf.nn.softplus(-on_fake))
                d_loss = tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))
            nets = self.generator, *self.discriminator.layers
            for net, loss, adam in zip(nets, (g_loss, d_loss, d_loss), self.adams, strict=True):
                adam.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
            return {"loss": d_loss}

    model, law = FineTuned(), RecordingLaw(TravelBudget(soften=False))
    model.adams = [optimizers.Adam(rate) for rate in (1e-3, 1e-5, 1e-3)]
    before = model.discriminator.get_weights()[::2]
    fit(model, DATA, gapctl.SaddleGapController(law, probe=gapctl.Probe(every=5)), epochs=6)
    after = model.discriminator.get_weights()[::2]
    backbone, head = (np.abs(b - a).mean() for a, b in zip(before, after, strict=True))
    assert law.readings[-1].discriminator_rate > 3e-3 and law.readings[-1].value == pytest.approx(
        -np.log(4)
    )
    assert 0.005 < backbone / head < 0.02


@pytest.mark.portable
def test_a_schedules_shape_scales_the_chosen_rate_and_a_resume_is_exact(tmp_path):
    def create_schedule(peak):
        return schedules.PiecewiseConstantDecay([9, 19], [peak / 4, peak, peak / 10])

    options = {"epochs": 3, "shuffle": False}
    plain = gan(optimizer=lambda: optimizers.Adam(create_schedule(0.01), 0.0))
    fit(plain, **options)
    model = gan(optimizer=lambda: optimizers.Adam(create_schedule(0.04)))
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    history = fit(model, DATA, gapctl.SaddleGapController(ConstantLaw(0.01)), checkpoint, **options)
    assert history["generator_learning_rate"] == pytest.approx([0.0025, 0.01, 0.001])
    np.testing.assert_allclose(state(model), state(plain), atol=1e-5)
    loaded = keras.models.load_model(tmp_path / "2.keras")
    fit(loaded, DATA, gapctl.SaddleGapController(ConstantLaw(0.01)), initial_epoch=2, **options)
    np.testing.assert_array_equal(state(loaded), state(model))


def test_the_law_does_not_make_up_for_a_decaying_schedule():
    model = gan(optimizer=lambda: optimizers.Adam(schedules.ExponentialDecay(1e-3, 50, 0.1)))
    history = fit(model, DATA, gapctl.SaddleGapController(), epochs=10)
    rates = history["discriminator_learning_rate"]
    assert rates[-1] / rates[4] == pytest.approx(0.1, rel=0.5)


@pytest.mark.portable
@pytest.mark.parametrize("execution", [1, 4])
def test_an_optimizers_schedule_is_the_critical_controllers_scheduled_rate(execution):
    def train(optimizer, *schedule):
        (model := players()[1]).compile(optimizer, "mse", steps_per_execution=execution)
        controller = gapctl.CriticalRateController(*schedule)
        history = fit(model, DATA, controller, y=DATA[:, :1], epochs=4, shuffle=False)
        return [
            *history["asked_learning_rate"],
            *history["applied_learning_rate"],
            *history["loss"],
        ]

    schedule = schedules.CosineDecay(9.0, 50)
    logs = train(optimizers.SGD(schedule))
    assert logs[3] == pytest.approx(float(schedule(39))) and logs[7] < logs[3] / 2
    assert logs == pytest.approx(train(optimizers.SGD(), schedule), rel=1e-2)
    with pytest.raises(ValueError, match="Both the optimizer and CriticalRateController"):
        train(optimizers.SGD(schedule), schedule)


@pytest.mark.parametrize(
    ("optimizer_class", "without_momentum"),
    [
        (optimizers.Muon, {"adam_beta_1": 0.0, "momentum": 0.0}),
        (optimizers.Lion, {"beta_1": 1e-9}),
        (optimizers.ScheduleFreeAdamW, {}),  # its beta_1 is no momentum
    ],
)
def test_every_kind_of_momentum_is_off_and_stays_in_the_config(optimizer_class, without_momentum):
    model = gan(optimizer=lambda: optimizer_class(0.01), compile=EAGER)
    config = model.generator_optimizer.get_config()
    fit(model, DATA, gapctl.SaddleGapController(ConstantLaw(0.01)), steps_per_epoch=4)
    assert model.generator_optimizer.get_config() == config
    plain = gan(optimizer=lambda: optimizer_class(0.01, **without_momentum), compile=EAGER)
    fit(plain, steps_per_epoch=4)
    np.testing.assert_allclose(state(model), state(plain), atol=1e-6)


def test_adafactors_own_cap_is_logged_and_its_integer_slots_stay_out_of_the_snapshot():
    model, law = gan(optimizer=lambda: optimizers.Adafactor(0.038)), RecordingLaw(FixedRates())
    for optimizer in model.generator_optimizer, model.discriminator_optimizer:
        optimizer.iterations.assign(11_995)
    snapshots = []
    watch = OnBlock(
        lambda model, _: snapshots.extend(model.trainer.session.recovery.snapshot.values())
    )
    history = fit(model, DATA, gapctl.SaddleGapController(law), watch, steps_per_epoch=5)
    assert history["generator_learning_rate"] == pytest.approx([12_000**-0.5])
    assert law.readings[0].generator_rate == pytest.approx(12_000**-0.5)
    assert "int32" not in {value.dtype.name for value in snapshots}


@pytest.mark.tensorflow
def test_xla_is_off_where_keras_turns_it_off(monkeypatch):
    compiler = Compiler(players())
    assert compiler.uses_xla()
    monkeypatch.setattr(
        import_module("tensorflow.python.framework.config"),
        "is_op_determinism_enabled",
        lambda: True,
    )
    assert not compiler.uses_xla()


@pytest.mark.tensorflow
def test_a_loop_counts_an_interrupted_step_and_reports_a_full_disk(tmp_path):
    model, backup = ChangingGan(), tmp_path / "backup.weights.h5"

    def train_step(real, index):
        model.run_step(real, index)
        if int(model.d_optimizer.iterations) == 40:  # not in a dry run, which takes one step
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    model.d_optimizer.iterations.assign(38)
    loop = gapctl.ControlledLoop(train_step, backup=backup, verbose=False)
    with pytest.raises(KeyboardInterrupt), loop as step:
        for index in range(9):
            step(DATA[:8], index)
    assert step.steps == int(model.g_optimizer.iterations) == 2

    content, limits = backup.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(OSError, match=r"Cannot write .*backup\.weights\.h5"), loop as step:
            step(DATA[:8], 2)
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) // 2, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert backup.read_bytes() == content
