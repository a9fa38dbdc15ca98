"""What each backend's hooks provide. A test checks the names and their signatures."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

OperationObserver = Callable[[str, Sequence[Any], Sequence[Any]], None]
"""Takes an operation's name, its input tensors and its output tensors."""


class GradientHooks(NamedTuple):
    """What `observe_gradients` calls.

    Attributes:
        get_variables: Returns the variables that a gradient may be taken for.
        on_loss: Takes a loss and the `id`s of the variables that it is differentiated by.
        on_penalty: Takes a function that computes a gradient for inputs, and those inputs, and
            returns the gradient to use. If it is set, the weights' gradients are zeros.
    """

    get_variables: Callable[[], Sequence[keras.Variable]]
    on_loss: Callable[[Any, set[int]], None]
    on_penalty: Callable[[Callable[[], Any], Any], Any] | None = None


PROTOCOL = {
    "CONCATENATIONS": "The names of the operations that concatenate their inputs.",
    "SHAPE_OPERATIONS": "The names of those whose outputs do not depend on their inputs' values.",
    "GRADIENT_CALL": "How a user takes a gradient, for error messages.",
    "observe_operations": "An `OperationObserver` follows each operation of this thread.",
    "observe_gradients": "The `GradientHooks` follow each gradient that this thread takes.",
    "wrap_cond": "`wrapper(cond, true_fn, false_fn)` replaces each traced conditional.",
    "wrap_stop_gradient": "`wrapper(original, tensor)` replaces each call that stops a gradient.",
    "isolate_step": "A step runs inline, in `scope`, and its n-th random call uses `get_seed(n)`.",
    "suppress_side_effects": "Summaries and assignments to native variables do not last.",
    "expose_updates": "`variables` can be assigned anywhere in a step. With a dict to cache new "
    "`traces` in, the step's compiled functions do not reuse earlier ones.",
    "trace_function": "Runs a function on symbolic tensors, if the backend has any.",
}
