"""What a backend provides. A test checks these names, and that all have equal signatures."""

from collections.abc import Callable
from typing import Any, NamedTuple

LOOP_CAPACITY = 20
"""The maximum number of steps that one call of a compiled loop runs."""


class Execution(NamedTuple):
    """The batches of one call of Keras' `train_function`.

    Attributes:
        size: The maximum number of batches.
        get_batch: Returns the batch with the next index, or None if the data has ended.
        source: The same batches as `compile_loop` takes them, or None if it cannot.
    """

    size: int
    get_batch: Callable[[int], Any]
    source: Any


PROTOCOL = {
    "DenseTensor": "The class of its tensors.",
    "SEED_DTYPE": "The dtype of a seed.",
    "COMPILER_ERRORS": "What it raises when XLA rejects a program.",
    "STATELESS": "Whether the built-in `train_step` takes and returns the model's state.",
    "HAS_XLA": "Whether it compiles with XLA, and so provides `XLA_PROTOCOL` too.",
    "read_variable": "A variable's current value, which later assignments do not change.",
    "read_to_host": "A variable's value as a read-only NumPy array.",
    "write_variable": "Assigns a number or an array to a variable from the host.",
    "fetch": "A nest of tensors as NumPy arrays, with one blocking read.",
    "value_and_grad": "`(scalar, extra, gradients)` of `function(values) -> (scalar, extra)`.",
    "gather": "`keras.ops.take` on the first axis, without its slow support of negative indices.",
    "normal": "Standard normal numbers from a seed.",
    "uniform": "Numbers in [0, 1) from a seed.",
    "use_stateless_sampling": "A context in which `keras.random` depends on its seeds alone.",
    "find_last_operation": "The activation that ends `function()`, and if it is only reshaped.",
    "apply_gradients": "One update by an optimizer.",
    "compile_function": "Compiles a function of `variables`. Replicas return their mean.",
    "compile_loop": "Compiles `step(batch) -> (logs, record)` to `(source, start, count) -> "
    "(last logs, records, count)`. Returns None if a loop would be slower than single steps.",
    "call_train_step": "Calls a model's `train_step`, reading and assigning its variables.",
    "create_train_function": "A Keras `train_function` that returns `run(Execution)`.",
    "has_accelerator": "Whether steps run on a GPU or a TPU.",
    "get_strategy": "The current distribution strategy.",
    "strategy_scope": "A context in which a strategy is current.",
    "get_replica_count": "How many replicas share a batch.",
    "get_replica_id": "The index of the replica that is being traced.",
    "reduce_replica_mean": "A value's mean over the replicas.",
    "join_replicas": "The whole batch, from the replicas' shards of it.",
    "is_chief": "Whether this worker writes files.",
}

XLA_PROTOCOL = {
    "call_with_custom_gradient": "`function(*arguments)`, with `gradient(index, arguments, dy)`.",
    "barrier": "A nest of tensors, all computed before any is used.",
    "convolve": "A 2-D convolution with channels last and explicit padding.",
    "get_current_trace": "An object that is equal only within one trace.",
}
