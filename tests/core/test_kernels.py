from unittest import mock

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from support import fit, gan, state

from keras_gapctl import backend
from keras_gapctl.backend import kernels
from keras_gapctl.backend.kernels import convolution
from keras_gapctl.backend.kernels.dense import Dense
from keras_gapctl.experiments import nets

IMAGES = np.tanh(np.random.default_rng(0).standard_normal((24, 12, 12, 1), np.float32))
XLA = {"jit_compile": True}


def assert_same_to_second_order(product, *shapes):
    """Compares a kernel with Keras' in its value and its first and second derivatives."""

    def compute_penalty(tensors):
        value, result, gradients = backend.value_and_grad(
            lambda at: (ops.sum(ops.sin(result := product(*at))), result), tensors
        )
        return value + sum(ops.sum(ops.square(gradient)) for gradient in gradients), [
            result,
            *gradients,
        ]

    def compute_derivatives(*tensors):
        _, results, curvatures = backend.value_and_grad(compute_penalty, tensors)
        return [*results, *curvatures]

    random = np.random.default_rng(0)
    arrays = [0.3 * random.standard_normal(shape, np.float32) for shape in shapes]
    optimized = backend.compile_function(
        kernels.substitute_kernels(compute_derivatives), [], True, writes=False
    )
    reference = backend.compile_function(compute_derivatives, [], True, writes=False)
    with mock.patch.object(
        backend, "call_with_custom_gradient", wraps=backend.call_with_custom_gradient
    ) as spy:
        results = optimized(*arrays)
    assert spy.called, "Keras' product was compared with itself"
    for actual, expected in zip(results, reference(*arrays), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, atol=2e-4 * np.abs(expected).max())


@settings(max_examples=14)
@given(
    axes=st.lists(st.tuples(*(st.integers(1, n) for n in (7, 4, 3))), min_size=1, max_size=2),
    channels=st.sampled_from([1, 3, 8]),
    padding=st.sampled_from(["same", "valid"]),
    transposed=st.booleans(),
)
def test_any_convolution_equals_keras(axes, channels, padding, transposed):
    sizes, window, strides = zip(*axes, strict=True)
    if padding == "valid":
        sizes = [size + width - 1 for size, width in zip(sizes, window, strict=True)]
    name = "conv_transpose" if transposed else "conv"
    assert_same_to_second_order(
        lambda inputs, kernel: getattr(ops, name)(inputs, kernel, strides, padding),
        (2, *sizes, 2 if transposed else channels),
        (*window, channels, 2),
    )


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.portable
@pytest.mark.xla
def test_a_batch_in_chunks_equals_keras(monkeypatch, channels):
    monkeypatch.setattr(convolution, "_CACHE_ELEMENTS", 0)
    monkeypatch.setattr(convolution, "_MIN_PATCHES", 40)
    product = lambda inputs, kernel: ops.conv(inputs, kernel, 2, "same")  # noqa: E731
    assert_same_to_second_order(product, (6, 6, 5, channels), (4, 4, channels, 2))


def test_a_dense_product_equals_keras():
    assert_same_to_second_order(lambda inputs, kernel: ops.matmul(inputs, kernel), (3, 5), (5, 4))


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    "rectify, expected",
    [(ops.relu, [[2, 0], [4, 0]]), (lambda x: ops.leaky_relu(x, 0.5), [[-1, -0.5], [5, 2.5]])],
)
def test_a_gradient_penalty_skips_the_zero_second_derivative_of_a_relu(
    monkeypatch, rectify, expected
):
    def curvature(inputs, kernel):
        def penalty(weights):
            score = lambda at: (ops.sum(rectify(ops.matmul(at[0], weights[0]))), None)  # noqa: E731
            gradient = backend.value_and_grad(score, [inputs])[2][0]
            products.clear()
            return ops.sum(ops.square(gradient)), None

        return backend.value_and_grad(penalty, [kernel])[2][0]

    products, product = [], Dense.kernel
    monkeypatch.setattr(Dense, "kernel", lambda *a, **k: products.append(1) or product(*a, **k))
    compiled = backend.compile_function(
        kernels.substitute_kernels(curvature), [], True, writes=False
    )
    actual = compiled(np.float32([[1, 1]]), np.float32([[1, -3], [2, 1]]))
    assert actual.numpy().tolist() == expected
    assert len(products) == 1


def test_the_builtin_operations_are_restored_after_an_error():
    originals = ops.matmul, ops.conv, ops.conv_transpose

    def fail():
        assert ops.matmul is not originals[0]
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        kernels.substitute_kernels(fail)()
    assert (ops.matmul, ops.conv, ops.conv_transpose) == originals


def build_dcgan():
    keras.utils.set_random_seed(0)
    return nets.dcgan(IMAGES.shape[1:], filters=8)


@pytest.mark.portable
@pytest.mark.xla
def test_a_convolutional_gan_trains_in_a_loop_as_with_the_builtin_kernels():
    optimized, reference = (
        gan(
            build_dcgan(),
            lambda: keras.optimizers.SGD(0.01),
            options,
            game="wasserstein_gp",
            probe=None,
        )
        for options in (XLA, XLA | {"cpu_kernels": False})
    )
    fit(optimized, IMAGES)
    fit(reference, IMAGES)
    assert (
        reference.get_compile_config()["cpu_kernels"] is False
        and reference.meter.compiler.uses_xla()
    )
    np.testing.assert_allclose(state(optimized), state(reference), atol=1e-4)
    assert optimized.meter.compiler._functions["loop None"]
    assert reference.meter.compiler._functions["loop None"] is None


@pytest.mark.parametrize(
    "layer", [lambda: layers.DepthwiseConv2D(3), lambda: layers.Conv2D(2, 3, dilation_rate=2)]
)
def test_convolutions_that_are_slow_in_a_loop_run_step_by_step(layer):
    def uses_loop(layer):
        critic = keras.Sequential(
            [keras.Input((12, 12, 1)), layer, layers.Flatten(), layers.Dense(1)]
        )
        model = gan((nets.mlp((12, 12, 1), 0.02)[0], critic), probe=None, compile=XLA)
        assert np.isfinite(fit(model, IMAGES)["generator_loss"]).all()
        return model.meter.compiler._functions["loop None"] is not None

    assert uses_loop(layers.Conv2D(2, 3)) and not uses_loop(layer())


@pytest.mark.tensorflow
def test_a_users_traced_function_still_runs_without_xla():
    import tensorflow as tf

    product = tf.function(lambda inputs, kernel: ops.matmul(inputs, kernel))
    square = lambda at: (ops.sum(product(at[0], at[0])), None)  # noqa: E731
    gradient = lambda matrix: backend.value_and_grad(square, [matrix])[2][0]  # noqa: E731
    both = lambda matrix: (gradient(matrix), ops.matmul(matrix, matrix))  # noqa: E731
    compiled = backend.compile_function(kernels.substitute_kernels(both), [], True)
    with mock.patch.object(
        backend, "call_with_custom_gradient", wraps=backend.call_with_custom_gradient
    ) as spy:
        assert compiled(tf.ones((2, 2)))[0].numpy().tolist() == [[4, 4], [4, 4]]
    assert spy.call_count == 1, "the kernel must not be used in the user's function"
    assert gradient(tf.ones((2, 2))).numpy().tolist() == [[4, 4], [4, 4]]


@pytest.mark.tensorflow
def test_a_recurrent_net_keeps_xla_and_runs_step_by_step():
    model = gan(nets.recurrent((3, 2), units=2), probe=None)
    model.train_on_batch(np.zeros((2, 3, 2), "float32"))
    assert model.meter.compiler.uses_xla()
    assert model.meter.compiler._functions["loop None"] is None
