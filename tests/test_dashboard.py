import re
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import DATA, fit, gan, players
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_gapctl as gapctl
from keras_gapctl.dashboard.layout import create_layout
from keras_gapctl.dashboard.samples import draw_samples
from keras_gapctl.experiments import custom_steps
from keras_gapctl.reports import report

MARKUP = "note: <b>bold</b> **and** [a link](x)"


def load_events(directory):
    return EventAccumulator(str(directory)).Reload()


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    directory, model = tmp_path_factory.mktemp("logs"), gan(probe=gapctl.Probe())
    stream = gapctl.streams.rotating_classes((DATA, range(80)), 100, classes=40, batch_size=8)
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: report(model, 1, text=MARKUP))
    dashboard = gapctl.Dashboard(directory / "run", {"width": 8}, picture_every=100)
    for _ in range(2):
        fit(model, stream, gapctl.SaddleGapController(), dashboard, note, steps_per_epoch=100)
    builtin = keras.callbacks.TensorBoard(directory / "builtin")
    fit(model, stream, builtin, steps_per_epoch=20)
    return directory


def test_scalars_are_indexed_by_training_step_across_fits(logs):
    run = load_events(logs / "run")
    for tag in ("gap/gap", "gap/discounted", "loss/generator", "rate/discriminator"):
        assert [event.step for event in run.Scalars(tag)] == list(range(20, 201, 20))
    assert [event.value for event in run.Scalars("stream/phase")] == [0] * 5 + [1] * 5
    gap, *halves = (
        run.Scalars(f"gap/{n}")[-1].value for n in ("gap", "generator_half", "discriminator_half")
    )
    assert gap == pytest.approx(sum(halves), abs=1e-6)
    assert run.Images("samples")[-1].step == 200


def test_every_curve_has_a_chart_and_no_chart_is_empty():
    tags = ["critical/generator_asked_learning_rate", "critical/stability_margin", "mine/a+b"]
    assert {section: list(charts) for section, charts in create_layout(tags).items()} == {
        "What is the controller doing?": ["Generator asked and applied rate", "Stability margin"],
        "Other logs": ["A+b"],
    }


def test_the_builtin_callback_gets_exactly_the_models_logs(logs):
    tags = load_events(logs / "builtin" / "train").Tags()
    names = {tag.removeprefix("epoch_") for tag in tags["tensors"] + tags["scalars"]} - {"keras"}
    players = {
        f"{r}_{n}" for r in ("generator", "discriminator") for n in ("loss", "learning_rate")
    }
    assert names == players | {"gap", "discounted_gap"}


def test_a_plain_model_gets_an_exact_step_axis(tmp_path):
    model = players()[1]
    model.compile("sgd", "mse", steps_per_execution=4)
    model.fit(DATA, DATA[:, :1], 8, 2, 0, [gapctl.Dashboard(tmp_path)])
    assert [event.step for event in load_events(tmp_path).Scalars("loss/loss")] == [10, 20]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_a_browser_shows_the_page(logs):
    from playwright.sync_api import expect, sync_playwright

    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={logs / 'run'}", "--port=0"]
    with subprocess.Popen(
        [*command, "--host=127.0.0.1"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(m[0] for line in server.stderr if (m := re.search(r"http://127\S+", line)))
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page()
                page.route(lambda address: not address.startswith(url), lambda route: route.abort())
                for tab, texts in {
                    "custom_scalars": [
                        "after 200 steps",
                        "Generator's half",
                        "Discriminator's rate",
                    ],
                    "text": ["decisions", MARKUP],
                    "images": ["samples"],
                    "hparams": ["generator_starting_rate", "width"],
                }.items():
                    page.goto(f"{url}#{tab}")
                    for text in texts:
                        element = page.get_by_text(text).locator("visible=true").first
                        expect(element).to_be_visible(timeout=30_000)
        finally:
            server.terminate()


def test_a_signal_is_drawn_as_waveforms():
    ramp = np.linspace(-1, 1, 256)[None, :, None].repeat(16, 0)
    pixels = np.asarray(draw_samples(ramp, -ramp), int)
    for colour in (255, 140, 0), (192, 192, 192):  # generated and real
        columns = (np.abs(pixels - colour).sum(2) < 30).any(0)
        assert columns.mean() > 0.75


def test_a_supervised_custom_step_shows_input_output_and_target(tmp_path):
    class Upscaler(custom_steps.CustomGan):
        def train_step(self, data):
            small, large = data
            with tf.GradientTape(persistent=True) as tape:
                on_real, on_fake = map(self.discriminator, (large, fake := self.generator(small)))
                d_loss = tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))
                g_loss = tf.reduce_mean(tf.abs(fake - large)) - 0.01 * tf.reduce_mean(on_fake)
            custom_steps.update_weights(tape, d_loss, self.discriminator, self.d_optimizer)
            custom_steps.update_weights(tape, g_loss, self.generator, self.g_optimizer)
            return self.update_metrics(d_loss, g_loss)

    large = np.random.default_rng(0).random((8, 8, 8, 1), np.float32)
    model = Upscaler(
        keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Conv2DTranspose(1, 2, 2)]),
        keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Conv2D(1, 8)]),
    )
    callbacks = [gapctl.SaddleGapController(), gapctl.Dashboard(tmp_path)]
    model.fit(large[:, ::2, ::2], large, 4, 1, 0, callbacks)
    image = load_events(tmp_path).Images("samples")[-1]
    assert image.width / image.height == pytest.approx((3 * 8 + 1) / (8 + 1))
