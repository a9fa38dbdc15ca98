"""Finds the optimizers that a custom `train_step` applies, and the layers that each one trains."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import keras
from keras.optimizers import Optimizer

from keras_gapctl import backend
from keras_gapctl.compat import tracing
from keras_gapctl.compat.models import deduplicate, get_all_layers
from keras_gapctl.games.batch import Key
from keras_gapctl.measurement.custom_step.trace import MAX_RUNS, StepTrace
from keras_gapctl.optimizers.access import build_optimizer
from keras_gapctl.optimizers.players import Player


class StepAnalysis(NamedTuple):
    """`first_players` are those that the very next step updates."""

    players: list[Player]
    first_players: list[Player]
    trace: StepTrace


def has_builtin_step(model: keras.Model) -> bool:
    return getattr(model.train_step, "__func__", None) is keras.Model.train_step


def has_traced_step(model: keras.Model) -> bool:
    """Whether the step runs as a graph, in which no Python value can change."""
    function = getattr(model, "function", None)  # that of a `ControlledLoop`
    is_eager = model.run_eagerly or not backend.HAS_XLA
    return not is_eager or hasattr(function, "get_concrete_function")


def get_optimizers(model: keras.Model) -> dict[str, Optimizer]:
    """Returns those that a model with a custom step holds, without Keras' unused default."""
    if has_builtin_step(model):
        return {}
    by_id: dict[int, tuple[str, Optimizer]] = {}
    for owner in (layer for layer in get_all_layers(model) if isinstance(layer, keras.Model)):
        prefix = "" if owner is model else f"{owner.name}_"
        for name, value in _iterate_attributes(owner):
            if isinstance(value, Optimizer):
                by_id.setdefault(id(value), (prefix + name, value))
    return {name: one for name, one in by_id.values() if name != "optimizer" or len(by_id) <= 2}


def compute_signature(variables: Sequence[keras.Variable]) -> int:
    """Identifies a player across runs, in whichever order a step reveals its optimizers."""
    return zlib.crc32(str([tuple(variable.shape) for variable in variables]).encode())


def analyze_step(
    model: keras.Model, batch: Any, signatures: Sequence[int], min_count: int
) -> StepAnalysis:
    """Looks for at least `min_count` players, and returns them in the order of `signatures`.

    It builds what is unbuilt, and changes nothing else.
    """
    if any(isinstance(leaf, Iterator) for leaf in keras.tree.flatten(batch)):
        raise ValueError(
            "The step was given an iterator, but measuring it needs the batch itself. Pass "
            "`step(next(iterator))`, and let the function take that batch as its argument."
        )
    batch = backend.join_replicas(batch)
    names = {id(optimizer): name for name, optimizer in get_optimizers(model).items()}
    (first := StepTrace()).record(model, batch, Key.fixed("analysis"))
    trace = _trace_branches(model, batch, first, max(len(names), len(signatures), min_count))
    groups = list(_group_variables(trace).values())
    ordered = []
    for signature in signatures:
        matches = (n for n, group in enumerate(groups) if compute_signature(group[1]) == signature)
        if (index := next(matches, None)) is not None:
            ordered.append(groups.pop(index))
    players = [
        Player(names.get(id(optimizer), f"optimizer_{index}"), [], optimizer, variables)
        for index, (optimizer, variables) in enumerate(ordered + groups)
    ]
    for player in players:
        build_optimizer(player.optimizer, player.variables, player.name)
        player.nets = _find_nets(player, players, trace)
    return StepAnalysis(
        players, [p for p in players if id(p.optimizer) in _group_variables(first)], trace
    )


def _trace_branches(model: keras.Model, batch: Any, first: StepTrace, expected: int) -> StepTrace:
    """A graph shows both branches of each conditional, and further runs those of a Python `if`."""

    def count(trace: StepTrace) -> int:
        return len(_group_variables(trace))

    best, key = first, Key.fixed("analysis")
    # Not every step can be traced. The scope defers the variables that a late branch creates.
    with suppress(Exception), keras.StatelessScope():
        graph = StepTrace()
        tracing.trace_function(lambda: graph.record(model, batch, key))
        best = max(best, graph, key=count)
    if count(best) < expected:
        ahead = StepTrace(lambda trace: count(trace) >= expected)
        ahead.record(model, batch, key, runs=range(MAX_RUNS))
        best = max(best, ahead, key=count)
    return best


def _group_variables(trace: StepTrace) -> dict[int, tuple[Optimizer, list[keras.Variable]]]:
    """Returns each applied optimizer and its variables, by the optimizer's `id`."""
    groups: dict[int, tuple[Optimizer, list[keras.Variable]]] = {}
    for optimizer, variables, _ in trace.updates:
        earlier = groups.get(id(optimizer), (optimizer, []))[1]
        groups[id(optimizer)] = optimizer, deduplicate([*earlier, *variables])
    return groups


def _iterate_attributes(model: keras.Model) -> Iterator[tuple[str, Any]]:
    """Also yields the members of lists and dicts, other than TensorFlow's own records."""
    for name, value in vars(model).items():
        yield name, value
        if isinstance(value, Mapping | list | tuple) and not name.startswith("_self_"):
            members = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from ((f"{name}_{key}", member) for key, member in members)


def _find_nets(player: Player, players: Sequence[Player], trace: StepTrace) -> list[keras.Layer]:
    """Returns the outermost layers that hold its variables, and none that only others update."""
    own = set(map(id, player.variables))
    others = {id(variable) for other in players for variable in other.variables} - own
    layers = ((call.layer, set(map(id, call.layer.weights))) for call in trace.calls)
    nets = deduplicate(layer for layer, weights in layers if weights & own and not weights & others)
    inner = {id(layer) for net in nets for layer in get_all_layers(net)[1:]}
    return [net for net in nets if id(net) not in inner]
