import errno
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import keras
import numpy as np
import pytest
from PIL import Image
from support import python

from keras_gapctl import streams
from keras_gapctl.cli import main

GAPCTL = str(Path(sys.executable).with_name("gapctl"))
SERVE = """
import sys
sys.modules["keras"] = sys.modules["keras_gapctl"] = None
import tensorflow as tf
served = tf.saved_model.load(sys.argv[1])
print([tuple(served.serve(tf.zeros((count, 64))).shape) for count in (1, 5)])
"""


def get_error_line(arguments, capsys):
    """The one line that a failing command prints."""
    capsys.readouterr()
    try:
        status = main(list(map(str, arguments)))
    except SystemExit as stop:
        status = stop.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status
    return line


def test_help_starts_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", GAPCTL, "train", "--help"],
        capture_output=True,
        text=True,
    )
    assert "--dataset NAME_OR_PATH" in done.stdout
    assert "numpy" not in done.stderr


@pytest.mark.slow
def test_a_job_stops_on_a_signal_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = [GAPCTL, "train", "--steps", "200", "--checkpoint-seconds=0", "--augment=off"]
    out = tmp_path / "saved_models" / "digits"
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        while run.poll() is None and not (out / "checkpoint.keras").exists():
            time.sleep(0.05)
        run.send_signal(signal.SIGTERM)
        printed, progress = run.communicate()
    assert run.returncode == 128 + signal.SIGTERM
    assert "Run the same command to carry on" in printed
    assert progress.endswith("\n")
    assert all("step" in line for line in progress.splitlines() if line.strip())
    assert "has not finished" in get_error_line(["sample", out], capsys)

    assert main(command[1:-2]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("Resuming at step")
    assert "Decisions:" in printed
    assert "Augmented:" not in printed  # it keeps what its checkpoint has
    assert printed.splitlines()[-1].startswith("Healthy: after 200 steps")
    assert Image.open(out / "samples.png").width > 1400
    assert list((out / "logs").glob("events.*"))
    assert python(SERVE, out / "generator").strip() == "[(1, 8, 8, 1), (5, 8, 8, 1)]"
    assert main(["sample", str(out), "--count=5"]) == 0
    with pytest.raises(ValueError, match="holds no images"):  # neither image is taken for data
        streams.load(".")


@pytest.mark.slow
def test_a_conditional_run_on_a_file_samples_by_class_in_the_datas_units(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    names = np.array(["<b>cold</b>", "тепло 暖"] * 100, object)
    rows = np.random.default_rng(0).normal(np.tile([300, 900], 100)[:, None], 30, (200, 3))
    np.savez("rows.npz", x=np.c_[rows, np.full(200, 0.1)], y=names)
    train = ["train", "--dataset=rows.npz", "--out=run", "--conditional"]
    assert main([*train, "--steps=300"]) == 0
    assert "Classes:   <b>cold</b>, тепло 暖" in capsys.readouterr().out
    sample = ["sample", "run", "--count=300", "--out=S.NPY"]
    for name, centre in (("тепло 暖", 900), ("<b>cold</b>", 300), ("1", 900)):
        assert main([*sample, "--class", name]) == 0
        drawn = np.load("S.NPY")
        assert drawn[:, :3].mean() == pytest.approx(centre, abs=100)
        np.testing.assert_array_equal(drawn[:, 3], np.full(300, 0.1, np.float32))
    assert main([*sample, "--out=~/p.png"]) == 0
    assert Image.open("home/p.png").width > 800

    Path("run/checkpoint.keras").write_bytes(Path("run/checkpoint.keras").read_bytes()[:9999])
    record = Path("run/run.json").read_text()
    for arguments, message in (
        ([*sample, "--class=hot"], "--class must be one of <b>cold</b>, тепло 暖"),
        ([*sample, f"--count={10**12}"], "GiB free. Give a smaller --count"),
        ([*sample, f"--count={10**12}", "--out=a.png"], "An image holds at most 65,536"),
        ([*sample, "--out=a.jpg"], "ends in .csv, .png or .npy"),
        (["sample", "nowhere"], "nowhere does not exist"),
        ([*train, "--seed=1"], "differs in seed (it has 0)"),
        ([*train, "--steps=900"], "truncated or corrupt"),
    ):
        assert message in get_error_line(arguments, capsys)
    assert Path("run/run.json").read_text() == record
    assert {path.name for path in tmp_path.iterdir()} == {"rows.npz", "run", "S.NPY", "home"}


def test_an_export_with_two_outputs_is_not_sampled_from_one_at_random(tmp_path, capsys):
    noise = keras.Input((2,))
    keras.Model(noise, [noise + 1, noise * 2]).export(tmp_path, verbose=False)
    assert "has 2 outputs" in get_error_line(
        ["sample", tmp_path, f"--out={tmp_path}/a.npy"], capsys
    )


TABLE = np.arange(120.0).reshape(60, 2)


@pytest.mark.parametrize(
    ("arrays", "option", "message"),
    [
        ([[[0, 1], [np.nan, 1]]], "--seed=0", "Row 1 of the data holds NaN"),
        ([[[0, 1], [1e300, 1]]], "--seed=0", "a number above 3e38"),
        ([np.zeros((4, 3, 8, 8))], "--seed=0", "channels first"),
        ([np.zeros((1, 600, 600), bool)], "--seed=0", "Save smaller samples"),
        ([np.zeros((4, 8, 8))], "--image-size=4", "Leave out the image size"),
        ([TABLE], "--image-size=4096", "expected from 2 to 512 pixels"),
        ([TABLE], f"--batch-size={10**12}", "--batch-size may be at most 65,536"),
        ([TABLE], "--net=dcgan", "--net dcgan needs images"),
        ([TABLE], "--drift=images", "--drift images needs images"),
        ([TABLE], "--augment=on", "--augment on needs images"),
        ([TABLE], "--kind=images", "--kind images needs samples of shape"),
        ([TABLE], "--conditional", "--conditional needs one label per sample"),
        ([TABLE], "--drift=classes", "--drift classes needs one label per sample"),
        ([TABLE, TABLE[:, 0]], "--conditional", "60 labels have 60 different values"),
        ([TABLE, np.ones((60, 3))], "--conditional", "are not one-hot"),
        ([TABLE, ["a", None] * 30], "--conditional", "Row 1 of the data has no label"),
        ([TABLE], "--game=chess", "--game takes one of non_saturating"),
        ([TABLE], "--dataset=", "it is empty"),
    ],
)
def test_bad_input_gives_one_message_and_no_directory(tmp_path, capsys, arrays, option, message):
    np.savez(tmp_path / "rows.npz", *arrays)
    train = ["train", f"--dataset={tmp_path}/rows.npz", f"--out={tmp_path}/run", option]
    assert message in get_error_line(train, capsys)
    assert not (tmp_path / "run").exists()


def test_a_directories_mistakes_are_named_before_all_of_it_is_read(tmp_path, capsys):
    (tmp_path / "cats").mkdir()
    for name in ("preview.png", *(f"cats/{number}.png" for number in range(20))):
        Image.new("RGB", (4, 4), "red").save(tmp_path / name)
    train = ["train", f"--dataset={tmp_path}", f"--out={tmp_path}/run"]
    assert "preview.png is in none" in get_error_line([*train, "--conditional"], capsys)
    (tmp_path / "unread.jpg").write_text("damaged")
    assert "Give a smaller --image-size" in get_error_line([*train, "--image-size=300"], capsys)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ModuleNotFoundError("No module named 'jax'", name="jax"), "Set KERAS_BACKEND"),
        (MemoryError(), "smaller --batch-size"),
        (KeyError("odd"), "KeyError: 'odd' (GAPCTL_DEBUG=1"),
    ],
)
def test_any_failure_is_one_message(monkeypatch, capsys, error, message):
    monkeypatch.setattr("keras_gapctl.cli.train.run", Mock(side_effect=error))
    assert message in get_error_line(["train"], capsys)


def test_a_full_disk_under_the_dashboard_is_one_message(monkeypatch, capsys):
    write = Mock(side_effect=Exception(f"logs/events; {os.strerror(errno.ENOSPC)}"))

    def write_logs(options):
        """As TensorBoard's writer fails: first in its own thread, and then in the caller's."""
        thread = threading.Thread(target=write)
        thread.start()
        thread.join()
        write()

    monkeypatch.setattr(threading, "excepthook", threading.__excepthook__)
    monkeypatch.setattr("keras_gapctl.cli.train.run", write_logs)
    assert "No space left on device. What was saved before is intact" in get_error_line(
        ["train"], capsys
    )
