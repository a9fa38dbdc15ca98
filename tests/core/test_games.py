import math

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import DATA, OnBlock, fit, gan, players

import keras_gapctl as gapctl
from keras_gapctl import backend, games
from keras_gapctl.experiments import nets
from keras_gapctl.games import defaults
from keras_gapctl.games.evaluator import LossEvaluator, create_replica_batch


def softplus(x):
    return math.log1p(math.exp(x))


# For logits 0.5 (real) and -0.25 (fake): payoff, generator loss. Then the logit at equilibrium.
EXPECTED = {
    "non_saturating": (-softplus(-0.5) - softplus(-0.25), softplus(0.25), 0.0),
    "minimax": (-softplus(-0.5) - softplus(-0.25), -softplus(-0.25), 0.0),
    "hinge": (-1.25, 0.25, 0.0),
    "least_squares": (-0.15625, 0.78125, 0.5),
    "wasserstein_gp": (0.75, 0.25, 0.0),
    "relativistic": (-softplus(-0.75), softplus(0.75), 0.0),
}
every_game = pytest.mark.parametrize("name", games.BY_NAME)


def create_logits(value):
    return ops.full((4, 1), value)


def create_batch(data):
    counter = ops.convert_to_tensor(0, backend.SEED_DTYPE)
    return create_replica_batch(
        keras.tree.map_structure(ops.convert_to_tensor, data), counter, "test"
    )


def build_linear_critic(kernel):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    model.set_weights([np.array(kernel)[:, None], np.zeros(1)])
    return model


@every_game
def test_payoff_and_loss_match_their_definitions(name):
    game, pair = games.get(name), (create_logits(0.5), create_logits(-0.25))
    measured = float(game.payoff_from_logits(*pair)), float(game.generator_loss_from_logits(*pair))
    assert measured == pytest.approx(EXPECTED[name][:2])


@every_game
def test_the_value_is_the_best_payoff_against_a_perfect_generator(name):
    game = games.get(name)
    payoffs = [
        float(game.payoff_from_logits(create_logits(c), create_logits(c)))
        for c in np.linspace(-2, 2, 9)
    ]
    assert max(payoffs) == pytest.approx(game.value)
    best = create_logits(EXPECTED[name][2])
    assert float(game.payoff_from_logits(best, best)) == pytest.approx(game.value)


@every_game
def test_a_game_round_trips_through_its_config(name):
    game = games.BY_NAME[name](0.5, r2=0.25)
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(game))
    assert (type(copy), vars(copy)) == (type(game), vars(game))


@every_game
def test_fit_moves_the_generator_to_the_data(name):
    # In one dimension a critic with a two-sided penalty cannot change sign; with R1 it can.
    game = games.BY_NAME[name](r1=0.1, gradient_penalty=0.1 * (name == "wasserstein_gp"))
    model, recorder = gan(game=game, probe=gapctl.Probe()), OnBlock()
    for optimizer in (model.generator_optimizer, model.discriminator_optimizer):
        optimizer.learning_rate = 1e-2
    fit(model, DATA + 1, recorder, steps_per_epoch=400)
    assert model.generate(500).mean(axis=0) == pytest.approx([1.3, 0.8], abs=0.25)
    assert all(0 <= reading.gap < math.inf for reading in recorder.readings)


@pytest.mark.parametrize(
    ("options", "penalty"), [({"r1": 2}, 25), ({"r2": 4}, 50), ({"gradient_penalty": 10}, 160)]
)
def test_penalties_at_a_gradient_norm_of_five(options, penalty):
    generator, batch = players()[0], create_batch((DATA,))
    plain, penalised = (
        float(
            LossEvaluator(
                generator, build_linear_critic([3.0, 4.0]), games.Hinge(**arguments)
            ).compute_payoff(batch, {})
        )
        for arguments in ({}, options)
    )
    assert plain - penalised == pytest.approx(penalty, rel=1e-5)


@pytest.mark.portable
def test_penalties_are_finite_at_a_zero_gradient():
    evaluator = LossEvaluator(
        players()[0], build_linear_critic([0.0, 0.0]), games.WassersteinGP(r1=1, r2=1)
    )
    evaluator.validate_game((DATA,))
    gradient = evaluator.compute_gradient(
        evaluator.discriminator, create_batch((DATA,)), {}, lambda loss: loss
    )
    assert float(gradient.logs["discriminator_loss"]) == pytest.approx(10, rel=1e-4)
    assert all(np.isfinite(ops.convert_to_numpy(part)).all() for part in gradient.values)


def test_the_gradient_penalty_mixes_uniformly():
    # D(x) = x²/2 has gradient u at the mix u of 0 and 1, and E(u - 1)² = 1/3.
    generator = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    generator.set_weights([np.zeros((1, 1)), np.ones(1)])
    square = keras.Sequential([keras.Input((1,)), layers.Lambda(lambda x: x * x / 2 + 5)])
    evaluator = LossEvaluator(generator, square, games.WassersteinGP(gradient_penalty=1))
    payoff = evaluator.compute_payoff(create_batch((np.zeros((20000, 1), "float32"),)), {})
    assert float(payoff) == pytest.approx(-0.5 - 1 / 3, abs=0.01)


@pytest.mark.portable
@pytest.mark.xla
def test_a_conditional_generator_learns_each_class():
    labels = np.arange(80) % 2
    keras.utils.set_random_seed(0)
    model = gan(nets.mlp((2,), 0.05, 2, None), game=games.NonSaturating(r1=0.1), probe=None)
    fit(model, DATA * 0.1 + (2 * labels[:, None] - 1), y=labels, steps_per_epoch=700)
    for label, centre in enumerate([-1, 1]):
        assert model.generate(99, np.full(99, label)).mean() == pytest.approx(centre, abs=0.3)


def test_dict_batches_condition_on_images_without_noise():
    keras.utils.set_random_seed(0)
    sketch, photo = (keras.Input((4, 4, 1), name=name) for name in ("sketch", "photo"))
    generator = keras.Model({"sketch": sketch}, layers.Conv2D(1, 1)(sketch))
    features = layers.Conv2D(8, 1, activation="tanh")(layers.Concatenate()([sketch, photo]))
    model = gan(
        (generator, keras.Model({"photo": photo, "sketch": sketch}, layers.Conv2D(1, 1)(features))),
        lambda: keras.optimizers.Adam(1e-2, 0.5),
        game=games.NonSaturating(r1=0.1),
    )
    sketches = np.random.default_rng(0).uniform(-1, 1, (64, 4, 4, 1))
    fit(model, {"sketch": sketches, "photo": -0.5 * sketches}, steps_per_epoch=500)
    generated = model.generate(64, {"sketch": sketches})
    assert np.polyfit(sketches.ravel(), generated.ravel(), 1)[0] == pytest.approx(-0.5, abs=0.05)


def test_missing_and_misshapen_labels_are_reported():
    model = gan(nets.mlp((2,), 0.05, 2, None))
    with pytest.raises(ValueError, match="Pass labels too"):
        fit(model)
    with pytest.raises(ValueError, match=r"takes conditions of shape \(\)"):
        fit(model, y=np.zeros((80, 2)))


CLASSES = np.eye(3)[np.arange(64) % 3]
NUMBERS = np.random.default_rng(0).normal(size=(64, 2))


@pytest.mark.parametrize(
    ("samples", "is_table"),
    [
        (np.c_[NUMBERS, CLASSES], True),
        (np.c_[(CLASSES - 1 / 3) * [1, 2, 3], np.zeros(64), NUMBERS], True),  # scaled
        (np.c_[CLASSES[:, :1], NUMBERS[:, :1], CLASSES[:, 1:]], False),
        (np.c_[NUMBERS, np.ones(64), CLASSES[:, 0]], False),
        (np.float32(np.random.default_rng(0).random((64, 784)) < 0.2), False),  # flat masks
        (gapctl.streams.load("digits").rows[:32].reshape(32, -1), False),
        (CLASSES[:, :, None], False),
    ],
)
def test_one_hot_columns_are_recognised(samples, is_table):
    assert bool(defaults.choose_game(samples).r1) == is_table


def test_a_sorted_table_gets_the_penalties_by_default_and_keeps_them():
    table = np.eye(2, dtype="float32")[np.arange(400) // 200]
    unused = gapctl.AdversarialModel.from_config(gan().get_config())
    unused.compile(run_eagerly=True)
    named = gan(game="non_saturating", compile={"run_eagerly": True})
    for model in unused, named:
        fit(model, table, steps_per_epoch=1)
        fit(model, DATA, steps_per_epoch=1)
    assert gapctl.AdversarialModel.from_config(unused.get_config()).game.r2 == 0.1
    assert isinstance(unused.meter.evaluator.game, games.Relativistic) and not named.game.r1
