import re

import keras
import numpy as np
import pytest
from support import predict

from keras_gapctl.experiments import nets
from keras_gapctl.experiments.speed import command, main, measurements
from keras_gapctl.experiments.speed.cases import CASES
from keras_gapctl.experiments.speed.expert_loop import build_expert_timer
from keras_gapctl.experiments.speed.handwritten import HandWrittenGan

POINTS = np.random.default_rng(0).normal(2, 0.1, (64, 2)).astype(np.float32)


class CallCounter(keras.Layer):
    def build(self, shape):
        self.count = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        self.count.assign_add(1)
        return x


def build_gan(**options):
    keras.utils.set_random_seed(0)
    generator, discriminator = nets.toy(8, 1)
    counted = keras.Sequential([keras.Input((8,)), generator, CallCounter()])
    return HandWrittenGan(counted, discriminator, **options)


def count_generator_passes(model):
    return int(model.generator.layers[-1].count.numpy())


@pytest.mark.portable
@pytest.mark.xla
@pytest.mark.slow
def test_the_expert_loop_trains_with_one_generator_pass_per_step():
    model = build_gan(single_pass=True)
    noise = np.random.default_rng(0).standard_normal((256, 8), np.float32)
    untrained_error = np.abs(np.mean(predict(model.generator.layers[0], noise), 0) - 2).sum()
    timer = build_expert_timer(model, (POINTS,), 16)
    steps_before = int(model.optimizer.pair[1].iterations.numpy())
    timer(1000)
    steps = [int(optimizer.iterations.numpy()) for optimizer in model.optimizer.pair]
    assert steps == [steps_before + 1000] * 2 == [count_generator_passes(model)] * 2
    assert (
        np.abs(np.mean(predict(model.generator.layers[0], noise), 0) - 2).sum()
        < 0.7 * untrained_error
    )


@pytest.mark.portable
def test_the_usual_gan_has_two_generator_passes_per_step():
    model = build_gan(game="wasserstein_gp")
    history = model.fit(POINTS, batch_size=16, verbose=0).history
    assert count_generator_passes(model) == 8
    assert np.isfinite(history["d_loss"]).all()


@pytest.mark.slow
def test_each_controlled_round_starts_at_the_same_step():
    with measurements.open_workload("tiny", 50) as workload:
        fit_timer = workload.build_fit_timer("controlled")
        timer = fit_timer.restart_each_run(workload.directory / "start.weights.h5")
        for _ in range(2):
            timer(50)
            assert fit_timer.model.step_count == 51


@pytest.mark.slow
def test_the_command_prints_ratios_and_caches_them(tmp_path, monkeypatch, capsys):
    calls = []

    def run_inline(function, *arguments):
        calls.append(function(*arguments))
        return calls[-1]

    monkeypatch.setattr(command, "run_in_subprocess", run_inline)
    options = ["--cases=tiny", "--steps=50", "--rounds=1", f"--out={tmp_path}"]
    for _ in range(2):
        main([*options, "--baselines", "usual", "uncontrolled"])
    (seconds,) = calls
    ratio = f"{seconds['usual'][0] / seconds['controlled'][0]:.2f}"
    assert len(re.findall(rf"\| tiny \| [\d.]+ \| {ratio} ", capsys.readouterr().out)) == 2


@pytest.mark.parametrize("name", ["normalised", "dcgan-64", "sngan"])
def test_a_generator_outputs_the_shape_of_its_data(name):
    generator, discriminator = CASES[name].build_nets(CASES[name].shape)
    (samples,) = CASES[name].generate_arrays(1)
    assert generator.output_shape[1:] == samples.shape[1:] == discriminator.input_shape[1:]


def test_the_command_rejects_steps_that_the_expert_loop_cannot_run(capsys):
    with pytest.raises(SystemExit):
        main(["--steps=70"])
    assert "multiple of 50" in capsys.readouterr().err
