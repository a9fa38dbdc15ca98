"""What a model under control saves besides its weights, and the one encoding of it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from keras_gapctl.control import migrations
from keras_gapctl.measurement.shift import ShiftState
from keras_gapctl.measurement.state import MeterState


@dataclass
class LimiterState:
    """What the critical-rate controller saves about one optimizer.

    Attributes:
        iteration, iterations_per_step: Its step counter, and the most that one batch has added.
        base_rate, requested_rate: Its rate when control began, and its latest.
        law_name, law, health: The type of the law's state, that state, and the run's health.
        slope_scale: The outcome of calibration.
        clamp_events: Steps at less than the scheduled rate.
        update, gradient: Sketches of the last update, and of the gradients accumulated since.
        limited_from: The latest scheduled rate, if less than half of it was applied. Otherwise 0.
        plan: The `RateLimit` of each step that is left of the interval.
        discarded_steps: How many of those will be undone, because the interval has failed.
        stable_steps: Steps since control began, or since the last failure.
    """

    iteration: int = 0
    iterations_per_step: int = 1
    base_rate: float = 0.0
    requested_rate: float = 0.0
    law_name: str = ""
    law: Any = ()
    health: Any = ()
    slope_scale: float = 1.0
    clamp_events: int = 0
    rollbacks: int = 0
    update: Any = 0.0
    gradient: Any = 0.0
    limited_from: float = 0.0
    plan: list[Any] = field(default_factory=list)
    discarded_steps: int = 0
    stable_steps: int = 0
    updates_to_observation: int = 0


@dataclass
class RunState:
    """Plain numbers only.

    Attributes:
        seed: Orders the batches of arrays.
        step: Training steps over all fits.
        epoch, step_in_epoch: Where the last `fit` of an `AdversarialModel` got to.
        controllers: The named records that a rollback rewinds.
        limiters: By player.
        signatures: Those of a custom step's players, in order.
    """

    seed: int = 0
    step: int = 0
    epoch: int = 0
    step_in_epoch: int = 0
    controllers: dict[str, dict[str, Any]] = field(default_factory=dict)
    limiters: dict[str, LimiterState] = field(default_factory=dict)
    meter: MeterState = field(default_factory=MeterState)
    signatures: list[int] = field(default_factory=list)

    def get_record(self, name: str, initial: Any) -> Any:
        """Returns the `NamedTuple` saved as `name`, or `initial` if there is none."""
        saved, type_name = self.controllers.get(name), type(initial).__name__
        if not saved or (name == "law" and saved["type"] != type_name):  # the user changed laws
            return initial
        if saved["type"] != type_name or not saved["fields"].keys() <= set(initial._fields):
            raise ValueError(
                f"The saved {name!r} state is a {saved['type']} with the fields "
                f"{list(saved['fields'])}, but {type_name} has {list(initial._fields)}. Resume with "
                "the code that saved it, or rename your law's state class to start it afresh."
            )
        return initial._replace(**saved["fields"])

    def set_record(self, name: str, record: Any) -> None:
        self.controllers[name] = {"type": type(record).__name__, "fields": record._asdict()}

    def encode(self, **extras: Any) -> np.ndarray:
        saved = {"format_version": migrations.FORMAT_VERSION, "run": asdict(self), **extras}
        text = json.dumps(saved, default=lambda number: np.asarray(number).tolist())
        return np.frombuffer(text.encode(), np.uint8)

    def assign(self, other: "RunState") -> None:
        """Copies in place, since a fit that is under way holds this object and its `meter`."""
        vars(self.meter).update(vars(other.meter))
        vars(self).update(vars(other) | {"meter": self.meter})


def decode_state(store: Mapping[str, Any]) -> tuple[RunState, dict[str, Any]]:
    """Returns the state in `store["state"]` and the extras saved with it, from any format."""
    saved = migrations.migrate(json.loads(np.asarray(store["state"]).tobytes()), store)
    run, meter = saved["run"], saved["run"].get("meter", {})
    for record in run.get("controllers", {}).values():
        record["fields"] = {name: _to_tuples(value) for name, value in record["fields"].items()}
    run["limiters"] = {name: LimiterState(**fields) for name, fields in run["limiters"].items()}
    run["meter"] = MeterState(**meter | {"data": ShiftState(**meter.get("data", {}))})
    return RunState(**run), saved


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
