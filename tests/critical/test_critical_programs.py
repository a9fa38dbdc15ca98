"""Complete programs: the example, and a run on two replicas."""

import re
import runpy
from pathlib import Path

import pytest
from support import python
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


@pytest.mark.tensorflow
def test_two_replicas_train_as_one():
    code = """if True:
        import sys, numpy as np, tensorflow as tf
        cpu = tf.config.list_physical_devices("CPU")[0]
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        sys.path.insert(0, sys.argv[1])
        from critical_support import *
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            mirrored = regressor()
        single, corrupted = regressor(), X.copy()
        corrupted[80] = np.nan
        for model in mirrored, single:
            history = train(model, gapctl.CriticalRateController(9.0), x=corrupted)
        difference = np.abs(weights(mirrored) - weights(single)).max()
        print(int(history["rollbacks"][0]), difference < 1e-3)
        try:
            train(mirrored, gapctl.CriticalRateController(observable="ritz"))
        except ValueError as error:
            print(error)
    """
    lines = python(code, Path(__file__).parent).splitlines()
    assert lines[0] == "1 True" and "several replicas" in lines[1]


def test_the_example_limits_its_schedule_and_writes_the_dashboard(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples/critical_rate.py"))
    uncontrolled, controlled = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert uncontrolled < 50 and controlled > 93
    events = EventAccumulator("logs/critical_rate").Reload().Tags()
    tags = "asked_learning_rate", "applied_learning_rate", "stability_margin", "clamp_events"
    assert {f"critical/{name}" for name in tags} <= {*events["scalars"], *events["tensors"]}
