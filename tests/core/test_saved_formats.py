"""Files that versions 0.5.0 and 0.6.0 wrote load completely, and resume as they did then."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import saved_programs as programs

from keras_gapctl.cli import main

pytestmark = pytest.mark.tensorflow
SAVED = Path(__file__).parent / "saved"
EXPECTED = {n: json.loads((SAVED / f"format-{n}.json").read_text()) for n in (4, 5)}
for_each_format = pytest.mark.parametrize("version", EXPECTED)


def load_custom_gan(path):
    model = programs.CustomGan(seed=7)
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        model.load_weights(path)
    return model


@pytest.mark.parametrize(
    ("name", "load", "train"),
    [
        ("game.keras", keras.models.load_model, programs.train_game),
        ("custom.weights.h5", load_custom_gan, programs.train_custom_gan),
    ],
)
@for_each_format
def test_a_model_resumes_as_it_did(version, name, load, train):
    model, expected = load(SAVED / f"format-{version}-{name}"), EXPECTED[version][name]
    np.testing.assert_allclose(programs.flatten_weights(model), expected["saved"])
    history = train(model, 1)
    # The weight average's checksum, which any rounding changes, is the last weight of a game.
    count = len(expected["resumed"]) - (name == "game.keras")
    resumed = programs.flatten_weights(model)[:count]
    np.testing.assert_allclose(resumed, expected["resumed"][:count], atol=2e-4)
    for log, values in expected["history"].items():
        assert history[log] == pytest.approx(values, rel=1e-2), log


@for_each_format
def test_a_classifier_opens_whole_and_carries_on_under_the_current_law(version):
    model, expected = (
        keras.models.load_model(SAVED / f"format-{version}-classifier.keras"),
        EXPECTED[version]["classifier.keras"],
    )
    np.testing.assert_allclose(programs.flatten_weights(model), expected["saved"])
    history, earlier = programs.train_classifier(model, 1), expected["history"]
    assert history["clamp_events"] == earlier["clamp_events"] and history["rollbacks"][-1] == 0
    assert history["loss"][-1] < 1.1 * earlier["loss"][-1]


@for_each_format
def test_a_loop_backup_resumes_as_it_did(version, tmp_path):
    backup = shutil.copy(SAVED / f"format-{version}-loop.weights.h5", tmp_path)
    model = programs.CustomGan(seed=7)
    assert programs.train_loop(model, backup) == 20
    expected = EXPECTED[version]["loop.weights.h5"]["resumed"]
    np.testing.assert_allclose(programs.flatten_weights(model), expected, atol=1e-5)


def test_a_run_directory_samples_and_resumes(tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(SAVED / "format-4-run.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(["sample", "run", "--count=3", "--out=rows.npy"]) == 0
    assert np.load("rows.npy")[0] == pytest.approx([6.5271, 0.8813, 2.6812], abs=1e-3)
    assert main(["train", "--dataset=table.npy", "--steps=80", "--out=run"]) == 0
    printed = capsys.readouterr().out
    assert "Resuming at step 60" in printed and "Healthy: after 80 steps" in printed
