"""Which parts of a batch go to which inputs of a GAN's two nets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_gapctl.backend import Tensor
from keras_gapctl.games.signatures import Input, count_arguments, get_inputs, pack

_BY_NAME = "Give each `keras.Input` a name, and feed batches as dicts with the same names."


class InputMapping(NamedTuple):
    """A batch, routed to the nets' inputs.

    Attributes:
        real: The real samples.
        conditions: The generator's inputs that come from the batch, by input name.
        judged: The discriminator's inputs, with None in the place of the sample.
        joined: Whether it takes those as one tensor, side by side on the last axis.
    """

    real: Tensor
    conditions: dict[str, Tensor]
    judged: list[Tensor | None]
    joined: bool = False


def map_unpaired_inputs(
    generator: keras.Model, discriminator: keras.Model, x: Any, y: Any
) -> InputMapping:
    """The generator makes samples like `x`.

    In a dict batch, inputs are matched by name: generator inputs that the batch lacks are noise,
    and the discriminator's input that the generator lacks is the sample. Otherwise the batch is
    `(sample, *conditions)`, the generator takes `[noise, *conditions]` and the discriminator
    `[sample, *conditions]`. Fields that no net takes are ignored.
    """
    makes, judges = get_generator_inputs(generator), get_inputs(discriminator)
    if isinstance(x, Mapping):
        return _by_name({**x, **(y if isinstance(y, Mapping) else {})}, makes, judges)
    real, *rest = (part for part in keras.tree.flatten([x, y]) if part is not None)
    translates = len(makes) == 1 and _fits(real, makes[0])
    if len(judges) > len(makes) or (translates and rest and len(rest[0].shape) > 1):
        raise ValueError(
            "The generator's input looks like data, and would be fed noise. To learn from pairs, "
            "pass the game `gapctl.games.Paired()` and call `fit(inputs, targets)`. If it is "
            "noise, leave the labels out."
        )
    needed = len(judges) - 1 if len(judges) > 1 else len(makes) - 1
    if len(labels := rest[:needed]) < needed:
        raise ValueError(
            f"The nets take {needed} condition(s), but a batch holds {len(labels)}. Pass "
            "labels too, as numbers: `fit(samples, labels)`, or `labels=True` on a stream."
        )
    return InputMapping(
        _real(real), _to_last(labels, makes), [None, *map(_fit, labels, judges[1:])]
    )


def map_paired_inputs(
    generator: keras.Model, discriminator: keras.Model, x: Any, y: Any
) -> InputMapping:
    """The generator turns `x` into `y`. Any inputs that it has before those of `x` are noise."""
    if y is None or keras.tree.is_nested(y):
        raise ValueError("`Paired` needs one array of targets: call `fit(inputs, targets)`.")
    makes, judges, given = get_inputs(generator), get_inputs(discriminator), keras.tree.flatten(x)
    if isinstance(x, Mapping):
        conditions = {i.name: _fit(x[i.name], i) for i in makes if i.name in x}
        given = list(conditions.values())
    elif len(given) <= len(makes):
        conditions = _to_last(given, makes)
    if not 0 < len(given) <= len(makes):
        raise ValueError(f"The generator takes {[i.name for i in makes]}, which `x` does not fit.")
    count = len(judges) or count_arguments(discriminator)
    if count not in (1, len(given) + 1):
        raise ValueError("The discriminator must take `[*inputs, target]`, or the target alone.")
    width = sum(part.shape[-1] for part in (*given, y))
    joined = len(judges) == 1 and judges[0].shape[-1] == width
    shown = given if joined or count > 1 else []
    if len(judges) > 1:
        shown = list(map(_fit, given, judges))
    return InputMapping(_real(y), conditions, [*shown, None], joined)


def get_generator_inputs(generator: keras.Model) -> list[Input]:
    if not (inputs := get_inputs(generator)):
        raise ValueError(
            "The generator declares no input, so the shape of its noise is unknown. Call it once "
            "on a batch of noise, or start it with `keras.Input((latent_size,))`."
        )
    return inputs


def create_generator_inputs(
    generator: keras.Model,
    conditions: Mapping[str, Tensor],
    noise: Callable[[Sequence[Any], str], Tensor],
) -> Any:
    """The generator's inputs: `conditions` by name, and `noise(shape, name)` for all others."""
    values = []
    for index, taker in enumerate(get_generator_inputs(generator)):
        if taker.name in conditions:
            values.append(conditions[taker.name])
        elif not taker.shape or None in taker.shape[1:] or "float" not in (taker.dtype or "float"):
            raise ValueError(
                f"The generator's input {taker.name!r} ({taker.dtype}, shape {taker.shape}) gets "
                "no data, and noise needs a float input of fixed shape. Put the noise input "
                "first and conditions after it, or use the game `gapctl.games.Paired()`."
            )
        else:
            values.append(noise(taker.shape[1:], str(index)))
    return pack(generator, values)


def _by_name(fields: dict[str, Any], makes: list[Input], judges: list[Input]) -> InputMapping:
    conditions = {i.name: _fit(fields[i.name], i) for i in makes if i.name in fields}
    others = [name for name in fields if name not in conditions]
    if len(judges) > 1:
        samples = [i.name for i in judges if i.name not in conditions]
    else:
        named = [name for name in (*(i.name for i in judges), "image") if name in others]
        samples = named[:1] or others
    if len(samples) != 1 or samples[0] not in fields:
        raise ValueError(
            f"Cannot tell which of the batch's fields {sorted(fields)} is the real sample. "
            f"The generator takes {[i.name for i in makes]} and the discriminator "
            f"{[i.name for i in judges]}. {_BY_NAME}"
        )
    judged = [None]
    if len(judges) > 1:
        judged = [None if i.name in samples else _fit(fields[i.name], i) for i in judges]
    return InputMapping(_real(fields[samples[0]]), conditions, judged)


def _to_last(fields: Sequence[Tensor], takers: Sequence[Input]) -> dict[str, Tensor]:
    last = takers[len(takers) - len(fields) :]
    return {taker.name: _fit(field, taker) for taker, field in zip(last, fields, strict=True)}


def _real(samples: Tensor) -> Tensor:
    return ops.cast(samples, keras.config.floatx())


def _fits(field: Tensor, taker: Input) -> bool:
    have, want = field.shape[1:], taker.shape[1:]
    return len(have) == len(want) and all(w in (None, h) for h, w in zip(have, want, strict=True))


def _fit(field: Tensor, taker: Input) -> Tensor:
    have, want = tuple(field.shape[1:]), taker.shape[1:]
    if not taker.shape:
        return field
    if {have, want} == {(), (1,)}:
        return ops.reshape(field, (-1, *want))
    # A subclassed model declares only the size that it was first called on.
    if not (_fits(field, taker) or (taker.dtype is None and len(have) == len(want))):
        raise ValueError(
            f"The input {taker.name!r} takes conditions of shape {want}, but the batch gives "
            f"{have}. Reshape or one-hot encode them, and check the order of the inputs."
        )
    return field
