"""The weights at every entry point, and the built-in callbacks and optimizers on a game."""

import inspect

import keras
import numpy as np
import pytest
from keras import callbacks as builtin
from keras import optimizers
from support import DATA, fit, gan, players, predict, state
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_gapctl as gapctl
from keras_gapctl.experiments.custom_steps import Dcgan
from keras_gapctl.optimizers import get_rate

NOISE = np.random.default_rng(0).standard_normal((8, 3), np.float32)
EAGER = {"run_eagerly": True}


def list_subclasses(module, base):
    found = {cls for _, cls in inspect.getmembers(module, inspect.isclass)}
    return sorted(
        cls.__name__ for cls in found - {base, builtin.CallbackList} if issubclass(cls, base)
    )


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    model, start = gan(), tmp_path_factory.mktemp("start") / "start.weights.h5"
    fit(model, DATA, gapctl.SaddleGapController(), epochs=9)
    model.save_weights(start)
    return model, start


@pytest.fixture
def model(compiled):
    """A model after warm-up, whose average differs from its live weights."""
    compiled[0].load_weights(compiled[1])
    return compiled[0]


class ScoreRecorder(builtin.Callback):
    """Logs the second epoch as the best, and records each epoch's samples."""

    def __init__(self):
        super().__init__()
        self.samples, self.live = [], []

    def on_epoch_end(self, epoch, logs):
        self.samples.append(self.model.generate(8))
        self.live.append(predict(self.model.generator, NOISE))
        logs["my_distance"] = abs(epoch - 1)


@pytest.mark.portable
def test_every_entry_point_uses_the_weights_that_were_scored(model, tmp_path):
    best = builtin.ModelCheckpoint(tmp_path / "best.keras", "my_distance", save_best_only=True)
    stop = builtin.EarlyStopping("my_distance", patience=2, restore_best_weights=True)
    fit(model, DATA, gapctl.SaddleGapController(), score := ScoreRecorder(), best, stop, epochs=9)
    assert len(score.samples) == 4 and np.abs(score.samples[1] - score.live[1]).max() > 1e-3
    for one in model, keras.models.load_model(tmp_path / "best.keras"):
        for samples in (
            one.generate(8),
            one.predict(NOISE, verbose=0),
            predict(one.generator, NOISE),
        ):
            np.testing.assert_allclose(samples, score.samples[1], atol=1e-6)


def test_an_interrupted_fit_swaps_in_the_average_and_unsubscribes_its_dashboard(model, tmp_path):
    def interrupt(epoch, logs):
        raise KeyboardInterrupt

    callbacks = gapctl.SaddleGapController(), gapctl.Dashboard(tmp_path), (score := ScoreRecorder())
    with pytest.raises(KeyboardInterrupt):
        fit(model, DATA, *callbacks, builtin.LambdaCallback(on_epoch_end=interrupt))
    np.testing.assert_allclose(model.generator(NOISE), score.samples[0], atol=1e-6)
    fit(model, DATA, gapctl.SaddleGapController())
    callbacks[1].on_train_end()
    assert [e.step for e in EventAccumulator(str(tmp_path)).Reload().Scalars("gap/gap")] == [
        95,
        100,
    ]


def test_a_resume_from_an_earlier_step_leaves_one_curve(model, compiled, tmp_path):
    for epochs in 2, 1:
        model.load_weights(compiled[1])
        fit(model, DATA, gapctl.SaddleGapController(), gapctl.Dashboard(tmp_path), epochs=epochs)
    assert [e.step for e in EventAccumulator(str(tmp_path)).Reload().Scalars("gap/gap")] == [
        95,
        100,
    ]
    assert gapctl.Dashboard("gs://bucket/run").log_dir == "gs://bucket/run"


@pytest.mark.tensorflow
@pytest.mark.parametrize("is_custom", [True, False])
def test_the_dashboard_counts_batches_whatever_the_optimizers(is_custom, tmp_path):
    model = Dcgan(*players(last="sigmoid")) if is_custom else players()[1]
    if not is_custom:
        model.compile(optimizers.SGD(gradient_accumulation_steps=40), "mse")
    for _ in range(2):
        model.fit(DATA, DATA[:, :1], 4, 2, 0, [gapctl.Dashboard(tmp_path)])
    curve = (
        EventAccumulator(str(tmp_path))
        .Reload()
        .Scalars("loss/d_loss" if is_custom else "loss/loss")
    )
    assert [event.step for event in curve] == [20, 40, 60, 80]


def test_a_state_tree_contains_the_complete_run_state(model):
    tree, results = model.get_state_tree("numpy_array"), []
    for _ in range(2):
        fit(model, DATA, gapctl.SaddleGapController())
        results.append([*state(model), model.run_state.step])
        model.set_state_tree(tree)
    assert results[0] == results[1]


def count_files(directory, pattern):
    return len(list(directory.rglob(pattern)))


REJECTED = {
    "LearningRateScheduler": lambda: builtin.LearningRateScheduler(lambda epoch: 0.1),
    "ReduceLROnPlateau": builtin.ReduceLROnPlateau,
    "SwapEMAWeights": builtin.SwapEMAWeights,
}
# A factory that takes a directory, and a check of the documented result after two epochs.
SUPPORTED = {
    "BackupAndRestore": (
        lambda path: builtin.BackupAndRestore(path, 7, delete_checkpoint=False),
        lambda path, _: count_files(path, "*.h5") == 1,
    ),
    "CSVLogger": (
        lambda path: builtin.CSVLogger(path / "log.csv"),
        lambda path, _: (path / "log.csv").read_text().count("\n") == 3,
    ),
    "EarlyStopping": (
        lambda _: builtin.EarlyStopping("discounted_gap", 1e9, restore_best_weights=True),
        lambda _, callback: (callback.stopped_epoch, callback.best_epoch) == (1, 0),
    ),
    "History": (lambda _: builtin.History(), lambda _, callback: len(callback.history["gap"]) == 2),
    "LambdaCallback": (
        lambda path: builtin.LambdaCallback(
            on_train_batch_end=lambda n, logs: (path / f"{n}").touch()
        ),
        lambda path, _: count_files(path, "*") == 10,
    ),
    "ModelCheckpoint": (
        lambda path: builtin.ModelCheckpoint(path / "{epoch}.keras", "discounted_gap"),
        lambda path, _: count_files(path, "*.keras") == 2,
    ),
    "OrbaxCheckpoint": (None, None),  # it saves `get_state_tree()`, which is tested separately
    "ProgbarLogger": (lambda _: builtin.ProgbarLogger(), lambda _, callback: callback.seen == 10),
    "RemoteMonitor": (lambda _: builtin.RemoteMonitor(), None),
    "TensorBoard": (
        lambda path: builtin.TensorBoard(path, 1, update_freq=5, write_steps_per_second=True),
        lambda path, _: (
            "epoch_steps_per_second" in str(EventAccumulator(str(path / "train")).Reload().Tags())
        ),
    ),
    "TerminateOnNaN": (
        lambda _: builtin.TerminateOnNaN(),
        lambda _, callback: not callback.model.stop_training,
    ),
}


@pytest.mark.parametrize("name", list_subclasses(builtin, builtin.Callback))
def test_each_builtin_callback_works_or_is_rejected_before_training(
    name, model, tmp_path, monkeypatch
):
    if name in REJECTED:
        with pytest.raises(ValueError, match=f"{name} drives `model.optimizer`"):
            fit(model, DATA, gapctl.SaddleGapController(), REJECTED[name]())
        assert model.run_state.step == 90
        return
    create, check = SUPPORTED[name]
    if create is None:
        pytest.skip("needs Orbax")
    posted = []
    monkeypatch.setattr("requests.post", lambda *_, **message: posted.append(message))
    fit(model, DATA, gapctl.SaddleGapController(), callback := create(tmp_path), epochs=2)
    assert model.run_state.step == 110
    assert check(tmp_path, callback) if check else len(posted) == 2


class Wrapper(optimizers.Optimizer):
    """Has the structure of a Lookahead wrapper."""

    def __init__(self):
        super().__init__(1.0)
        self._optimizer = optimizers.Adam(1e-3)

    def update_step(self, gradient, variable, learning_rate):
        raise NotImplementedError

    def apply(self, grads, trainable_variables=None):
        self._optimizer.apply(grads, trainable_variables)

    learning_rate = property(lambda self: self._optimizer.learning_rate)


def create_multi_optimizer():
    split = optimizers.OptimizerMap(optimizers.SGD(0.1), {".*bias": optimizers.Adam(1e-3)})
    return optimizers.MultiOptimizer(split)


WRAPPERS = {
    "LossScaleOptimizer": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(1e-3)),
    "MultiOptimizer": create_multi_optimizer,
    "Wrapper": Wrapper,
}


class HaltGenerator:
    """Halts the generator, and leaves the discriminator a rate."""

    def initial_state(self):
        return gapctl.laws.baselines.BaselineState()

    def update(self, state, reading):
        return state, gapctl.laws.Decision(1e-12, 0.1, "test: stop")


@pytest.mark.parametrize("name", [*list_subclasses(optimizers, optimizers.Optimizer), "Wrapper"])
def test_each_optimizer_applies_the_decided_rate_or_is_rejected_before_training(name):
    create = WRAPPERS.get(name) or (lambda: getattr(optimizers, name)(1e-3))
    model = gan(optimizer=create, compile=EAGER, probe=gapctl.Probe(every=1))
    start, controller = state(model), gapctl.SaddleGapController(HaltGenerator(), min_rate=1e-12)
    if name in ("Ftrl", "MultiOptimizer"):
        with pytest.raises(ValueError, match=r"is Ftrl|several rates"):
            fit(model, DATA, controller)
        np.testing.assert_array_equal(start, state(model))
        fit(model, steps_per_epoch=1)
        assert not np.array_equal(start[:8], state(model)[:8])
        return
    states = []
    recorder = builtin.LambdaCallback(
        on_train_batch_end=lambda _, logs: states.append(state(model))
    )
    history = fit(model, DATA, controller, recorder, steps_per_epoch=2)
    assert history["discriminator_learning_rate"] == pytest.approx([0.1])
    assert get_rate(model.discriminator_optimizer) == pytest.approx(1e-3)
    first, second = np.abs(states[0] - start), np.abs(states[1] - states[0])
    assert (
        second[:8].max() < 1e-6 * first[:8].max() + 1e-7 and second[8:41].max() > first[8:41].max()
    )


def test_an_optimizers_ema_is_used_for_the_generator_and_survives_a_rollback():
    def create_adam():
        return optimizers.Adam(1e-3, use_ema=True, ema_momentum=0.999)

    model = gan(optimizer=create_adam, compile=EAGER)
    start, corrupted = model.generator.get_weights()[0], DATA[:24].copy()
    corrupted[9] = np.nan
    fit(
        model,
        corrupted,
        controller := gapctl.SaddleGapController(),
        score := ScoreRecorder(),
        shuffle=False,
    )
    assert controller.tally["rollback"] == 1
    np.testing.assert_allclose(model.generator.get_weights()[0], start, atol=1e-4)
    np.testing.assert_array_equal(model.generate(8), score.samples[0])


def test_weights_set_after_compile_are_what_a_schedule_free_optimizer_starts_from():
    model = gan(optimizer=lambda: optimizers.ScheduleFreeAdamW(1e-4), compile=EAGER, probe=None)
    model.generator.set_weights([np.full((3, 2), 7.0), np.zeros(2)])
    fit(model, steps_per_epoch=2)
    np.testing.assert_allclose(model.generator.get_weights()[0], 7, atol=1e-2)
