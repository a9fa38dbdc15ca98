"""The critical-rate benchmarks, at a tiny size."""

import argparse
import math

import keras
import numpy as np
import pytest

from keras_gapctl.experiments.critical import (
    data,
    faults,
    grid,
    harness,
    jobs,
    main,
    overhead,
    slopes,
    untuned,
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Images told apart by which half is brighter, and sentences in SST-2's layout."""
    random, directory = np.random.default_rng(0), tmp_path_factory.mktemp("data")
    labels = random.integers(2, size=120)
    images = random.integers(128, size=(120, 8, 8), dtype=np.uint8)
    images[labels == 0, :4] += 127
    images[labels == 1, 4:] += 127
    np.savez(directory / "halves.npz", x_train=images, y_train=labels)
    for part in "train", "dev":
        (directory / f"{part}.tsv").write_text("a fine , funny film\t1\na dull film\t0\n" * 6)
    return directory


@pytest.fixture(autouse=True)
def one_epoch(monkeypatch):
    monkeypatch.setattr(harness, "EPOCHS", 1)  # starting one costs more than its steps


def test_every_net_fits_its_data_and_eight_jobs_are_held_out(directory):
    images = dict.fromkeys(["mnist", "fashion", "cifar10"], str(directory / "halves.npz"))
    options = argparse.Namespace(sst2=directory, **images)
    tuning, held_out = jobs.build_tuning_jobs(options), jobs.build_held_out_jobs(options)
    assert (len(tuning), len(held_out)) == (33, 8) and not set(tuning) & set(held_out)
    for name, job in (tuning | held_out).items():
        if not name.startswith("encoder"):  # those download their weights
            x, y, *_ = job.data().test
            shape = job.net(keras.Input(x.shape[1:], dtype=x.dtype.name)).shape
            expected = shape[1:-1] if y.dtype == np.int32 else shape[1:]
            assert y.shape[1:] == expected or job.loss is jobs.compute_contrastive_loss, name


@pytest.mark.slow
def test_the_grid_and_the_faults_report_and_resume(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(grid, "_PEAK_MULTIPLIERS", (1000,))
    monkeypatch.setattr(faults, "FAULTS", ("NaN batch",))
    options = ["--out", str(tmp_path), "--steps", "80", "--seeds", "5", "--jobs", "linear"]
    main(["grid", *options])
    report = capsys.readouterr().out
    (row,) = [line.split(" | ") for line in report.splitlines() if line.startswith("| linear")]
    assert min(float(kept.rstrip("%")) for kept in row[3:5]) > 98
    assert float(row[5].rstrip("%")) < 10  # a peak 1000 times too high
    main(["faults", *options])
    assert "| NaN batch | 1 | 1 | 1 |" in capsys.readouterr().out
    monkeypatch.delattr(harness.Harness, "train")
    main(["grid", *options])
    assert capsys.readouterr().out == report


@pytest.mark.portable
@pytest.mark.slow
def test_the_untuned_suite_runs_every_optax_baseline(tmp_path, capsys):
    pytest.importorskip("optax")
    arguments = [
        "untuned",
        "--out",
        str(tmp_path),
        "--steps",
        "200",
        "--seeds",
        "5",
        "--jobs",
        "linear",
    ]
    if keras.backend.backend() != "jax":
        with pytest.raises(ValueError, match="KERAS_BACKEND=jax"):
            main(arguments)
        return
    main(arguments)
    row = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    auto, prodigy, _, mechanic, clipping = (float(cell.rstrip("%")) for cell in row[1:])
    assert max(auto, prodigy, mechanic) < clipping  # Adam(1e-3) cannot reach targets near 150


def test_the_mean_shortfall_is_clipped():
    assert untuned.summarize_points((-3.0, 1.0, 500.0)) == ["7.00", "1.00", "2 of 3"]


@pytest.mark.slow
def test_the_slope_sweep_reports_and_draws(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(slopes, "_CALIBRATION_SEEDS", (0,))
    monkeypatch.setattr(
        slopes, "_LAWS", {"default law": slopes._LAWS["default law"], "no control": None}
    )
    options = ["--out", str(tmp_path), "--steps", "8", "--seeds", "5"]
    main(["slopes", "--mnist", str(directory / "halves.npz"), *options])
    assert (tmp_path / "slopes.md").read_text().count("default law") == 2
    assert (tmp_path / "critical-slopes.png").read_bytes().startswith(b"\x89PNG")


def test_the_overhead_suite_reports_both_times(directory):
    digits = data.load_images(str(directory / "halves.npz")).train
    row = list(overhead.compare("mlp-256", "sgd", 1, digits, 2, 1))
    assert row[1:4] == ["mlp-256", "sgd", 1] and min(map(float, row[4:6])) > 0


def test_the_slope_ratio_scales_with_the_slope_and_the_boundary_is_bracketed():
    assert slopes.compute_slope_ratio(1, 10, 2) == pytest.approx(
        4 * slopes.compute_slope_ratio(1, 40, 2)
    )
    assert slopes._find_boundary([8, 4, 2, 1], lambda warmup: warmup < 3) == pytest.approx(
        math.sqrt(8)
    )
