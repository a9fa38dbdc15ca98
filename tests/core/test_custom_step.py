"""Models and loops with a training step of their own."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import DATA, fit, players, stateful_players
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_gapctl as gapctl
from keras_gapctl.control.custom_game import CustomGame
from keras_gapctl.experiments import custom_steps, nets
from keras_gapctl.experiments.custom_steps import build_adam, update_weights
from keras_gapctl.laws.baselines import FixedRates
from keras_gapctl.measurement.custom_step.players import analyze_step
from keras_gapctl.measurement.custom_step.roles import assign_roles

pytestmark = pytest.mark.tensorflow
BATCH = tf.constant(DATA[:8])


def control(*law, **options):
    return gapctl.SaddleGapController(*law, probe=gapctl.Probe(every=5), **options)


def numbers(model):
    parts = [*model.weights, *model.g_optimizer.variables, *model.d_optimizer.variables]
    return np.concatenate([np.ravel(part.numpy()) for part in parts])


class Seeded(custom_steps.CustomGan):
    """Named `adam_…`, its optimizers come before anything else in a saved file."""

    def __init__(self, *pair):
        super().__init__(*pair)
        self.adam_d, self.adam_g = self.d_optimizer, self.g_optimizer
        self.count, self.draws = tf.Variable(0), tf.random.Generator.from_seed(1)

    def d_loss(self, on_real, on_fake):
        return tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))

    def fake(self, real):
        return self.generator(self.sample_noise(real), training=True)

    def train_step(self, real):
        self.count.assign_add(1)
        with tf.GradientTape() as tape:
            pair = real, tf.stop_gradient(self.fake(real))
            d_loss = self.d_loss(*(self.discriminator(one, training=True) for one in pair))
        update_weights(tape, d_loss, self.discriminator, self.adam_d)
        with tf.GradientTape() as tape:
            g_loss = tf.reduce_mean(tf.nn.softplus(-self.discriminator(self.fake(real))))
        update_weights(tape, g_loss, self.generator, self.adam_g)
        return self.update_metrics(d_loss, g_loss)


class Noisy(Seeded):
    def noise(self, like):
        return tf.random.normal((8, 3)) + self.draws.normal((8, 3))


class LeastSquares(Seeded):
    def d_loss(self, on_real, on_fake):
        return tf.reduce_mean((on_real - 1) ** 2 + on_fake**2)


def cycle():
    pair = [keras.Sequential([keras.Input((2,)), layers.Dense(2)]) for _ in range(2)]
    return custom_steps.CycleGan(pair, [players()[1], players(1)[1]])


def eager_meter(model, batch):
    meter = CustomGame(model, analyze_step(model, batch, (), 2), None, gapctl.Probe()).meter
    with mock.patch("keras_gapctl.measurement.custom_step.meter._MAX_TRACES", 0):
        assert not meter.start(batch)
    return meter.game, meter


def find_sides(model, declared):
    analysis = analyze_step(model, BATCH, (), 2)
    return assign_roles(analysis.players, analysis.trace, declared)


@pytest.mark.parametrize(
    ("build", "batch", "value", "ceiling"),
    [
        (lambda: custom_steps.Dcgan(*players(last="sigmoid")), BATCH, -np.log(2), 0),
        (lambda: custom_steps.WganGp(*players()), BATCH, 0, None),
        (lambda: LeastSquares(*players()), BATCH, -0.5, 0),
        (cycle, (BATCH, -BATCH), -0.5, 0),
        (
            lambda: custom_steps.ConditionalGan(*nets.mlp((2,), 0.02, 2, None)),
            (BATCH, tf.range(8) % 2),
            -np.log(2),
            0,
        ),
    ],
)
def test_the_games_value_and_samples_are_found_from_the_step(build, batch, value, ceiling):
    game, meter = eager_meter(build(), batch)
    assert (game.value, game.ceiling) == (pytest.approx(value, abs=1e-5), ceiling)
    meter.set_previous_batch(meter.batch)
    meter.add_batch(meter.batch)
    measured = meter.measure()
    assert measured["gap"] > 0 and min(measured["spacings"]) > 0


def test_the_gap_is_that_of_the_same_game_by_name():
    generator, discriminator = players()
    generator.set_weights([np.zeros((3, 2)), np.array([-1.0, 1.0])])  # so that noise plays no part
    generator.layers[0].kernel.trainable = False
    ours = gapctl.GapMeter(generator, discriminator)
    ours.compiler.eager = True
    ours.record(DATA[:8], 0, 0)
    expected, found = (
        ours.measure(),
        eager_meter(Noisy(generator, discriminator), BATCH)[1].measure(),
    )
    assert found["gap"] == pytest.approx(expected["gap"], rel=1e-4)
    for one, other in zip(found["players"], expected["players"], strict=True):
        assert 0 < one["regret"] == pytest.approx(other["regret"], rel=1e-3)


def test_probing_leaves_a_run_as_it_was():
    ends = []
    for callbacks in [], [control(FixedRates())]:
        model = Noisy(*stateful_players())
        logs = fit(model, DATA, *callbacks, shuffle=False, epochs=2)
        ends.append(
            [numbers(model), logs["d_loss"], model.count.numpy(), model.draws.state.numpy()]
        )
    assert logs["gap"][-1] > 0
    for alone, probed in zip(*ends, strict=True):
        np.testing.assert_array_equal(alone, probed)


def test_a_run_is_steered_averaged_charted_recovered_and_resumed(tmp_path, caplog):
    def train(model, *callbacks, data=DATA, **options):
        return fit(model, data, *callbacks, shuffle=False, **options)

    model, seen, file = Seeded(*stateful_players()), [], tmp_path / "{epoch}.weights.h5"
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(model.generator.get_weights()[0])
    )
    checkpoint = keras.callbacks.ModelCheckpoint(file, save_weights_only=True)
    callbacks = checkpoint, watch, gapctl.Dashboard(tmp_path), (controller := control())
    logs = train(model, *callbacks, epochs=4)
    assert logs["discriminator_learning_rate"][0] == pytest.approx(2e-5 * 3 * 3)
    assert controller.verdict.startswith("Healthy: after 40 steps")
    assert model.g_optimizer.beta_1 == 0.5
    np.testing.assert_array_equal(seen[-1], model.generator.get_weights()[0])
    charts = EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in charts.Scalars("gap/gap")] == list(range(5, 41, 5))
    assert charts.Images("samples")[-1].step == 40

    resumed = Seeded(*stateful_players(seed=7))
    resumed.built = True
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        resumed.load_weights(tmp_path / "2.weights.h5")
    np.testing.assert_array_equal(seen[1], resumed.generator.get_weights()[0])
    train(resumed, control(), initial_epoch=2, epochs=3)
    tree = resumed.get_state_tree("numpy_array")
    for _ in range(2):
        train(resumed, control(), initial_epoch=3, epochs=4)
        np.testing.assert_array_equal(numbers(resumed), numbers(model))
        resumed.set_state_tree(tree)

    spoilt = np.where(np.arange(80)[:, None] == 79, np.nan, DATA)
    logs = train(model, watch, controller, data=spoilt)
    assert controller.tally["rollback"] == 1 and "holds NaN" in caplog.text
    assert np.isfinite([*seen[-1].ravel(), *numbers(model), *logs["d_loss"]]).all()


def test_a_tape_loop_is_controlled_and_resumed(tmp_path, capsys):
    def run(steps, seed):
        (generator, critic), adams = players(seed), [build_adam(), build_adam()]

        @tf.function
        def train_step(real, scale):
            for _ in tf.range(2):  # no probe can be traced through this
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(critic(generator(real @ tf.ones((2, 3)))) - critic(real))
                update_weights(tape, loss, critic, adams[1])
            with tf.GradientTape() as tape:
                loss = -scale * tf.reduce_mean(critic(generator(real @ tf.ones((2, 3)))))
            update_weights(tape, loss, generator, adams[0])
            return loss

        options = {"backup": tmp_path / f"{steps < 12}.weights.h5", "probe": gapctl.Probe(every=4)}
        with gapctl.ControlledLoop(train_step, **options) as step:
            losses = [float(step(DATA[:8], scale=2.0)) for _ in range(steps)]
        return (
            step.steps,
            losses[-1],
            step.controller.decision.discriminator_rate,
            generator.get_weights()[1][0],
        )

    run(6, seed=0)
    resumed = run(6, seed=5)
    assert resumed == run(12, seed=0)
    assert resumed[2] == pytest.approx(2e-5 * 27)
    assert "Healthy: after 12 steps" in capsys.readouterr().out


class Averaging(Seeded):
    """It keeps an average of its own, which no optimizer moves."""

    def __init__(self, *pair):
        super().__init__(*pair)
        self.smooth = keras.models.clone_model(self.generator)

    def train_step(self, real):
        logs = super().train_step(real)
        for mean, weight in zip(self.smooth.weights, self.generator.weights, strict=True):
            mean.assign(0.9 * mean + 0.1 * weight)
        return logs


@pytest.mark.parametrize("kind", ["saddle", "critical", "loop"])
def test_a_rollback_also_restores_what_no_optimizer_moves(kind, caplog):
    model, spoilt = Averaging(*players()), np.where(np.arange(32)[:, None] == 9, np.nan, DATA[:32])
    if kind == "loop":
        with gapctl.ControlledLoop(model.train_step) as step:
            for batch in np.split(spoilt, 4):
                step(batch)
    else:
        fit(model, spoilt, control() if kind == "saddle" else gapctl.CriticalRateController())
    assert "rollback" in caplog.text and np.isfinite(numbers(model)).all()
    assert np.isfinite(model.smooth.get_weights()[0]).all()


class Apart(Seeded):
    """Neither net takes the other's output."""

    shares_loss = False

    def train_step(self, real):
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_mean(self.fake(real)) * tf.reduce_mean(self.discriminator(real))
            other = loss if self.shares_loss else -loss
        update_weights(tape, loss, self.generator, self.adam_g)
        update_weights(tape, other, self.discriminator, self.adam_d)
        return {"loss": loss}


def test_players_that_cannot_be_told_apart_are_named():
    model = Apart(*players())
    with pytest.raises(ValueError, match=r"players=\{'generator': \['g_optimizer'\], 'discr"):
        fit(model, DATA, control())
    named = {"generator": "g_optimizer", "discriminator": model.d_optimizer}
    assert find_sides(model, named)[1][0].nets == [model.discriminator]
    with pytest.raises(ValueError, match="applies no optimizer 'other'"):
        find_sides(model, named | {"generator": "other"})
    model.shares_loss = True
    with pytest.raises(ValueError, match="a loss of its own"):
        find_sides(model, named)


class Seldom(custom_steps.CustomGan):
    """The critic gets each kind apart, through NumPy. The generator moves every third step."""

    count = 0

    def train_step(self, real):
        self.count += 1
        noise = np.random.randn(len(real), 3)  # noqa: NPY002
        for samples, label in (real, 1), (self.generator(noise).numpy(), 0):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.discriminator(samples) - label) ** 2)
            update_weights(tape, loss, self.discriminator, self.d_optimizer)
        if self.count % 3 == 1:
            with tf.GradientTape() as tape:
                loss = -tf.reduce_mean(self.discriminator(self.generator(noise)))
            update_weights(tape, loss, self.generator, self.g_optimizer)
        return {"loss": float(loss)}


def test_a_generator_that_moves_every_third_step_is_measured_all_the_same():
    model = Seldom(*players())
    model.compile(run_eagerly=True)
    controller = gapctl.SaddleGapController(probe=gapctl.Probe(every=6))
    fit(model, DATA[:48], controller, epochs=2)
    assert (model.count, int(model.g_optimizer.iterations.numpy())) == (12, 4)
    assert controller.decision.signals["generator_travel"] > 0


def test_four_optimizers_get_the_two_sides_rates_also_in_a_second_fit():
    model = cycle()
    for _ in range(2):
        logs = fit(model, DATA[:40], control(), y=-DATA[:40])
    rates = [logs[f"{role}_learning_rate"][0] for role in ("generator", "discriminator")]
    assert [float(adam.learning_rate) for adam in model.net_optimizers] == pytest.approx([2e-4] * 4)
    assert rates[1] == pytest.approx(2e-5 * 3 * 3)
