import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Tiny nets spend their time compiling, not running.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# The workers fill the cores, and the idle threads of one would compete with the others.
for pool in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS":
    os.environ.setdefault(pool, "1")

import keras
import pytest
import tensorflow as tf
from hypothesis import settings

from keras_gapctl import backend
from keras_gapctl.backend.compiler import Compiler

WITH_XLA_PROBES = {"compat", "controller", "saved_formats", "kernels", "probe", "quality_bench"}
_has_convolutions = Compiler._has_convolutions

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would traverse all of TensorFlow.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # Steps always use XLA. Compiling a probe takes even longer, so most files run it as a
    # plain graph, as for a convolutional net.
    has_xla_probe = item.path.stem.removeprefix("test_") in WITH_XLA_PROBES
    Compiler._has_convolutions = _has_convolutions if has_xla_probe else lambda _: True
    if item.get_closest_marker("tensorflow") and keras.backend.backend() != "tensorflow":
        pytest.skip("needs the TensorFlow backend")
    if item.get_closest_marker("xla") and not backend.HAS_XLA:
        pytest.skip("needs a backend with XLA")


@pytest.fixture(autouse=True)
def disable_autotuning(monkeypatch):
    """The garbage collector frees Keras' iterators, and may block on their autotuning threads."""
    options, original_iter = tf.data.Options(), tf.data.Dataset.__iter__
    options.autotune.enabled = False
    monkeypatch.setattr(
        tf.data.Dataset, "__iter__", lambda data: original_iter(data.with_options(options))
    )
