"""Runs every Python snippet of the docs, and every example, at a small size."""

import re
import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_gapctl as gapctl
from keras_gapctl.experiments import custom_steps, nets

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    "drifting_digits.py": (["digits", "1"], "frechet_distance"),
    "own_loop.py": (["40"], "after 40 steps"),
    "own_train_step.py": (["1"], "after 29 steps"),
    "pix2pix.py": (["20"], "Mean error on unseen digits"),
    "cyclegan.py": (["20"], "generator_cycle"),
    "fine_tuning.py": (["20"], "images after"),
    "domain_adaptation.py": (["--steps=20", "--seeds=1"], "Controlled from 0.005"),
    "imitation.py": (["--steps=20", "--seeds=1"], "Controlled from 0.005"),
}
SLOW_EXAMPLES = {
    "drifting_digits.py",
    "pix2pix.py",
    "domain_adaptation.py",
    "fine_tuning.py",
    "imitation.py",
}


@pytest.fixture(autouse=True)
def shorten_runs(tmp_path, monkeypatch):
    """Runs short fits in a temporary directory, with the 8x8 digits instead of downloads."""
    digits, fit = gapctl.streams.load("digits"), gapctl.AdversarialModel.fit
    pixels = (digits.rows * 15, digits.labels)

    def short_fit(self, *arguments, **options):
        return fit(self, *arguments, **options | {"steps_per_epoch": 20})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("keras_gapctl.streams.sources.load_tfds", lambda *_: pixels)
    monkeypatch.setattr(gapctl.AdversarialModel, "fit", short_fit)


def create_snippet_globals():
    images, labels = gapctl.streams.load("digits").take(np.arange(256))
    generator, discriminator = nets.mlp((8, 8, 1), 0.05)
    model = gapctl.AdversarialModel(generator, discriminator)
    model.compile()
    classifier = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten()])
    classifier.add(keras.layers.Dense(10, "softmax"))
    classifier.compile("adam", "sparse_categorical_crossentropy")
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 100)
    gan = custom_steps.Dcgan(*(keras.models.clone_model(net) for net in (generator, discriminator)))
    gan.discriminator.layers[-1].activation = keras.activations.sigmoid
    train_step, batches = gan.train_step, np.split(images, 16)
    return locals() | {"keras": keras, "gapctl": gapctl, "x": images, "y": labels}


@pytest.mark.parametrize(
    "page", [p for p in PAGES if SNIPPET.search(p.read_text())], ids=lambda p: p.name
)
def test_the_snippets_of_a_page_run(page):
    names = create_snippet_globals()
    if page.name == "command.md":
        names["model"].export("saved_models/digits/generator")
    for snippet in SNIPPET.findall(page.read_text()):
        exec(snippet, names)
    models = [value for value in names.values() if isinstance(value, keras.Model)]
    assert all(np.isfinite(weights).all() for model in models for weights in model.get_weights())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_lists_every_public_name():
    from keras_gapctl import api

    listed = set(
        re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", (ROOT / "docs/api.md").read_text())))
    )
    packages = [api, *(getattr(api, name) for name in api.__all__ if name.islower())]
    packages = [package for package in packages if not callable(package)]
    assert {name for package in packages for name in package.__all__} - listed == set()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW_EXAMPLES)) for n in EXAMPLES]
)
def test_the_example_runs(name, monkeypatch, capsys):
    arguments, expected = EXAMPLES[name]
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    output = capsys.readouterr().out
    assert expected in output
    assert not re.search(r"\bnan\b", output)
