import keras
import numpy as np
import pytest
from keras import ops, optimizers
from support import DATA, fit, gan, players

import keras_gapctl as gapctl
from keras_gapctl import backend
from keras_gapctl.optimizers import OptimisticAdam, get_rate, reset_slots, set_rate

WITH_MOMENTUM = [
    optimizers.Adam,
    optimizers.AdamW,
    optimizers.Adamax,
    optimizers.Lamb,
    optimizers.Lion,
    optimizers.Muon,
    optimizers.Nadam,
    OptimisticAdam,
    lambda rate: optimizers.RMSprop(rate, momentum=0.9),
    lambda rate: optimizers.SGD(rate, momentum=0.9),
    lambda rate: optimizers.Adam(rate, amsgrad=True, use_ema=True),
    lambda rate: optimizers.LossScaleOptimizer(optimizers.Adam(rate), initial_scale=1.0),
]
WITHOUT = [
    optimizers.Adadelta,
    optimizers.Adafactor,
    optimizers.Adagrad,
    optimizers.Ftrl,
    optimizers.RMSprop,
    optimizers.SGD,
    optimizers.ScheduleFreeAdamW,
]


def travelled(make, steps=6):
    weight, optimizer = keras.Variable(np.ones((2, 2), "float32")), make(0.01)
    optimizer.build([weight])

    def step(gradient):
        before = weight.numpy()
        backend.apply_gradients(optimizer, [ops.full((2, 2), gradient)], [weight])
        return float(np.mean(weight.numpy() - before))

    return optimizer, step, [step(1.0) for _ in range(steps)][-1]


@pytest.mark.parametrize("make", WITH_MOMENTUM)
def test_after_a_reset_the_next_step_follows_the_new_gradient_and_is_no_longer(make):
    optimizer, step, usual = travelled(make)
    reset_slots(optimizer)
    assert int(optimizer.iterations.numpy()) == 6
    assert get_rate(optimizer) == pytest.approx(0.01)
    assert 0 < step(-1.0) <= 1.1 * abs(usual)


@pytest.mark.parametrize("make", WITHOUT)
def test_a_reset_leaves_optimizers_without_momentum_alone(make):
    optimizer, *_ = travelled(make)
    before = [variable.numpy() for variable in optimizer.variables]
    reset_slots(optimizer)
    for value, variable in zip(before, optimizer.variables, strict=True):
        np.testing.assert_array_equal(value, variable.numpy())


def test_every_built_in_optimizer_is_covered():
    kinds = {type(make(0.1)) for make in WITH_MOMENTUM + WITHOUT}
    built_in = {k for k in vars(optimizers).values() if isinstance(k, type)}
    assert {kind.__name__ for kind in built_in - kinds} <= {
        "Optimizer",
        "MultiOptimizer",
        "OptimizerMap",
    }


def test_the_rate_is_set_through_a_wrapper():
    optimizer = optimizers.LossScaleOptimizer(optimizers.SGD(0.1))
    set_rate(optimizer, 0.25)
    assert get_rate(optimizer) == get_rate(optimizer.inner_optimizer) == 0.25


def test_optimistic_adam_follows_its_formula():
    _, step, first = travelled(OptimisticAdam, steps=1)
    assert (first, step(1.0)) == pytest.approx((-0.02, -0.01), rel=1e-3)


def test_loss_scaling_does_not_change_the_steps():
    plain = gan(optimizer=lambda: optimizers.SGD(0.1), probe=None)
    scaled = gan(optimizer=lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.1)), probe=None)
    for model in (plain, scaled):
        fit(model)
    np.testing.assert_allclose(plain.generate(4), scaled.generate(4), atol=1e-5)


def test_accumulation_and_ema_work_for_both_players():
    options = {"gradient_accumulation_steps": 2, "use_ema": True, "ema_momentum": 0.5}
    model = gan(optimizer=lambda: optimizers.Adam(0.01, **options))
    fit(model, DATA, gapctl.SaddleGapController(gapctl.laws.TravelBudget(opening_rate=np.inf)))
    for role, start in zip(("generator", "discriminator"), players(), strict=True):
        optimizer, kernel = getattr(model, f"{role}_optimizer"), getattr(model, role).weights[0]
        assert int(optimizer.iterations) == 5
        np.testing.assert_array_equal(kernel, optimizer._model_variables_moving_average[0])
        assert np.abs(kernel.numpy() - start.get_weights()[0]).max() > 1e-3
