import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import DATA, python

WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = None
import keras, numpy as np
import keras_gapctl as gapctl
from keras_gapctl.experiments import nets
model = gapctl.AdversarialModel(*nets.toy(4, 1))
model.compile()
callbacks = [gapctl.SaddleGapController(), gapctl.Dashboard(sys.argv[1])]
model.fit(np.zeros((40, 2)), batch_size=2, callbacks=callbacks, verbose=0)
print(keras.backend.backend(), callbacks[0].tally.total())
"""


def start_worker(strategy_name, log_directory, **environment):
    command = [
        sys.executable,
        Path(__file__).with_name("replicas.py"),
        strategy_name,
        log_directory,
    ]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE)


def collect_result(process):
    try:
        result = json.loads(process.communicate(timeout=200)[0].splitlines()[-1])
    finally:
        process.kill()
    assert result["all_replicas"][0] == pytest.approx(DATA[:8].mean(), abs=1e-6)
    assert abs(result["all_replicas"][1] - result["single_replica"][1]) > 1e-3, (
        "the replicas share their noise"
    )
    assert result["steps"] == 30
    assert result["copies_agree"]
    assert len(set(result["history"]["generator_learning_rate"])) > 1
    return result


@pytest.mark.tensorflow
@pytest.mark.slow
def test_mirrored_replicas_average_their_gradients(tmp_path):
    result = collect_result(start_worker("mirrored", tmp_path))
    assert result["copies"] == 2
    logit_loss, sigmoid_loss = result["losses_by_activation"]
    assert sigmoid_loss == pytest.approx(logit_loss, rel=1e-5)
    assert list(tmp_path.glob("events.*"))


@pytest.mark.tensorflow
@pytest.mark.slow
def test_two_workers_agree_and_only_the_chief_writes(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as first,
        socket.create_server(("127.0.0.1", 0)) as second,
    ):
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    workers = [
        start_worker(
            "workers", tmp_path / str(index), TF_CONFIG=json.dumps(config), no_proxy="127.0.0.1"
        )
        for index, config in enumerate(configs)
    ]
    try:
        chief, other = map(collect_result, workers)
    finally:
        for worker in workers:
            worker.kill()
    assert (chief["history"], chief["weights"]) == (other["history"], other["weights"])
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


def test_jax_needs_no_tensorflow(tmp_path):
    assert python(WITHOUT_TENSORFLOW, tmp_path, KERAS_BACKEND="jax").split() == ["jax", "1"]
