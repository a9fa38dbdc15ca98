"""The hooks on PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import keras
import torch
from torch.overrides import TorchFunctionMode

from keras_gapctl.compat import get_private_attribute
from keras_gapctl.compat.patching import wrap_method, wrap_methods
from keras_gapctl.compat.tracing.protocol import GradientHooks, OperationObserver

CONCATENATIONS = {"cat", "concat", "concatenate"}
SHAPE_OPERATIONS = {"zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}
GRADIENT_CALL = "`loss.backward()`"


class _ObservingMode(TorchFunctionMode):
    def __init__(self, observer: OperationObserver) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if outputs := _find_tensors([result]):
            self._observer(func.__name__, _find_tensors([*args, *(kwargs or {}).values()]), outputs)
        return result


def _find_tensors(values: Sequence[Any]) -> list[Any]:
    groups = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [x for group in groups for x in group if isinstance(x, torch.Tensor)]


def observe_operations(observer: OperationObserver) -> AbstractContextManager:
    return _ObservingMode(observer)


@contextmanager
def observe_gradients(hooks: GradientHooks) -> Iterator[None]:
    """`backward` adds to `.grad`, so a loss is the sum of all targets since that was cleared."""
    sums: dict[int, tuple[Any, Any]] = {}  # by variable: its `.grad`, and the loss behind that
    restored: dict[int, tuple[Any, Any]] = {}
    is_dry = hooks.on_penalty is not None

    def backward(
        original: Callable, target: Any, *args: Any, inputs: Any = None, **kwargs: Any
    ) -> None:
        variables = hooks.get_variables()
        reached = _select(variables, inputs) if inputs else _find_reached(target, variables)
        groups: dict[int, tuple[Any, list[keras.Variable]]] = {}
        for variable in reached:
            gradient, earlier = sums.get(id(variable), (None, None))
            earlier = earlier if gradient is variable.value.grad else None
            groups.setdefault(id(earlier), (earlier, []))[1].append(variable)
        if not is_dry:
            original(target, *args, inputs=inputs, **kwargs)
        for earlier, group in groups.values():
            total = target if earlier is None else earlier + target
            for variable in group:
                if is_dry:
                    restored.setdefault(id(value := variable.value), (value, value.grad))
                    value.grad = torch.zeros_like(value)
                sums[id(variable)] = variable.value.grad, total
            hooks.on_loss(total, set(map(id, group)))

    def grad(original: Callable, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        sources = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
        if variables := _select(hooks.get_variables(), sources):
            hooks.on_loss(outputs, set(map(id, variables)))
            if is_dry:
                return tuple(map(torch.zeros_like, sources))
        elif hooks.on_penalty:
            return hooks.on_penalty(lambda: compute(outputs, sources, *args, **kwargs), (*sources,))
        return original(outputs, sources, *args, **kwargs)

    def zero_grad(original: Callable, module: Any, *args: Any, **kwargs: Any) -> None:
        for variable in getattr(module, "trainable_weights", ()):
            sums.pop(id(variable), None)
        if not is_dry:
            original(module, *args, **kwargs)

    compute = _without_modes(torch.autograd.grad)
    patches: list[Any] = [(torch.Tensor, "backward", backward), (torch.autograd, "grad", grad)]
    try:
        with wrap_methods([*patches, (torch.nn.Module, "zero_grad", zero_grad)]):
            yield
    finally:
        for value, gradient in restored.values():
            value.grad = gradient


def _without_modes(function: Callable) -> Callable:
    """Under a mode, `torch.autograd.grad` calls itself again by name, and so would its wrapper."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with get_private_attribute(torch, "_C").DisableTorchFunction():
            return function(*args, **kwargs)

    return call


def _select(variables: Sequence[keras.Variable], tensors: Any) -> list[keras.Variable]:
    """In a stateless scope, `value` is another tensor than the one that `parameters()` yields."""
    ids = set(map(id, [tensors] if isinstance(tensors, torch.Tensor) else tensors))
    return [v for v in variables if {id(v.value), id(get_private_attribute(v, "_value"))} & ids]


def _find_reached(target: Any, variables: Sequence[keras.Variable]) -> list[keras.Variable]:
    """Returns those that `target.backward()` gives a gradient."""
    nodes, stack = set(), [target.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes.add(node)
            stack += [edge for edge, _ in node.next_functions]
    leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    return [v for v in variables if id(v.value) in leaves or v.value.grad_fn in nodes]


def wrap_cond(wrapper: Callable) -> AbstractContextManager:
    return nullcontext()


def wrap_stop_gradient(wrapper: Callable) -> AbstractContextManager:
    return wrap_method(torch.Tensor, "detach", wrapper)


@contextmanager
def isolate_step(get_seed: Callable[[int], Any], scope: keras.StatelessScope) -> Iterator[None]:
    with ExitStack() as stack:
        device = (seed := get_seed(0)).device
        devices = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.enable_grad())
        torch.manual_seed(int(seed.sum()))
        for key, value in scope.state_mapping.items():  # `_find_reached` follows the graph
            if value.is_floating_point() and not value.requires_grad:
                scope.state_mapping[key] = value.detach().requires_grad_()
        yield


def expose_updates(
    variables: Sequence[keras.Variable], traces: dict | None
) -> AbstractContextManager:
    return nullcontext()


def suppress_side_effects() -> AbstractContextManager:
    return nullcontext()


def trace_function(function: Callable[[], Any]) -> None:
    """An eager step takes one branch, so there is nothing more to see."""
