"""Custom games, and the introspection of nets' inputs and activations."""

import threading

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from support import DATA, OnBlock, fit, gan, players, reading_of, state

import keras_gapctl as gapctl
from keras_gapctl import backend, games
from keras_gapctl.dashboard.samples import draw_model_samples
from keras_gapctl.games.augment import apply_augmentation
from keras_gapctl.games.evaluator import LossEvaluator, create_replica_batch
from keras_gapctl.laws.augmentation import update_strength

EAGER = {"run_eagerly": True}
IMAGES = np.random.default_rng(0).uniform(-1, 1, (16, 8, 8, 3)).astype("float32")


def build_sequential(inputs, *stack):
    return keras.Sequential([keras.Input(inputs), *stack])


def create_batch(*data, counter=0):
    tensors = keras.tree.map_structure(ops.convert_to_tensor, data)
    return create_replica_batch(tensors, ops.convert_to_tensor(counter, backend.SEED_DTYPE), "test")


def compute_critic_loss(discriminator, data=DATA[:8], generator=None):
    evaluator = LossEvaluator(generator or players()[0], discriminator, games.NonSaturating())
    return float(evaluator.compute_loss(evaluator.discriminator, create_batch(data), {})[0])


@keras.saving.register_keras_serializable("tests")
class CycleGame(gapctl.Game):
    def __init__(self, feature_net):
        self.feature_net = feature_net

    def payoff(self, generators, critics, batch):
        return sum(ops.mean(c(batch.x) - c(generators["there"](batch.x))) for c in critics)

    def generator_loss(self, generators, critics, batch):
        generated, again = (generators["there"](batch.x) for _ in range(2))
        batch.log("difference", ops.abs(generated - again))
        cycle = self.feature_net(generators["back"](generated)) - self.feature_net(batch.x)
        return {"fooling": -ops.mean(critics[0](generated)), "cycle": ops.mean(cycle**2)}


@pytest.mark.portable
def test_four_nets_named_terms_a_metric_and_a_frozen_net(tmp_path):
    keras.utils.set_random_seed(0)
    there = build_sequential(
        (2,), layers.Dense(2), layers.Dropout(0.5), layers.BatchNormalization(momentum=0)
    )
    generators = {"there": there, "back": build_sequential((2,), layers.Dense(2))}
    feature_net = build_sequential((2,), layers.Dense(3))
    model = gan((generators, [players(1)[1], players(2)[1]]), game=CycleGame(feature_net))
    before = keras.tree.map_structure(lambda net: net.get_weights()[0], [generators, feature_net])
    logs = fit(model, DATA, gapctl.SaddleGapController())
    assert logs["difference"] == [0]
    terms = logs["generator_fooling"][0] + logs["generator_cycle"][0]
    assert logs["generator_loss"][0] == pytest.approx(terms, abs=1e-6)
    assert not any(np.array_equal(before[0][k], generators[k].get_weights()[0]) for k in generators)
    np.testing.assert_array_equal(before[1], feature_net.get_weights()[0])

    model.save(tmp_path / "four.keras")
    loaded = keras.models.load_model(tmp_path / "four.keras")
    np.testing.assert_array_equal(before[1], loaded.game.feature_net.get_weights()[0])
    generated = loaded.predict({"there": DATA, "back": DATA}, verbose=0)
    np.testing.assert_allclose(generated["there"], model.generate(80, DATA, net="there"), atol=1e-5)
    with pytest.raises(ValueError, match=r"`net=` one of \['there', 'back'\]"):
        loaded.export(tmp_path / "export")


class SubclassedNet(keras.Model):
    def __init__(self, width):
        super().__init__()
        self.out = layers.Dense(width)

    def call(self, x):
        return self.out(x)


class TwoInputNet(SubclassedNet):
    def call(self, x, y):
        return self.out(ops.concatenate([x, y], -1))


def build_paired_critic(is_concatenated):
    x, y = keras.Input((8, 8, 3)), keras.Input((8, 8, 1))
    if is_concatenated:
        return build_sequential((8, 8, 4), layers.Dense(1))
    return keras.Model([x, y], layers.Dense(1)(layers.Concatenate()([x, y])))


@pytest.mark.parametrize(
    ("loss", "critic", "width"),
    [
        ("hinge", lambda: build_paired_critic(False), 4),
        ("least_squares", lambda: build_paired_critic(True), 4),
        ("wasserstein_gp", lambda: TwoInputNet(1), 4),
        (games.Relativistic(r1=1), lambda: SubclassedNet(1), 1),
    ],
)
def test_paired_feeds_any_kind_of_critic(loss, critic, width):
    targets, game = IMAGES[..., :1], games.Paired(loss, l1=10, l2=1)
    model = gan((SubclassedNet(1), critic()), game=game, compile=EAGER)
    logs = model.test_on_batch(IMAGES, targets, return_dict=True)
    error = np.asarray(model.generator(IMAGES)) - targets
    assert logs["generator_l1"] == pytest.approx(10 * np.abs(error).mean(), rel=1e-5)
    assert logs["generator_l2"] == pytest.approx(np.square(error).mean(), rel=1e-5)
    assert model.discriminator.weights[0].shape == (width, 1)
    assert game.value == games.get(loss).value


def test_paired_learns_to_upsample_and_draws_input_output_and_target():
    keras.utils.set_random_seed(0)
    small, generator = (
        IMAGES[:, :4, :4],
        build_sequential((4, 4, 3), layers.Dense(3), layers.UpSampling2D()),
    )
    large = -small.repeat(2, 1).repeat(2, 2) / 2
    nets, adam = (generator, SubclassedNet(1)), lambda: keras.optimizers.Adam(2e-2)
    with pytest.raises(ValueError, match="Paired"):
        fit(gan(nets), small, y=large)
    model = gan(nets, adam, game=games.Paired(), probe=None)
    fit(model, small, y=large, steps_per_epoch=200)
    np.testing.assert_allclose(model.predict(small, verbose=0), large, atol=0.05)
    image = np.asarray(draw_model_samples(model, model.meter.batch), float)
    tile = image[: 8 * (zoom := len(image) // 27) : zoom, : 24 * zoom : zoom]
    assert (
        np.abs(tile[:, 8:16] - tile[:, 16:]).max()
        < 15
        > np.abs(255 - tile[:, :8] - tile[:, 16:]).max()
    )


def test_a_subclassed_generator_needs_only_to_have_been_called():
    model = gan((SubclassedNet(2), SubclassedNet(1)), compile=EAGER)
    with pytest.raises(ValueError, match="Call it once"):
        fit(model)
    model.generator(np.zeros((1, 5)))
    fit(model, steps_per_epoch=1)
    assert model.generate(3).shape == (3, 2)


def test_a_subclass_keeps_the_penalties_of_its_class():
    class Penalised(games.NonSaturating):
        r1 = 10.0

    assert (Penalised().r1, Penalised(r1=0).r1, games.WassersteinGP().gradient_penalty) == (
        10,
        0,
        10,
    )


def augment_images(strength, counter=0, images=IMAGES):
    images = ops.convert_to_tensor(images)
    batch = games.Batch(
        *create_batch(images, counter=counter), ops.convert_to_tensor(strength, "float32")
    )
    return np.asarray(apply_augmentation("auto", images, images, batch))


@settings(max_examples=8)
@given(st.integers(0, 999), st.floats(0.1, 100), st.floats(-100, 100))
def test_augmentation_is_scale_equivariant_and_the_identity_at_zero(counter, scale, offset):
    np.testing.assert_allclose(augment_images(0, counter), IMAGES, atol=1e-6)
    strong = augment_images(1, counter)
    assert np.abs(strong - IMAGES).max((1, 2, 3)).min() > 0.1
    hidden = np.isclose(strong, IMAGES.mean(), atol=1e-6).all(3).mean((1, 2))
    assert hidden.min() >= 1 / 16 and hidden.max() < 0.5
    in_other_units = (augment_images(1, counter, IMAGES * scale + offset) - offset) / scale
    np.testing.assert_allclose(in_other_units, strong, atol=2e-3)


@given(st.floats(0, 0.8), st.floats(-1, 1))
def test_the_strength_follows_the_discriminators_separation(strength, separation):
    reading = reading_of(20, 1, 1, 0, generator_losses=(0,) * 20, separation=separation)
    new = update_strength(strength, reading)
    assert 0 <= new <= 0.8 and (new - strength) * (separation - 0.6) >= 0
    assert update_strength(strength, reading._replace(separation=np.nan)) == strength


@pytest.mark.portable
def test_the_strength_is_set_logged_and_resumed(tmp_path):
    keras.utils.set_random_seed(0)
    generator = build_sequential(
        (2,), layers.Dense(192, kernel_initializer="zeros"), layers.Reshape((8, 8, 3))
    )
    critic = build_sequential(
        (8, 8, 3), layers.Flatten(), layers.Dense(1, kernel_initializer="ones")
    )
    model = gan((generator, critic), game=games.NonSaturating(augment="auto"))
    logs = fit(model, IMAGES / 9 + 3, steps_per_epoch=10)
    assert logs["augmentation"] == [pytest.approx(2 * 0.4 * 5 / 200)]
    model.save_weights(tmp_path / "run.weights.h5")
    results = []
    for _ in range(2):
        model.load_weights(tmp_path / "run.weights.h5")
        fit(model, IMAGES / 9 + 3, steps_per_epoch=10)
        results.append([*state(model), float(model.meter.evaluator.augmentation.numpy())])
    assert results[0] == results[1] and results[0][-1] == pytest.approx(0.04)


@pytest.mark.parametrize("function", [lambda x: 0 * x, lambda x, strength: strength * x])
def test_a_custom_function_augments_real_and_fake_samples_except_in_evaluate(function):
    model = gan(game=games.NonSaturating(augment=function), compile=EAGER)
    assert model.test_on_batch(DATA)[1] != pytest.approx(np.log(4))
    assert model.train_on_batch(DATA)[1] == pytest.approx(np.log(4))


@pytest.mark.portable
def test_the_dirac_gan_follows_its_known_recurrence():
    class Dirac(keras.Model):
        def build(self, _):
            self.theta = self.add_weight((1,), "ones")

        def call(self, noise):
            return self.theta + 0 * noise

    generator, critic = Dirac(), build_sequential((1,), layers.Dense(1, use_bias=False))
    generator(np.zeros((1, 1), "float32"))
    critic.set_weights([np.ones((1, 1))])
    options = {"game": games.Minimax(r1=1), "probe": None, "compile": EAGER}
    model = gan((generator, critic), lambda: keras.optimizers.SGD(0.1), **options)
    fit(model, np.zeros((24, 1)))
    theta = psi = 1.0
    for _ in range(3):
        psi -= 0.1 * (theta / (1 + np.exp(-psi * theta)) + psi)
        theta += 0.1 * psi / (1 + np.exp(-psi * theta))
    assert state(model)[:2] == pytest.approx([theta, psi])


class CustomOutputNet(SubclassedNet):
    def __init__(self, output_function):
        super().__init__(1)
        self.output_function = output_function

    def call(self, x):
        return self.output_function(self.out(x))


SIGMOID_NETS = {
    "a layer": lambda: build_sequential((2,), layers.Dense(1, "sigmoid"), layers.Flatten()),
    "an operation": lambda: CustomOutputNet(ops.sigmoid),
    "a mean": lambda: CustomOutputNet(lambda x: ops.mean(ops.sigmoid(ops.tile(x, (1, 3))), 1)),
    "pooling": lambda: build_sequential(
        (2,),
        layers.RepeatVector(2),
        layers.Dense(1, "sigmoid"),
        layers.GlobalAveragePooling1D(),
    ),
}


@pytest.mark.portable
@pytest.mark.parametrize("output_function", SIGMOID_NETS)
@pytest.mark.parametrize("logit", [0.0, 5.0, 14.0])
def test_a_sigmoid_is_detected_for_any_weights(output_function, logit):
    critic = SIGMOID_NETS[output_function]()
    critic(DATA)
    critic.set_weights([np.zeros((2, 1)), np.array([logit])])
    expected = np.logaddexp(0, logit) + np.logaddexp(0, -logit)
    assert compute_critic_loss(critic) == pytest.approx(expected, rel=0.01)


@pytest.mark.portable
def test_logits_that_look_like_probabilities_stay_logits_and_an_lstm_may_end_in_a_sigmoid():
    assert compute_critic_loss(CustomOutputNet(lambda x: 0 * x + 0.5)) == pytest.approx(
        np.log1p(np.exp([0.5, -0.5])).sum()
    )
    recurrent = build_sequential((2,), layers.Reshape((2, 1)), layers.LSTM(1, activation="sigmoid"))
    recurrent.set_weights([np.zeros_like(weight) for weight in recurrent.get_weights()])
    probability = float(recurrent(DATA[:1])[0, 0])
    assert compute_critic_loss(recurrent) == pytest.approx(
        -np.log(probability * (1 - probability)), rel=1e-4
    )
    with pytest.raises(ValueError, match="softmax"):
        compute_critic_loss(CustomOutputNet(lambda x: ops.softmax(ops.tile(x, (1, 2)))))


@pytest.mark.portable
def test_nets_get_only_the_configured_batch_size_and_a_stateful_one_keeps_its_state():
    sizes = set()

    def pack(x):
        sizes.add(x.shape[0])
        return ops.reshape(x, (2, 20))

    rnn = layers.SimpleRNN(2, stateful=True, unroll=True)
    generator = keras.Sequential([keras.Input((1, 3), batch_size=20), rnn])
    critic = build_sequential((2,), layers.Lambda(pack, (20,)), layers.Dense(1))
    sizes.clear()
    model = gan((generator, critic))
    fit(model, DATA[:50], gapctl.SaddleGapController(), batch_size=20, epochs=2)
    assert np.isfinite(model.evaluate(DATA[:50], batch_size=20, verbose=0)).all()
    assert model.generate(7).shape == (7, 2)
    assert sizes == {20}
    assert np.abs(rnn.states[0].numpy()).min() > 0


def test_a_critic_that_normalizes_first_still_depends_on_the_mean():
    keras.utils.set_random_seed(0)
    critic = build_sequential(
        (2,), layers.Dense(8), layers.BatchNormalization(), layers.ReLU(), layers.Dense(1)
    )
    assert compute_critic_loss(critic, DATA[:8] + 3) != pytest.approx(
        compute_critic_loss(critic, DATA[:8]), abs=0.01
    )


@pytest.mark.portable
def test_unseeded_draws_are_fresh_in_training_and_follow_the_seed_of_generate():
    class Jitter(layers.Layer):
        def call(self, x):
            return x + keras.random.normal((1,))

        def compute_output_shape(self, shape):
            return shape

    class MeanGame(gapctl.Game):
        def payoff(self, generator, discriminator, batch):
            return ops.mean(generator(batch.x)) + 0 * discriminator(batch.x)

    noise = keras.Input((2,))
    generated = layers.Dropout(0.5)(Jitter()(layers.Dense(2)(noise)), training=True)
    nets = keras.Model(noise, generated), games.Point(0.0)
    model, losses = gan(nets, lambda: keras.optimizers.SGD(0.0), game=MeanGame(), probe=None), set()
    keras.utils.set_random_seed(3)
    thread = threading.Thread(
        target=lambda: losses.update(model.train_on_batch(DATA)[0] for _ in "abc")
    )
    thread.start()
    thread.join()
    assert len(losses) == 3
    np.testing.assert_array_equal(model.generate(9), model.generate(9))


@pytest.mark.tensorflow
def test_float64_trains():
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    try:
        model, recorder = gan(game="wasserstein_gp", compile=EAGER), OnBlock()
        fit(model, DATA.astype(float), gapctl.SaddleGapController(), recorder, steps_per_epoch=5)
        assert model.generate(2).dtype == np.float64 and recorder.readings[0].gap > 0
    finally:
        keras.config.set_floatx("float32")
        keras.config.set_dtype_policy("float32")


@pytest.mark.portable
@pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")
def test_a_game_may_take_forward_derivatives():
    import jax

    class JvpGame(gapctl.Game):
        def payoff(self, generator, discriminator, batch):
            return ops.mean(jax.jvp(discriminator, (batch.x,), (batch.x,))[1]) * generator(batch.x)

    critic = build_sequential((2,), layers.Dense(2, kernel_initializer="ones"))
    model = gan((games.Point(1.0), critic), game=JvpGame(), probe=None)
    assert model.train_on_batch(DATA[:2])[1] == pytest.approx(-DATA[:2].sum(1).mean())
