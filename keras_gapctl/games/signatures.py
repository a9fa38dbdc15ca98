"""What a model says about itself: its inputs, and the order of its layers."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
from keras import layers

_NONLINEAR = layers.ReLU, layers.LeakyReLU, layers.PReLU, layers.ELU, layers.RNN, layers.Lambda


class Arguments(tuple):
    """The inputs of a model whose `call` takes each as an argument of its own."""


class Input(NamedTuple):
    """`dtype` is None where only the shape is known, and `shape` is empty where neither is."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str | None


def call(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    return model(*args[0] if args and isinstance(args[0], Arguments) else args, **kwargs)


def get_inputs(model: keras.Model) -> list[Input]:
    """Its `keras.Input`s, or else the shapes that it was built on. Empty if it has neither."""
    if symbols := getattr(model, "inputs", None):
        return [Input(one.name, tuple(one.shape), one.dtype) for one in symbols]
    known = [Input(name, (None, *shape[1:]), None) for name, shape in _built_on(model)[0].items()]
    # Of several arguments, Keras may record the first alone.
    unknown = range(len(known), count_arguments(model)) if known else ()
    return [*known, *(Input(str(index), (), None) for index in unknown)]


def pack(model: keras.Model, values: Sequence[Any]) -> Any:
    """Values in the order of `get_inputs`, in the form in which the model takes them."""
    if getattr(model, "inputs", None):
        single = isinstance(model, keras.Sequential)
        return values[0] if single else keras.tree.pack_sequence_as(model.input, values)
    shapes, form = _built_on(model)
    if count_arguments(model) > 1:
        return Arguments(values)
    if form is dict:
        return dict(zip(shapes, values, strict=True))
    return list(values) if form is list or len(values) > 1 else values[0]


def count_arguments(model: keras.Model) -> int:
    """How many arguments its `call` cannot do without."""
    parameters = inspect.signature(model.call).parameters.values()
    needed = (p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty)
    return sum(parameter.name != "training" for parameter in needed)


def normalises_first(model: keras.Model) -> bool:
    """Whether batch normalisation comes before any nonlinearity, and so hides a batch's mean."""
    kernels = 0
    for layer in iterate_layers(model):
        if isinstance(layer, layers.BatchNormalization):
            return True
        kernels += hasattr(layer, "kernel")
        activation = getattr(layer, "activation", keras.activations.linear)
        is_linear = activation is keras.activations.linear and not isinstance(layer, _NONLINEAR)
        if not (is_linear and isinstance(layer, keras.Layer)) or kernels > 1:
            break
    return False


def iterate_layers(layer: Any) -> Iterator[Any]:
    """The layers inside any nested models and wrappers, from input to output."""
    if isinstance(layer, keras.Model):
        for inner in getattr(layer, "operations", layer.layers):
            yield from iterate_layers(inner)
    else:
        yield layer.layer if isinstance(layer, layers.Wrapper) else layer


def _built_on(model: keras.Model) -> tuple[dict[str, Any], type | None]:
    """A subclassed model's input shapes by name, and whether they came in a list or a dict."""
    config = model.get_build_config() or {}
    if "shapes_dict" in config:
        return {k.removesuffix("_shape"): v for k, v in config["shapes_dict"].items()}, None
    shape = config.get("input_shape")
    if isinstance(shape, dict):
        return shape, dict
    if shape and isinstance(shape[0], list | tuple):
        return {str(index): one for index, one in enumerate(shape)}, list
    return {"0": shape} if shape else {}, None
