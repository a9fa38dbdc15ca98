"""Both controllers on a custom `train_step` in each backend's own idiom."""

import math
from functools import partial
from unittest.mock import Mock

import keras
import numpy as np
import pytest
from native_steps import NativeGan
from scipy import stats
from support import DATA, RecordingLaw, gan, python, state, stateful_players

import keras_gapctl as gapctl
from keras_gapctl import backend
from keras_gapctl.control.session import Session
from keras_gapctl.laws.baselines import FixedRates

pytestmark = pytest.mark.portable
# TensorFlow's steps have these tests in test_changing_steps.py and test_custom_step.py.
not_tensorflow = pytest.mark.skipif(
    keras.backend.backend() == "tensorflow", reason="needs JAX or PyTorch"
)
PROBE = gapctl.Probe(every=5)


def fit(model, *callbacks, epochs=4):
    return model.fit(DATA, None, 16, epochs, 0, list(callbacks), shuffle=False).history


def flatten_state(model):
    parts = [*model.weights, *model.g_optimizer.variables, *model.d_optimizer.variables]
    return np.concatenate([np.ravel(part.numpy()) for part in parts])


@not_tensorflow
@pytest.mark.parametrize("features", [{"penalty": 0.1, "repeats": 2}, {"start_step": 7}], ids=str)
def test_measuring_leaves_the_run_unchanged_and_finds_the_game(features):
    plain, controlled, law = (
        NativeGan(**features),
        NativeGan(**features),
        RecordingLaw(FixedRates()),
    )
    expected = fit(plain)
    fit(controlled, gapctl.SaddleGapController(law, probe=PROBE))
    np.testing.assert_allclose(flatten_state(controlled), flatten_state(plain), 1e-4, 1e-6)
    reading = law.readings[-1]
    assert reading.value == pytest.approx(-math.log(4), abs=1e-4) and reading.ceiling == 0
    assert reading.discriminator_losses[-1] == pytest.approx(expected["d_loss"][-1], 1e-4)
    assert reading.generator_losses[-1] == pytest.approx(expected["g_loss"][-1], 1e-4)
    assert reading.generator_fitted_gain > 0 and reading.discriminator_fitted_gain > 0
    assert reading.diversity > 1 and reading.gradient_agreement is None


@not_tensorflow
def test_a_controlled_step_survives_a_bad_batch_and_resumes_exactly(tmp_path):
    whole, resumed, path = NativeGan(l1=1.0), NativeGan(l1=1.0), tmp_path / "gan.weights.h5"
    controller, broken = gapctl.SaddleGapController(probe=PROBE), DATA.copy()
    history = fit(whole, controller, gapctl.Dashboard(tmp_path / "logs"), epochs=3)
    assert (
        history["generator_learning_rate"][-1]
        > 2e-3
        == pytest.approx(whole.g_optimizer.learning_rate.numpy())
    )
    assert "supervised" in controller.decision.reason
    whole.save_weights(path)
    resumed.load_weights(path)
    for model in whole, resumed:
        fit(model, gapctl.SaddleGapController(probe=PROBE), epochs=2)
    np.testing.assert_allclose(flatten_state(resumed), flatten_state(whole), 1e-5, 1e-7)
    broken[40] = np.nan
    whole.fit(broken, None, 16, 1, 0, [controller], shuffle=False)
    assert controller.tally["rollback"] == 1 and np.isfinite(flatten_state(whole)).all()


@not_tensorflow
def test_the_critical_rate_controller_limits_each_optimizer():
    model = NativeGan()
    model.d_optimizer.learning_rate = 100.0
    history = fit(model, gapctl.CriticalRateController())
    assert history["d_optimizer_applied_learning_rate"][-1] < 1
    assert history["g_optimizer_applied_learning_rate"][-1] == pytest.approx(2e-3)
    assert history["d_loss"][-1] < 2


@pytest.mark.tensorflow
@pytest.mark.slow
def test_a_custom_step_is_controlled_on_two_replicas():
    code = """if True:
        import math, sys
        import numpy as np, tensorflow as tf
        cpu = tf.config.list_physical_devices("CPU")[0]
        devices = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, devices)
        sys.path.insert(0, "tests")
        import keras_gapctl as gapctl
        from support import RecordingLaw
        from native_steps import NativeGan
        from support import DATA
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model = NativeGan()
        law = RecordingLaw(gapctl.laws.TravelBudget())
        controller = gapctl.SaddleGapController(law, probe=gapctl.Probe(every=5))
        history = model.fit(DATA, None, 16, 8, 0, [controller]).history
        assert abs(law.readings[-1].value + math.log(4)) < 1e-4
        assert law.readings[-1].discriminator_fitted_gain > 0
        assert history["discriminator_learning_rate"][-1] > 2e-3
        for weight in model.trainable_weights:
            np.testing.assert_array_equal(*(part.numpy() for part in weight.value.values))
        print(controller.verdict)
    """
    assert python(code).startswith("Healthy")


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs PyTorch")
def test_a_torch_module_is_refused_before_training():
    import torch

    layer = keras.layers.TorchModuleWrapper(torch.nn.Linear(2, 1))
    with pytest.raises(TypeError, match=r"The discriminator holds a `torch\.nn\.Module`"):
        gapctl.AdversarialModel(NativeGan().generator, keras.Sequential([layer]))


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs PyTorch")
@pytest.mark.parametrize("accumulation_steps", [None, 2], ids=["traced", "branches in Python"])
def test_a_pytorch_graph_trains_exactly_as_the_eager_step(accumulation_steps):
    def train(**options):
        optimizer = partial(keras.optimizers.Adam, gradient_accumulation_steps=accumulation_steps)
        probe, game = gapctl.Probe(every=2), "wasserstein_gp"
        model = gan(stateful_players(), optimizer, options, probe=probe, game=game)
        model.train_step = Mock(wraps=model.train_step)
        model.fit(DATA, None, 8, 3, 0, [gapctl.SaddleGapController()])
        return state(model), model.train_step.call_count

    (actual, python_calls), (expected, step_count) = train(), train(run_eagerly=True)
    np.testing.assert_array_equal(actual, expected)
    assert step_count == 30 and python_calls == (31 if accumulation_steps else 11)


def test_noise_has_the_right_distribution_and_differs_by_step_and_by_name():
    def sample(sampler, *seed):
        seed = keras.ops.convert_to_tensor(seed, backend.SEED_DTYPE)
        return backend.fetch(sampler((100, 100), seed)).ravel()

    assert stats.kstest(sample(backend.normal, 1, 2), "norm").pvalue > 0.001
    assert stats.kstest(sample(backend.uniform, 1, 2), "uniform").pvalue > 0.001
    draws = [sample(backend.normal, *seed) for seed in ((1, 2), (2, 2), (1, 3), (2, 1))]
    correlations = np.corrcoef([*draws, np.roll(draws[0], 1)]) - np.eye(5)
    assert np.abs(correlations).max() < 0.04


@not_tensorflow
def test_a_custom_step_is_read_once_in_an_interval(monkeypatch):
    model, synchronize, reads = NativeGan(), Session.synchronize, []

    def count_read(session, *arguments):
        reads.extend([session.state.step] * bool(session.pending))
        synchronize(session, *arguments)

    monkeypatch.setattr(Session, "synchronize", count_read)
    model.fit(DATA.repeat(8, 0), None, 16, 1, 0, [gapctl.SaddleGapController()])
    # The first steps are read until Keras' callback thread shows that nothing has batch hooks.
    assert {step for step in reads if step > 10} == {20, 40}


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs PyTorch")
def test_a_pytorch_loop_is_controlled_and_resumes_from_its_backup(tmp_path):
    def train(step_count):
        owner = NativeGan()
        with gapctl.ControlledLoop(
            owner.train_step, backup=tmp_path / "a.weights.h5", probe=PROBE
        ) as step:
            for _ in range(step_count):
                step(DATA[:16])
        return step, int(owner.d_optimizer.iterations.numpy())

    assert train(10)[0].controller.tally["raise"] == 2
    step, update_count = train(5)
    assert step.steps == update_count == 15


@not_tensorflow
def test_a_saved_run_moves_to_tensorflow_and_back(tmp_path):
    code = """if True:
        import sys, keras, numpy as np, keras_gapctl as gapctl
        model = keras.models.load_model(sys.argv[1])
        print(model.predict(np.ones((1, 3)), verbose=0).sum())
        model.compile(model.generator_optimizer, model.discriminator_optimizer, jit_compile=False)
        model.fit(np.ones((16, 2)), None, 8, 1, 0, [gapctl.SaddleGapController()])
        model.save(sys.argv[1])
    """
    model, path = gan(stateful_players()), tmp_path / "gan.keras"
    model.fit(DATA, None, 8, 1, 0, [gapctl.SaddleGapController()])
    model.save(path)
    output = float(python(code, path, KERAS_BACKEND="tensorflow"))
    assert output == pytest.approx(model.predict(np.ones((1, 3)), verbose=0).sum(), 1e-5)
    loaded = keras.models.load_model(path)
    history = loaded.fit(DATA, None, 8, 1, 0, [gapctl.SaddleGapController()]).history
    assert loaded.step_count == int(loaded.generator_optimizer.iterations.numpy()) == 22
    assert history["discriminator_learning_rate"][0] > 27 * 2e-5  # it has not restarted
