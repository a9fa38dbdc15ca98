"""The costly observables and the rollouts, against known answers."""

import keras
import numpy as np
import pytest
from critical_support import Spy, X, Y, regressor, reused, train, weights
from keras import layers, optimizers
from support import predict

import keras_gapctl as gapctl
from keras_gapctl import CriticalRateController, Rollouts
from keras_gapctl.laws import FollowSchedule
from keras_gapctl.observables import RitzValue, StateNorm
from keras_gapctl.observables.ritz import estimate_top_eigenvalue

HESSIAN = 2 * X.T @ X / len(X)
STABILITY_LIMIT = 2 / np.linalg.eigvalsh(HESSIAN)[-1]


def build_linear_model(optimizer, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, use_bias=False)])
    model.compile(optimizer, "mse", **options)
    return model


def test_lanczos_finds_the_top_eigenvalue_and_not_the_largest_in_magnitude():
    spectrum = np.concatenate([np.linspace(-9, 1, 200), [5.0]])
    assert estimate_top_eigenvalue(lambda v: spectrum * v, np.ones(201), 20) == pytest.approx(
        5, 1e-3
    )


@pytest.mark.parametrize("adam", [False, True])
def test_the_ritz_value_of_least_squares(adam):
    model = build_linear_model(
        optimizers.Adam(0.01) if adam else optimizers.SGD(0.01, momentum=0.5)
    )
    gradient = 2 * X.T @ (X @ weights(model) - Y[:, 0]) / len(X)
    controller = CriticalRateController(law="follow", observable="ritz")
    train(model, controller, batch_size=len(X))
    top = np.linalg.eigvals(HESSIAN / np.abs(gradient) if adam else HESSIAN).real.max()
    expected = top, 0.01 * top / (38 if adam else 3)
    assert controller.readings[0].sighting == pytest.approx(expected, rel=1e-3)


def test_an_observable_past_its_limit_reduces_the_rate():
    model, spy = reused(), Spy()
    observation = gapctl.laws.critical.records.Sighting

    class ProportionalObservable:
        every = 1

        def watch(self, subject):
            return lambda batch, rate: observation(rate, rate / 0.01)

    train(model, CriticalRateController(law=spy, observable=ProportionalObservable()), epochs=4)
    assert spy.rates[-1] == pytest.approx(0.01, rel=0.01)


@pytest.mark.portable
def test_the_state_norm_is_the_layers_root_mean_square():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2, 2)), layers.SimpleRNN(3), layers.Dense(1)])
    model.compile("sgd", "mse")
    controller, sequences = CriticalRateController(observable=StateNorm()), X.reshape(-1, 2, 2)
    train(model, controller, x=sequences, batch_size=len(X))
    norm = np.sqrt(np.mean(np.square(predict(model.layers[0], sequences))))
    assert controller.readings[0].sighting == pytest.approx((norm, norm / 0.9), rel=1e-4)


@pytest.mark.portable
def test_rollouts_find_the_stability_limit_of_least_squares():
    model, rollouts = (
        build_linear_model(optimizers.SGD(), metrics=["mae"]),
        Rollouts(factors=(0.8, 1.0, 1.25, 1.5)),
    )
    tracked = rollouts.tracked(model, [(X, Y)] * 16, 0.0, 0.9 * STABILITY_LIMIT / 15)
    assert list(tracked.values()) == [True, True, True, False]


def test_measuring_and_rolling_out_change_nothing():
    class HalvingLaw(FollowSchedule):
        def decide(self, state, request):
            state, decision = super().decide(state, request)
            return state, decision._replace(rate=request.rate / 2, slope=1e-4)

    def run(**options):
        extra = [layers.BatchNormalization(), layers.Dropout(0.3, seed=1)]
        model = regressor(optimizers.Adam(0.01), extra)
        history = train(model, CriticalRateController(law=HalvingLaw(), **options))
        state = [np.ravel(v.numpy()) for v in model.variables + model.optimizer.variables]
        return (
            np.concatenate(state),
            history,
            model.critical_rate_memory.state.limiters[""].slope_scale,
        )

    plain, observed = run(), run(observable=RitzValue(5, 2), calibration=Rollouts(10, 4))
    np.testing.assert_array_equal(plain[0], observed[0])
    assert plain[1] == observed[1]
    assert plain[2] == 1 != observed[2]


def test_the_ritz_value_needs_an_optimizer_with_a_known_limit():
    with pytest.raises(ValueError, match="not for RMSprop"):
        train(regressor("rmsprop"), CriticalRateController(observable="ritz"))
