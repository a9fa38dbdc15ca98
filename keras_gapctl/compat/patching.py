"""Temporary replacement of attributes and methods of objects that the package does not own."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from keras_gapctl.compat import get_private_attribute

_LOCK = threading.Lock()


@contextmanager
def patch_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets `owner.name` to `value` within this context, for all threads."""
    # Bypasses Keras' `__setattr__`, which is slow and would track `value`.
    base: Any = type if isinstance(owner, type) else object
    was_defined, original = name in vars(owner), vars(owner).get(name)
    base.__setattr__(owner, name, value)
    try:
        yield
    finally:
        if was_defined:
            base.__setattr__(owner, name, original)
        else:
            base.__delattr__(owner, name)


@contextmanager
def wrap_method(owner: Any, name: str, wrapper: Callable) -> Iterator[None]:
    """Within this context and thread, `owner.name(...)` calls `wrapper(original, ...)`.

    If `owner` is a class, the instance is the first argument after `original`.
    """
    entry = threading.get_ident(), wrapper
    with _LOCK:
        dispatcher: Any = vars(owner).get(name)
        if not hasattr(dispatcher, "wrappers"):
            dispatcher = _create_dispatcher(_get_original(owner, name))
            dispatcher.patch.enter_context(patch_attribute(owner, name, dispatcher))
        dispatcher.wrappers = [*dispatcher.wrappers, entry]
    try:
        yield
    finally:
        with _LOCK:
            dispatcher.wrappers = [other for other in dispatcher.wrappers if other is not entry]
            if not dispatcher.wrappers:
                dispatcher.patch.close()


@contextmanager
def wrap_methods(patches: Iterable[tuple[Any, str, Callable]]) -> Iterator[None]:
    """Applies `wrap_method` to each `(owner, name, wrapper)`, whose name may be private."""
    with ExitStack() as stack:
        for owner, name, wrapper in patches:
            get_private_attribute(owner, name)
            stack.enter_context(wrap_method(owner, name, wrapper))
        yield


def observe_calls(owner: Any, name: str, observer: Callable[..., Any]) -> AbstractContextManager:
    """Within this context, `observer(result, *args, **kwargs)` follows each `owner.name(...)`."""

    def call(original: Callable, *args: Any, **kwargs: Any) -> Any:
        observer(result := original(*args, **kwargs), *args, **kwargs)
        return result

    return wrap_method(owner, name, call)


def _get_original(owner: Any, name: str) -> Callable:
    """An instance's method is looked up at each call, since its class may be wrapped later."""
    if isinstance(owner, type) or name in vars(owner):
        return getattr(owner, name)
    return lambda *args, **kwargs: getattr(type(owner), name)(owner, *args, **kwargs)


def _create_dispatcher(original: Callable) -> Any:
    """Replicas are traced in interleaved threads, so each thread has its own wrappers."""

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        function = original
        for thread, wrapper in vars(dispatch)["wrappers"]:
            if thread == threading.get_ident():
                function = partial(wrapper, function)
        return function(*args, **kwargs)

    # `autograph_artifact__` keeps TensorFlow's AutoGraph from rewriting the function.
    vars(dispatch).update(wrappers=[], patch=ExitStack(), autograph_artifact__=True)
    return dispatch
