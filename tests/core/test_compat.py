"""Contract tests for the private names of Keras and TensorFlow, and import rules."""

import ast
import graphlib
import inspect
import threading
from importlib import import_module
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, optimizers
from support import DATA, python

import keras_gapctl
from keras_gapctl import backend, compat
from keras_gapctl.compat import models, tensors, tracing
from keras_gapctl.compat import optimizers as slots
from keras_gapctl.compat.patching import wrap_method

pytestmark = pytest.mark.portable
PACKAGE = Path(keras_gapctl.__file__).parent
on_jax = pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")


def get_ast_nodes(*excluded):
    files = (path for path in PACKAGE.rglob("*.py") if not set(excluded) & set(path.parts))
    return [(path, node) for path in files for node in ast.walk(ast.parse(path.read_text()))]


def test_no_private_name_of_keras_or_tensorflow_is_used_outside_compat():
    nodes = get_ast_nodes("compat")
    attributes = [node for _, node in nodes if isinstance(node, ast.Attribute)]
    defined = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    defined |= {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    private = {node.attr for node in attributes if node.attr[0] == "_" != node.attr[-1]}
    assert private - defined <= {"_replace", "_asdict", "_fields", "_make"}
    imported = {node.module for _, node in nodes if isinstance(node, ast.ImportFrom)}
    assert not [name for name in imported if name.startswith(("keras.src", "tensorflow."))]


@pytest.mark.parametrize(
    ("part", "forbidden"),
    [
        ("laws", "keras backend games measurement control model callbacks optimizers"),
        ("games", "measurement control model callbacks"),
        ("measurement", "control model callbacks"),
        ("control", "model callbacks"),
        ("optimizers", "games measurement control model callbacks"),
        ("backend", "games measurement control model callbacks"),
    ],
)
def test_a_package_imports_only_what_the_architecture_allows(part, forbidden):
    inside = [node for path, node in get_ast_nodes() if path.relative_to(PACKAGE).parts[0] == part]
    used = [
        f"{n.module}.{a.name}" for n in inside if isinstance(n, ast.ImportFrom) for a in n.names
    ]
    used += [a.name for n in inside if isinstance(n, ast.Import) for a in n.names]
    tops = {name.removeprefix("keras_gapctl.").split(".")[0] for name in used}
    assert tops and not tops & set(forbidden.split())


def get_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("keras_gapctl"):
            for alias in node.names:
                yield node.module, alias.name


def test_the_modules_have_no_import_cycle():
    graph, paths = {}, {}
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path
    for module, path in paths.items():
        imports = get_imported_modules(path)
        graph[module] = {full if (full := f"{m}.{name}") in paths else m for m, name in imports}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths)


def test_the_command_and_the_benchmarks_import_only_public_names():
    public = {"keras_gapctl.laws.baselines", "keras_gapctl.laws.averaging", "keras_gapctl.nets"}
    internal = "keras_gapctl.cli", "keras_gapctl.experiments", "keras_gapctl.utils"
    for path in [*PACKAGE.glob("cli/*.py"), *PACKAGE.glob("experiments/**/*.py")]:
        for module, name in get_imported_modules(path):
            if not (module.startswith(internal) or {module, f"{module}.{name}"} & public):
                exporter = import_module("keras_gapctl.api" if module == "keras_gapctl" else module)
                assert name in getattr(exporter, "__all__", ()), f"{path.name}: {module}.{name}"


@pytest.mark.parametrize("package", [backend, tracing])
def test_the_backend_follows_the_protocol_with_tensorflows_signatures(package):
    protocol, reference = (
        import_module(f"{package.__name__}.{x}") for x in ("protocol", "_tensorflow")
    )
    names = protocol.PROTOCOL | (getattr(protocol, "XLA_PROTOCOL", {}) if backend.HAS_XLA else {})
    for name in names:
        actual, expected = getattr(package, name), getattr(reference, name)
        if inspect.isfunction(expected):
            assert [*inspect.signature(actual).parameters] == [
                *inspect.signature(expected).parameters
            ]


def test_a_name_that_has_moved_is_reported_by_name():
    with pytest.raises(compat.UnsupportedRelease, match=r"`Dense\._gone`.*Keras \(3\."):
        compat.get_private_attribute(layers.Dense(1), "_gone")
    with pytest.raises(compat.UnsupportedRelease, match=r"`keras\.src\.gone\.name`"):
        compat.import_internal("keras.src.gone", "name")


def test_layers_and_random_states_are_found_at_any_depth():
    dropout = layers.Dropout(0.5)
    model = keras.Sequential([keras.Input((2, 2)), layers.TimeDistributed(dropout)])
    assert models.get_all_layers(model)[0] is model and dropout in models.get_all_layers(model)
    assert [id(seed) for seed in models.get_seed_states(model)] == [
        id(dropout.seed_generator.state)
    ]
    before = models.get_global_seed_state().numpy()
    keras.random.normal((1,))
    assert not np.array_equal(before, models.get_global_seed_state().numpy())


def test_a_builtin_layer_takes_matmul_from_the_patched_module(monkeypatch):
    monkeypatch.setattr(
        models.get_layer_ops_module(), "matmul", lambda *_: keras.ops.full((1, 1), 7.0)
    )
    assert float(layers.Dense(1)(DATA[:1])[0, 0]) == 7


def test_a_model_is_built_on_a_batch_and_tracks_its_loss():
    model = keras.Sequential([layers.Dense(1)])
    model.compile("sgd", "mse")
    models.build_on_batch(model, (DATA, DATA[:, :1]))
    assert len(model.weights) == 2
    models.get_loss_tracker(model).update_state(3.0)
    assert float(model.get_metrics_result()["loss"]) == 3


def test_a_restored_backup_sets_its_epoch_on_the_model(tmp_path):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    (backup := keras.callbacks.BackupAndRestore(tmp_path / "backup")).set_model(model)
    assert models.pop_restored_epoch(model) is None
    backup.on_epoch_end(4)
    backup.on_train_begin()
    assert (models.pop_restored_epoch(model), models.pop_restored_epoch(model)) == (5, None)


def test_overridden_hooks_are_distinguished_from_defaults():
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=print)
    assert models.overrides_hook(callback, "on_train_batch_end")
    assert not models.overrides_hook(callback, "on_train_batch_begin")


def test_an_adapter_reads_a_generator():
    adapter = models.get_data_adapter(((DATA[:8],) for _ in range(3)), None, False)
    assert adapter.num_batches is None
    assert [batch[0].shape for batch in adapter.get_numpy_iterator()] == [(8, 2)] * 3


@on_jax
def test_jax_fit_yields_partial_executions_and_its_state_can_be_cleared():
    model, short = keras.Sequential([keras.Input((2,)), layers.Dense(1)]), []
    model.compile("sgd", "mse", steps_per_execution=4)

    def step(state, iterator):
        short.append(models.is_partial_execution(next(iterator)))
        return {}, state

    model.train_function = step
    model.fit(DATA, DATA[:, :1], batch_size=16, verbose=0)
    assert short == [False, True]
    models.assign_unchecked(model.weights[1], np.float32([9]))
    models.clear_fit_state(model)
    model.jax_state_sync()
    assert model.get_weights()[1] == 9


def test_the_slot_accessors_return_the_expected_variables():
    weight = keras.Variable(np.ones(2, "float32"))
    adam = optimizers.Adam(0.1, 0.5, 0.75, amsgrad=True, gradient_accumulation_steps=2)
    for gradient in (4.0, 4.0, 3.0):
        adam.apply([keras.ops.full((2,), gradient)], [weight])
    index, *moments = slots.get_adam_slots(adam, weight)
    assert (index, [moment.numpy()[0] for moment in moments]) == (0, [2, 4, 4])
    assert (
        slots.get_momentum_slots(adam)[0] is moments[0]
        and slots.get_built_variables(adam)[0] is weight
    )
    assert (
        slots.get_accumulators(adam)[0].numpy()[0] == 3 == slots.get_iteration_counter(adam).numpy()
    )


@pytest.mark.tensorflow
def test_tensorflows_private_calls_agree_with_its_public_ones():
    import tensorflow as tf

    assert tensors.to_numpy(tensors.to_tensor(DATA)).tolist() == DATA.tolist()
    double = tf.function(lambda x: 2 * tensors.optimization_barrier([x])[0], jit_compile=True)
    doubled = tensors.call_flat(double.get_concrete_function(DATA), [DATA])
    np.testing.assert_array_equal(doubled, 2 * DATA)

    def square(at):  # `call_with_custom_gradient` is all three of the tape's functions
        return backend.call_with_custom_gradient(
            tf.square, lambda *_: tf.constant(7.0), at[0]
        ), None

    assert float(backend.value_and_grad(square, [tf.constant(1.0)])[2][0]) == 7


def test_a_wrapper_is_thread_local_and_is_removed_after_an_error():
    layer, other_results = layers.Dense(1, "sigmoid"), []
    with pytest.raises(KeyError), wrap_method(layer, "activation", lambda _, x: x):
        other = threading.Thread(target=lambda: other_results.append(float(layer.activation(0.0))))
        other.start()
        other.join()
        assert (layer.activation(0.0), other_results) == (0, [0.5])
        raise KeyError
    assert layer.activation is keras.activations.sigmoid


@pytest.mark.tensorflow
def test_the_import_does_not_affect_other_models_and_rejects_numpy(tmp_path):
    code = """if True:
        import sys, keras
        original, keras.backend.backend = keras.backend.backend, lambda: "numpy"
        try:
            import keras_gapctl
        except ImportError as error:
            print(error)
        keras.backend.backend = original
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        def size():
            model.save_weights(sys.argv[1])
            return len(open(sys.argv[1], "rb").read()), len(model.weights), len(model.layers)
        before = size()
        import keras_gapctl
        print(size() == before)
    """
    message, same = python(code, tmp_path / "plain.weights.h5").splitlines()
    assert message.startswith("keras-gapctl cannot train on Keras' backend 'numpy'")
    assert same == "True"


@pytest.mark.tensorflow
def test_a_step_can_be_observed_and_isolated_through_tensorflows_private_names():
    import tensorflow as tf

    count, generator, events = tf.Variable(0), tf.random.Generator.from_seed(0), []
    before = generator.state.numpy()

    @tf.function
    def step():
        events.append("python")
        floats = tf.random.normal(()), tf.random.uniform(()), tf.random.truncated_normal(())
        integers = tf.random.uniform((), 0, 999, tf.int32), tf.random.shuffle(tf.range(99))[0]
        return [*floats, *integers, generator.normal(()), count.assign_add(1) + 0]

    def run_isolated(seed):
        with (
            tracing.suppress_side_effects(),
            tracing.isolate_step(lambda n: tf.constant([seed, n], tf.int64), None),
            tracing.observe_operations(lambda op_type, *_: events.append(op_type)),
        ):
            return np.array(step())

    first, again, other = map(run_isolated, (1, 1, 2))
    assert (first == again).all() and (first != other)[:-1].all() and first[-1] == 1
    assert count.numpy() == 0 and (generator.state.numpy() == before).all()
    assert events.count("python") == 3 and "AssignAddVariableOp" in events
    step()
    with tracing.expose_updates([], {}):
        step(), step()
    assert events.count("python") == 5
