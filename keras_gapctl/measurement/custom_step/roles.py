"""Assigns each player of a custom `train_step` to the generator's or the discriminator's side."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras

from keras_gapctl.compat import tracing
from keras_gapctl.laws.saddle.records import ROLES
from keras_gapctl.measurement.custom_step.trace import LayerCall, StepTrace
from keras_gapctl.optimizers.players import Player, get_exclusive_ids

Side = list[Player]


def assign_roles(
    players: list[Player], trace: StepTrace, declared: Mapping[str, Any] | None
) -> list[Side]:
    """Returns the generators and the discriminators. Without `declared`, the data flow decides."""
    if netless := [player.name for player in players if not player.nets]:
        raise ValueError(
            f"`{netless[0]}` trains no whole Keras layer of its own. Give each optimizer the "
            "weights of separate layers or models."
        )
    groups: dict[int, Side] = {}
    for player in players:  # optimizers that minimize one loss are on one side
        groups.setdefault(id(get_losses(player, players, trace)[0]), []).append(player)
    if declared:
        sides = _find_declared(players, declared)
    else:
        sides = _infer(players, list(groups.values()), trace) if len(groups) > 1 else []
    is_split = any(
        len({player in sides[0] for player in group}) > 1 for group in groups.values() if sides
    )
    if not sides or is_split or id(None) in groups:
        raise ValueError(
            "SaddleGapController needs each side to minimize a loss of its own, with gradients "
            f"from {tracing.GRADIENT_CALL}. In a zero-sum game, give one side `-loss`."
        )
    for role, side in zip(ROLES, sides, strict=True):
        for player in side:
            player.role = role
    return sides


def get_losses(player: Player, players: Sequence[Player], trace: StepTrace) -> list[Any]:
    """Returns the loss of each of its updates, or None where none was differentiated."""
    own = get_exclusive_ids(player, players)
    return [
        next((target for target, sources in reversed(update.gradients) if sources & own), None)
        for update in trace.updates
        if update.optimizer is player.optimizer
    ]


def get_net_ids(side: Sequence[Player], players: Sequence[Player]) -> set[int]:
    """Returns the `id`s of the nets that no player outside `side` trains."""
    shared = {id(net) for other in players if other not in side for net in other.nets}
    return {id(net) for player in side for net in player.nets} - shared


def get_calls(net_ids: Collection[int], trace: StepTrace) -> list[LayerCall]:
    return [call for call in trace.calls if id(call.layer) in net_ids]


def has_scores(call: LayerCall) -> list[bool]:
    """Returns, for each output, whether it is one number for each sample or patch."""
    return [len(output.shape) < 2 or output.shape[-1] == 1 for output in call.outputs]


def _infer(players: list[Player], groups: list[Side], trace: StepTrace) -> list[Side]:
    """A discriminator scores another player's output, and no player takes its own."""

    def get_group_calls(group: Side) -> list[LayerCall]:
        return get_calls(get_net_ids(group, players), trace)

    def feeds(source: Side, target: Side) -> bool:
        origins = trace.get_origins([call.inputs for call in get_group_calls(target)])
        return source is not target and bool(origins & get_net_ids(source, players))

    sources = [group for group in groups if any(feeds(group, other) for other in groups)]
    sinks = [group for group in groups if group not in sources]
    generators = [player for player in players if any(player in group for group in sources)]

    def is_generated(tensors: Any) -> bool:
        return bool(trace.get_origins(tensors) & get_net_ids(generators, players))

    def is_discriminator(group: Side) -> bool:
        if not any(feeds(source, group) for source in sources):
            return False
        # Among several heads, one that never sees real samples may be trained on a task.
        calls, joins = get_group_calls(group), trace.joins
        sees_real = not all(is_generated(call.inputs) for call in calls)
        sees_real |= any(
            is_generated(a) != is_generated(b) and a.shape[1:] == b.shape[1:] for a, b, _ in joins
        )
        return any(has_scores(calls[-1])) and (sees_real or len(sinks) == 1)

    if not (sources and sinks and all(map(is_discriminator, sinks))):
        raise ValueError(f"Cannot tell the generator from the discriminator. {_advise(players)}")
    return [generators, [player for player in players if player not in generators]]


def _find_declared(players: list[Player], declared: Mapping[str, Any]) -> list[Side]:
    def find(given: Any) -> Player:
        for player in players:
            if given == player.name or given is player.optimizer:
                return player
        raise ValueError(f"The step applies no optimizer {given!r}. {_advise(players)}")

    sides = [list(map(find, keras.tree.flatten(declared[role]))) for role in ROLES]
    if sorted(map(id, sides[0] + sides[1])) != sorted(map(id, players)) or not all(sides):
        raise ValueError(f"`players` must put each optimizer on one side. {_advise(players)}")
    return sides


def _advise(players: Sequence[Player]) -> str:
    *first, last = (player.name for player in players)
    return (
        "Name the optimizers of each side, in the form "
        f"`players={dict(zip(ROLES, (first, [last]), strict=True))}`."
    )
