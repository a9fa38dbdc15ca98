"""A run's directory is tied to its options, and to all of its data and labels."""

import errno
import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from keras_gapctl.cli import main
from keras_gapctl.cli.arguments import parse_arguments
from keras_gapctl.cli.job import Job
from keras_gapctl.cli.migration import migrate_run
from keras_gapctl.cli.resume import find_differences, load_or_create_run
from keras_gapctl.cli.run_directory import RunDirectory, lock_run_directory
from keras_gapctl.utils.files import write_atomically

RECORDED = {"batch_size": 64, "drift": None, "period": 500, "learning_rate": 2e-4, "seed": 0}
DIGITS = [1797, 8, 8, 1, 2088924464]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    np.savez(
        "table.npz", x=random.normal([5, 900, 0], [1, 30, 2], (30000, 3)), y=["a", "b"] * 15000
    )
    np.save("series.npy", random.normal([1e5, 20, 0.5], [100, 2, 0.1], (500, 24, 3)))
    for directory in ("train/cat", "train/dog", "test/cat", "test/dog"):
        Path("pets", directory).mkdir(parents=True)
        for number in range(5):
            image = Image.fromarray(random.integers(0, 256, (8, 8, 3), "u1"))
            image.save(f"pets/{directory}/{number}.png")


def make_job(options):
    return Job(parse_arguments(["train", *options.split()]))


def differences(options, saved):
    changed = find_differences(make_job(options), write_stopped_run(saved))
    return [text.split()[0] for text in changed]


def write_stopped_run(settings):
    directory = RunDirectory(Path("run"))
    directory.path.mkdir(exist_ok=True)
    directory.write_record(settings, finished=False)
    return directory


def released(game, conditional, fingerprint):
    """Settings as 0.3.0 and 0.4.0 wrote them. The fingerprints are from those releases."""
    return RECORDED | {"game": game, "conditional": conditional, "net": "mlp", "data": fingerprint}


def test_no_run_takes_anothers_directory(tmp_path):
    def take(seed, requested=None):
        return lock_run_directory(
            requested, "digits", lambda run: ["seed"] * (run.read_record()[0]["seed"] != seed)
        )

    with take(0) as first, take(0) as second:
        assert (first.path.name, second.path.name) == ("digits", "digits-2")
        first.write_record({"seed": 0}, finished=True)
        second.write_record({"seed": 0}, finished=False)
        second.checkpoint.touch()
    with take(0) as unfinished, take(1) as new:
        assert (unfinished.path.name, new.path.name) == ("digits-2", "digits-3")
    with pytest.raises(ValueError, match="other files"), take(0, tmp_path):
        pass
    second.checkpoint.unlink()
    second.export.mkdir()
    with pytest.raises(ValueError, match="differs in seed"), take(1, second.path):
        pass
    assert first.read_record() == ({"seed": 0}, True)


def test_any_changed_row_or_label_is_another_run():
    saved = make_job("--dataset table.npz --conditional").settings
    unlabelled = make_job("--dataset table.npz").settings
    x, y = np.load("table.npz").values()
    swapped = np.r_[0, 2, 1, 3:30000]
    for rows, labels, expected in (
        (x, y, []),
        (x[swapped], y, ["data"]),
        (x, y[swapped], ["labels"]),
    ):
        np.savez("moved.npz", rows, labels)
        assert differences("--dataset moved.npz --conditional", saved) == expected
    assert differences("--dataset moved.npz", unlabelled) == []


def test_a_renamed_or_added_class_is_refused_with_the_directory_whole(capsys):
    options = "--dataset pets --conditional --out run"
    directory = write_stopped_run(saved := make_job(options).settings)
    directory.checkpoint.write_text("weights")
    Path("pets/train/cat").rename("pets/train/cub")
    assert main(["train", *options.split()]) == 1
    assert "differs in classes (it has cat, dog)" in capsys.readouterr().err
    assert (directory.read_record(), directory.checkpoint.read_text()) == (
        (saved, False),
        "weights",
    )

    Path("pets/train/cub").rename("pets/train/cat")
    Image.new("RGB", (8, 8)).save("pets/train/cat/1.png")
    assert differences(options, saved) == ["data"]
    Path("pets/test/dog").rename("pets/train/wolf")
    assert differences(options, saved) == ["data", "labels", "classes"]


def test_only_the_default_game_of_a_release_is_resumed_without_being_named():
    for game in ("hinge", "non_saturating"):
        assert differences("", make_job(f"--game {game}").settings) == ["game"]
    for game, options, expected in (
        ("non_saturating", "", []),
        ("non_saturating", "--game non_saturating", []),
        ("non_saturating", "--game hinge", ["game"]),
        ("hinge", "", ["game"]),
    ):
        assert differences(options, released(game, False, DIGITS)) == expected


def test_a_resumed_run_keeps_its_augmentation():
    for saved in (make_job("--augment off").settings, released("auto", False, DIGITS)):
        assert differences("", saved) == differences("--augment off", saved) == []
        assert differences("--augment on", saved) == ["augment"]


@pytest.mark.parametrize(
    ("options", "saved"),
    [
        (
            "--dataset table.npz --conditional",
            released("non_saturating", True, [30000, 3, 1104795970]),
        ),
        ("--dataset series.npy", released("auto", False, [500, 24, 3, 1, 1152530989])),
        ("--dataset pets --conditional", released("auto", True, [20, 8, 8, 3, 4278300799])),
    ],
)
def test_a_run_of_a_release_resumes_on_the_values_it_knew(options, saved, capsys):
    directory = write_stopped_run(saved)
    migrate_run(make_job(options), directory)[0].build_model().save(directory.checkpoint)
    for _ in range(2):  # from the release's record, and from the one that replaces it
        assert find_differences(make_job(options), directory) == []
        job, _, settings = load_or_create_run(make_job(options), directory)
        rows = job.samples.take(np.linspace(0, len(job.samples) - 1, 32, dtype=int))[0]
        assert zlib.crc32(rows.tobytes()) == saved["data"][-1]
        assert "keeps that release's data scaling" in capsys.readouterr().out
        directory.write_record(settings, finished=False)


def test_a_release_run_is_refused_once_its_classes_have_changed():
    options = "--dataset table.npz --conditional"
    directory = write_stopped_run(released("auto", True, [30000, 3, 1104795970]))
    make_job(options).build_model().save(directory.checkpoint)
    (directory.export / "assets.extra").mkdir(parents=True)
    (directory.export / "assets.extra/gapctl.json").write_text(json.dumps({"classes": ["a", "z"]}))
    assert find_differences(make_job(options), directory) == ["classes (it has a, z)"]
    (directory.export / "assets.extra/gapctl.json").unlink()
    np.savez("table.npz", x=np.load("table.npz")["x"], y=np.arange(30000) % 3)
    assert find_differences(make_job(options), directory) == ["classes (it has 0, 1)"]


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    def fill(path):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_atomically(
        checkpoint := tmp_path / "checkpoint.keras", lambda path: path.write_text("whole")
    )
    with pytest.raises(OSError, match=r"checkpoint\.keras: No space left"):
        write_atomically(checkpoint, fill)
    assert checkpoint.read_text() == "whole"
    for name in ("old", "new"):
        write_atomically(
            tmp_path / "export", lambda path, name=name: (path / name).mkdir(parents=True)
        )
    assert [path.name for path in tmp_path.glob("export/*")] == ["new"]
    assert not list(tmp_path.glob(".partial*"))
