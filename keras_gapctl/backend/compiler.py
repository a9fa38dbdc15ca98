"""Compiles each function once, with the fastest settings that are safe for its nets."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras

from keras_gapctl import backend
from keras_gapctl.backend import kernels
from keras_gapctl.compat.models import deduplicate, get_state_variables, supports_jit


class Compiler:
    """A cache of compiled functions.

    Args:
        nets: The layers whose state the functions use.
        shared: Further variables that all of them use.

    Attributes:
        jit: Whether to use XLA. "auto" tries it, and falls back if the nets do not compile.
        eager: Whether to compile nothing.
        cpu_kernels: Whether XLA on a CPU uses `backend.kernels`.
        dynamic_shapes: Whether one trace may serve several batch shapes.
    """

    def __init__(self, nets: Sequence[keras.Layer], shared: Sequence[keras.Variable] = ()) -> None:
        self.jit: bool | Literal["auto"] = "auto"
        self.eager, self.cpu_kernels, self.dynamic_shapes = False, True, False
        self.strategy, self._replica_count = backend.get_strategy(), backend.get_replica_count()
        self._nets, self._shared = nets, shared
        self._functions: dict[str, Any] = {}

    @property
    def is_cold(self) -> bool:
        return backend.HAS_XLA and not (self.eager or self._functions)

    def clear(self) -> None:
        self._functions.clear()

    def uses_xla(self) -> bool:
        if self.eager or self._replica_count > 1 or not backend.HAS_XLA:
            return False
        return all(map(supports_jit, self._nets)) if self.jit == "auto" else self.jit

    def get_function(
        self, name: str, body: Callable, uses: Sequence[keras.Variable] = (), writes: bool = True
    ) -> Callable:
        """Returns `body`, compiled. `uses` are the variables it needs besides the nets' state."""
        if name not in self._functions:
            # A read-only function runs too seldom to repay XLA's compile time for convolutions.
            jit = self.uses_xla() and (writes or backend.STATELESS or not self._has_convolutions())
            body, variables = self._optimize(body) if jit else body, self._get_variables(uses)
            jit |= bool(self.jit) and not backend.HAS_XLA  # PyTorch traces a graph instead
            with backend.strategy_scope(self.strategy):
                self._functions[name] = backend.compile_function(
                    body, variables, jit, self.eager, writes, self.dynamic_shapes
                )
        return self._functions[name]

    def get_inference_function(self, name: str, body: Callable) -> Callable:
        """Returns `body` for one device, traced without our kernels, as `predict` would run it."""
        if name not in self._functions:
            self._functions[name] = backend.compile_function(
                body, self._get_variables(()), backend.STATELESS, self.eager, False
            )
        return self._functions[name]

    def may_loop(self, name: str) -> bool:
        """Whether `get_loop` may return a loop over a stack, which only XLA runs faster."""
        return self._functions[name] is not None if name in self._functions else self.uses_xla()

    def get_loop(
        self, name: str, step: Callable, uses: Sequence[keras.Variable], source: Any
    ) -> Callable | None:
        """Returns `backend.compile_loop(step, ...)`, or None if steps have to run singly."""
        if name not in self._functions and not self.eager and self._replica_count == 1:
            self._functions[name] = backend.compile_loop(
                self._optimize(step), self._get_variables(uses), source, self.uses_xla()
            )
        return self._functions.get(name)

    def call(self, name: str, body: Callable, *arguments: Any, uses: Sequence = ()) -> Any:
        """Returns `body(*arguments)`, which must not assign to any variable."""
        return self.run_with_fallback(
            lambda: self.get_function(name, body, uses, False)(*arguments)
        )

    def run_with_fallback(self, run: Callable[[], Any]) -> Any:
        """Calls `run`, and retries without an optimization that fails and was not requested."""
        try:
            return run()
        except (TypeError, NotImplementedError) as error:  # on JAX, our kernels have no `jvp`
            if not self.cpu_kernels or not re.search("custom_(vjp|lin)", str(error)):
                raise
            self.cpu_kernels = False
        except backend.COMPILER_ERRORS:
            if self.jit != "auto" or not self.uses_xla():
                raise
            self.jit = False
        self.clear()
        return run()

    def _has_convolutions(self) -> bool:
        return any(len(weight.shape) > 2 for net in self._nets for weight in net.weights)

    def _optimize(self, body: Callable) -> Callable:
        on_cpu = self.cpu_kernels and self.uses_xla() and not backend.has_accelerator()
        return kernels.substitute_kernels(body) if on_cpu else body

    def _get_variables(self, uses: Sequence[keras.Variable]) -> list[keras.Variable]:
        return deduplicate([*get_state_variables(self._nets), *self._shared, *uses])
