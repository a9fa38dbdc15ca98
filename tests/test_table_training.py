"""Tables through the command and through `Synthesizer`."""

import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_gapctl as gapctl
from keras_gapctl import tables
from keras_gapctl.cli import main
from keras_gapctl.experiments.quality.data import generate_table


def make_customers(count=2000):
    random = np.random.default_rng(0)
    plan = random.choice(["basic", "=pro", "gold"], count, p=[0.67, 0.3, 0.03])
    return pd.DataFrame(
        {
            "id": np.arange(count),
            "email": [f"user{row}@example.org" for row in range(count)],
            "plan": plan,
            "spend": (random.lognormal(3, 0.5, count) * np.where(plan == "basic", 1, 10)).round(2),
            "refund": random.integers(1, 900, count) * (random.random(count) < 0.05),
            "age": pd.Series(random.integers(18, 80, count), dtype="Int64").mask(
                random.random(count) < 0.1
            ),
            "zip": [f"{code:05}" for code in random.integers(0, 150, count) * 37],
            "active": random.random(count) < 0.05,
            "joined": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(random.integers(0, 999, count), "D"),
        }
    )


def check_rows(rows, real):
    assert rows.dtypes.to_dict() == real.dtypes.to_dict() and list(rows) == list(real)
    for name in "spend", "refund", "age", "joined":
        assert rows[name].dropna().between(real[name].min(), real[name].max()).all()
    assert set(rows.zip) <= set(real.zip)
    assert (rows.spend.round(2) == rows.spend).all()
    assert (rows.joined.dt.normalize() == rows.joined).all()
    for select in (
        lambda frame: frame.plan == "gold",
        lambda frame: frame.refund > 0,
        lambda frame: frame.age.isna(),
        lambda frame: frame.active.astype(str) == "True",
    ):
        assert select(rows).mean() == pytest.approx(select(real).mean(), rel=0.15)


def test_a_csv_file_trains_resumes_and_samples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_customers().to_csv("customers.csv", index=False, sep=";")
    train = ["train", "--dataset=customers.csv", "--out=run", "--conditional=plan"]
    assert main([*train, "--steps=200"]) == 0
    printed = capsys.readouterr().out
    assert "email   left out (identifier)" in printed and "age     integer, 18 to 79" in printed
    assert "The worst column is" in printed.splitlines()[-1]
    assert Image.open("run/samples.png").width == 1600
    verdicts = EventAccumulator("run/logs").Reload().Tensors("verdict")
    assert b"The worst column is" in verdicts[-1].tensor_proto.string_val[0]
    assert "example.org" not in Path("run/generator/assets.extra/gapctl.json").read_text()

    assert main(["sample", "run", "--count=20000", "--out=rows.csv"]) == 0
    rows = tables.read_csv("rows.csv")
    check_rows(rows, tables.read_csv("customers.csv").drop(columns=["id", "email"]))
    assert set(rows.plan) == {"basic", "'=pro", "gold"}
    assert rows.spend[rows.plan != "basic"].median() > 3 * rows.spend[rows.plan == "basic"].median()
    assert main(["sample", "run", "--class=gold", "--out=gold.csv"]) == 0
    assert set(pd.read_csv("gold.csv").plan) == {"gold"}

    assert main([*train, "--steps=200"]) == 0
    assert "Resuming at step 200" in capsys.readouterr().out
    for arguments, message in (
        ([*train, "--column=zip=omit"], "differs in data, columns"),
        ([*train, "--column=zip=postcode"], "must be one of"),
        ([*train, "--conditional"], "--conditional COLUMN"),
        (["train", "--decimal=,"], "digits is not a CSV file"),
        (["sample", "run", "--out=rows.npy"], "ends in .csv"),
    ):
        assert main(arguments) == 1
        assert message in capsys.readouterr().err


@pytest.mark.tensorflow
@pytest.mark.slow
def test_an_array_exports_valid_numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    real = make_customers()[["spend", "refund", "age", "active"]].astype(float).to_numpy()
    np.save("table.npy", real)
    assert main(["train", "--dataset=table.npy", "--out=run", "--steps=40"]) == 0
    assert "columns" in json.loads(Path("run/run.json").read_text())["settings"]
    assert main(["sample", "run", "--count=20000", "--out=rows.npy"]) == 0
    rows = np.load("rows.npy")
    assert (np.nanmin(rows, 0) >= np.nanmin(real, 0).astype("f4")).all()
    assert not np.nan_to_num(rows[:, 1:] % 1).any()
    np.testing.assert_allclose(np.nanmean(rows, 0), np.nanmean(real, 0), rtol=0.1)
    assert np.isnan(rows).mean(0) == pytest.approx(np.isnan(real).mean(0), abs=0.01)


def test_a_dataframe_keeps_its_dtypes():
    frame = make_customers().astype({"plan": "category", "refund": "int16"})
    frame["joined"] = frame.joined.dt.tz_localize("Etc/GMT-2")
    synthesizer = tables.Synthesizer(frame.set_index("email")).fit(40, verbose=0)
    check_rows(synthesizer.sample(20_000), frame.drop(columns=["id", "email"]))
    pd.testing.assert_frame_equal(synthesizer.sample(5, seed=3), synthesizer.sample(5, seed=3))


@pytest.mark.portable
def test_a_short_run_gives_valid_rows_on_every_backend():
    frame = pd.DataFrame({"plan": ["basic", "basic", "pro"] * 20, "seats": [1, 2, 40] * 20})
    synthesizer = tables.Synthesizer(frame)
    synthesizer.model.compile(run_eagerly=True)
    rows = synthesizer.fit(2, verbose=0).sample(500)
    assert set(rows.plan) == {"basic", "pro"} and set(rows.seats) == {1, 2, 40}


@pytest.mark.slow
def test_a_generator_with_softmax_heads_keeps_a_rare_class():
    keras.utils.set_random_seed(2)
    hidden = noise = keras.Input((32,))
    for _ in range(2):
        hidden = keras.layers.Dense(128, "relu")(hidden)
    heads = [keras.layers.Dense(*head)(hidden) for head in ((4,), (5, "softmax"), (3, "softmax"))]
    critic = [keras.layers.Dense(128, "leaky_relu") for _ in range(2)]
    model = gapctl.AdversarialModel(
        keras.Model(noise, keras.layers.Concatenate()(heads)),
        keras.Sequential([keras.Input((12,)), *critic, keras.layers.Dense(1)]),
        seed=2,
    )
    model.compile()
    model.fit(
        generate_table(0), None, 128, 1, 0, [gapctl.SaddleGapController()], steps_per_epoch=4000
    )
    assert np.mean(model.generate(20_000)[:, 4:9].argmax(1) == 4) == pytest.approx(0.03, rel=0.75)
