"""Backend calls on TensorFlow."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gapctl.backend.protocol import LOOP_CAPACITY, Execution
from keras_gapctl.compat.tensors import call_flat, optimization_barrier, tape, to_numpy, to_tensor

DenseTensor = tf.Tensor
STATELESS, HAS_XLA = False, True
SEED_DTYPE = "int64"
COMPILER_ERRORS: tuple[type[Exception], ...] = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
)
_RESHAPING = {"Identity", "Cast", "EnsureShape", "Reshape", "Squeeze", "ExpandDims", "Transpose"}
_POOLING = {"Mean", "Max", "AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D", "StridedSlice"}


def read_variable(variable: Any) -> Any:
    return tf.convert_to_tensor(variable.value)


def read_to_host(variable: Any) -> np.ndarray:
    component = _get_components(variable)[0]
    return np.asarray(
        to_numpy(tf.raw_ops.ReadVariableOp(resource=component.handle, dtype=component.dtype))
    )


def write_variable(variable: Any, value: Any) -> None:
    tensor = to_tensor(np.array(value, variable.dtype))
    for component in _get_components(variable):
        tf.raw_ops.AssignVariableOp(resource=component.handle, value=tensor)


def _get_components(variable: Any) -> Sequence[tf.Variable]:
    component = variable.value
    return (
        component.values if isinstance(component, tf.distribute.DistributedValues) else [component]
    )


def fetch(tensors: Any) -> Any:
    return keras.tree.map_structure(lambda leaf: np.asarray(to_numpy(leaf)), tensors)


def value_and_grad(function: Callable, values: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
    values = list(values)
    with tf.GradientTape(watch_accessed_variables=False) as gradient_tape:
        gradient_tape.watch(values)
        scalar, extra = function(values)
    gradients = gradient_tape.gradient(scalar, values, unconnected_gradients="zero")
    return scalar, extra, [tf.convert_to_tensor(gradient) for gradient in gradients]


def call_with_custom_gradient(function: Callable, gradient: Callable, *arguments: Any) -> Any:
    # `tf.custom_gradient` would keep every graph alive in a global registry.
    with tape("stop_recording")():
        result = function(*arguments)
    watched = [
        index for index, one in enumerate(arguments) if tape("should_record_backprop")([one])
    ]

    def backward(upstream: Any) -> list[Any]:
        upstream = tf.convert_to_tensor(upstream)
        if _is_known_zero(upstream):
            return [None] * len(watched)
        return [gradient(index, arguments, upstream) for index in watched]

    tape("record_operation")("Custom", [result], [arguments[index] for index in watched], backward)
    return result


def _is_known_zero(gradient: Any) -> bool:
    """A ReLU's second derivative arrives as constant zeros, which XLA would multiply out."""
    if tf.is_symbolic_tensor(gradient) and gradient.op.type == "ReluGrad":
        return _is_known_zero(gradient.op.inputs[0])
    known = tf.get_static_value(gradient)
    return known is not None and not known.any()


def barrier(tensors: Any) -> Any:
    return tf.nest.pack_sequence_as(tensors, optimization_barrier(tf.nest.flatten(tensors)))


def convolve(images: Any, kernel: Any, padding: Any, strides: Any, dilations: Any) -> Any:
    return tf.nn.conv2d(images, kernel, strides, [(0, 0), *padding, (0, 0)], dilations=dilations)


def gather(tensor: Any, indices: Any) -> Any:
    return tf.gather(tensor, indices)


def get_current_trace() -> Any:
    return tf.compat.v1.get_default_graph()


def find_last_operation(function: Callable) -> tuple[str, bool]:
    program = tf.function(function, autograph=False).get_concrete_function()
    step, is_direct = program.outputs[0].op, True
    while step.type in _RESHAPING | _POOLING:
        step, is_direct = step.inputs[0].op, is_direct and step.type in _RESHAPING
    return step.type.lower(), is_direct


def apply_gradients(optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
    optimizer.apply(list(gradients), list(variables))


def use_stateless_sampling() -> Any:
    return nullcontext()


def normal(shape: Sequence[int], seed: Any) -> Any:
    return tf.random.stateless_normal(shape, seed)


def uniform(shape: Sequence[int], seed: Any) -> Any:
    return tf.random.stateless_uniform(shape, seed)


def compile_function(
    function: Callable,
    variables: Sequence[Any],
    jit: bool,
    eager: bool = False,
    writes: bool = True,
    dynamic_shapes: bool = False,
) -> Callable:
    strategy, is_replicated = tf.distribute.get_strategy(), get_replica_count() > 1

    def run_on_replicas(*arguments: Any) -> Any:
        results = strategy.run(function, args=arguments)
        if not is_replicated:
            return results
        return tf.nest.map_structure(lambda part: strategy.reduce("MEAN", part, None), results)

    body = run_on_replicas if tf.distribute.has_strategy() else function
    if eager:
        return body
    return _trace(body, jit_compile=jit and not is_replicated, reduce_retracing=dynamic_shapes)


def compile_loop(
    step: Callable, variables: Sequence[Any], source: Any, jit: bool
) -> Callable | None:
    # XLA cannot compile an iterator, so only the step inside such a loop is given to it.
    is_iterator = isinstance(source, tf.data.Iterator)
    nested = tf.function(step, autograph=False, jit_compile=jit and is_iterator)
    if is_iterator:
        specs = _replace_optionals(source.element_spec)
    else:
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), source)
    concrete = nested.get_concrete_function(specs)
    if not (is_iterator or (jit and _supports_xla_loop(concrete.graph))):
        return None
    log_specs, record_spec = concrete.structured_outputs

    def loop(source: Any, start: Any, count: Any) -> tuple[Any, Any, Any]:
        def body(index: Any, _: Any, logs: Any, records: Any) -> tuple[Any, ...]:
            def train(batch: Any) -> tuple[Any, ...]:
                new_logs, record = nested(_replace_optionals(batch))
                return index + 1, index + 1 < count, new_logs, records.write(index, record)

            if not is_iterator:
                return train(tf.nest.map_structure(lambda x: tf.gather(x, start + index), source))
            batch, ended = source.get_next_as_optional(), (index, False, logs, records)
            return tf.cond(batch.has_value(), lambda: train(batch.get_value()), lambda: ended)

        logs = tf.nest.map_structure(lambda log: tf.zeros((), log.dtype), log_specs)
        records = tf.TensorArray(record_spec.dtype, LOOP_CAPACITY, element_shape=record_spec.shape)
        scalar, unknown = tf.TensorShape(()), tf.TensorShape(None)
        index, _, logs, records = tf.while_loop(
            lambda _, is_running, *__: is_running,
            body,
            (0, True, logs, records),
            (scalar, scalar, tf.nest.map_structure(lambda _: unknown, logs), unknown),
            parallel_iterations=1,
        )
        return logs, records.stack(), index

    compiled = _trace(loop, jit_compile=not is_iterator)

    def run(source: Any, start: int, count: int) -> tuple[Any, Any, int]:
        logs, records, index = compiled(source, *(np.array(x, np.int32) for x in (start, count)))
        return logs, records, int(index) if is_iterator else count

    return run


def _supports_xla_loop(graph: tf.Graph) -> bool:
    """In a loop XLA rejects recurrent layers, and has one fast form of convolution on a CPU."""
    program = graph.as_graph_def()
    nodes = [*program.node, *(node for f in program.library.function for node in f.node_def)]
    is_slow = any(
        re.search("Conv|Resize|Patches", node.op)
        and (node.op != "Conv2D" or node.attr["data_format"].s == b"NCHW")
        for node in nodes
    )
    is_recurrent = any(node.op == "TensorListFromTensor" for node in nodes)
    return not is_recurrent and (has_accelerator() or not is_slow)


def _trace(function: Callable, **options: Any) -> Callable:
    """A `tf.function` without its general dispatch, which costs as much as a small net's step."""
    general, by_signature = tf.function(function, autograph=False, **options), {}

    def call(*arguments: Any) -> Any:
        paths = keras.tree.flatten_with_path(arguments)  # several times faster than `tf.nest`
        leaves = [leaf for _, leaf in paths]
        if not all(isinstance(leaf, np.ndarray | tf.Tensor) for leaf in leaves):
            return general(*arguments)
        signature = tuple((path, tuple(leaf.shape), leaf.dtype) for path, leaf in paths)
        if signature not in by_signature:
            order = tf.nest.flatten(keras.tree.pack_sequence_as(arguments, [*range(len(leaves))]))
            by_signature[signature] = general.get_concrete_function(*arguments), order
        concrete, order = by_signature[signature]
        return call_flat(concrete, [leaves[index] for index in order])

    return call


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def get_strategy() -> Any:
    return tf.distribute.get_strategy()


def strategy_scope(strategy: Any) -> Any:
    return strategy.scope()


def get_replica_count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def get_replica_id() -> Any:
    context = tf.distribute.get_replica_context()
    return context.replica_id_in_sync_group if context and get_replica_count() > 1 else 0


def reduce_replica_mean(value: Any) -> Any:
    if get_replica_count() == 1 or not value.dtype.is_floating:
        return value
    return tf.distribute.get_replica_context().all_reduce("MEAN", value)


def join_replicas(batch: Any) -> Any:
    def join(part: Any) -> Any:
        if not isinstance(part, tf.distribute.DistributedValues):
            return part
        return tf.concat(part.values, 0) if part.values[0].shape.rank else part.values[0]

    return tf.nest.map_structure(join, batch)


def is_chief(strategy: Any) -> bool:
    return not getattr(strategy, "cluster_resolver", None) or strategy.extended.should_checkpoint


def call_train_step(model: keras.Model, data: Any) -> Any:
    return model.train_step(data)


def create_train_function(model: keras.Model, run: Callable[[Execution], Any]) -> Callable:
    def train_function(iterator: Iterator[Any]) -> Any:
        size = model.steps_per_execution
        source = iterator if size > 1 and isinstance(iterator, tf.data.Iterator) else None
        return run(Execution(size, lambda _: _replace_optionals(next(iterator, None)), source))

    return train_function


def _replace_optionals(batch: Any) -> Any:
    """Keras passes a missing field as an empty optional, where `train_step` expects None."""
    optional = tf.experimental.Optional, tf.OptionalSpec
    return keras.tree.map_structure(lambda x: None if isinstance(x, optional) else x, batch)
