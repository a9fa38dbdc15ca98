"""One function for each earlier format of the saved state, which converts it to the next."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

FORMAT_VERSION = 6  # which only adds fields, with defaults, to format 5

Saved = dict[str, Any]


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This file has keras-gapctl format version {version}, but this release reads up to "
            f"version {FORMAT_VERSION}. Upgrade keras-gapctl."
        )


def migrate(saved: Saved, store: Mapping[str, Any]) -> Saved:
    """Converts `saved` to the current format. `store` has the arrays that were saved with it."""
    check_version(version := saved["format_version"])
    if version < 5 and "meter" in saved.get("arrays", ()):  # where a custom step kept its meter
        array = store[f"array_{saved['arrays'].index('meter')}"]
        saved["meter"] = json.loads(np.asarray(array).tobytes())
    for migration in (_migrate_1, _migrate_2, _migrate_3, _migrate_4)[version - 1 :]:
        migration(saved)
    return saved


def _migrate_1(saved: Saved) -> None:
    """The data's mean is measured again."""
    _drop(saved.get("meter", {}), "data_mean", "data_count")


def _migrate_2(saved: Saved) -> None:
    """Update ratios were in other units, and are measured again from the initial rate."""
    if "tracks" in saved:  # the critical-rate controller had a layout of its own
        saved["run"] = {"tracks": saved["tracks"]}
        return
    meter, records = saved["meter"], saved["run"]["controllers"]
    losses = meter.pop("generator_losses"), meter.pop("discriminator_losses")
    meter["losses"] = list(zip(*losses, strict=True))
    _drop(meter, "sketched_at", "sketches", "moves")
    _drop(records.get("health", {}).get("fields", {}), "generator_norm", "discriminator_norm")
    if records.get("law", {}).get("type") == "BudgetState":
        kept = {k: records["law"]["fields"][k] for k in ("blocks", "variance", "lead", "regret")}
        records["law"] = {"type": "GapState", "fields": kept}
        _drop(records, "optimizers")


def _migrate_3(saved: Saved) -> None:
    """The critical-rate law's measurements were in other units, and are taken again."""
    for fields in saved["run"].get("tracks", {}).values():
        fields.update(update=0.0, gradient=0.0, health=(), own_rate=fields["base_rate"])
        if fields["law_name"] == "MarginState":
            fields.update(law_name="", law=())


def _migrate_4(saved: Saved) -> None:
    """Fields have new names. The chosen rates are in the optimizers, and count as the user's."""
    run, meter = saved["run"], saved.get("meter", {})
    run["limiters"], run["meter"] = run.pop("tracks", {}), meter
    for fields in run["limiters"].values():
        _rename(fields, step="iteration", pace="iterations_per_step", own_rate="requested_rate")
        _rename(fields, held_from="limited_from", lost_steps="discarded_steps")
        _rename(fields, calm_steps="stable_steps", updates_to_sighting="updates_to_observation")
    _drop(meter, "before_last_step", "taken")
    _rename(meter, strides="probe_step_sizes", blocks="interval_count")
    _rename(meter, span="interval_multiplier", unsettled_at="disturbed_at")
    _rename(meter.get("data", {}), block_sum="interval_sum", block_count="interval_count")
    if step := meter.get("step"):
        meter["interval_steps"] = len(meter["losses"])
        meter["updated_at"] = {"generator": step, "discriminator": step}
    records = run.get("controllers", {})
    _rename(records, orders="pending", setbacks="rollbacks")
    for record in records.values():
        record["type"], names = _RECORDS_4.get(record["type"], (record["type"], {}))
        _rename(record["fields"], **names)
    _drop(records.get("pending", {}).get("fields", {}), "superseded")


_RECORDS_4: dict[str, tuple[str, dict[str, str]]] = {
    "_Orders": ("PendingUpdate", {"softening": "weight_decay", "ticked_at": "applied_at"}),
    "_Setbacks": ("RollbackCount", {}),
    "_Optimizers": ("OptimizerTypes", {"kinds": "names"}),
    "_Strength": (
        "StrengthState",
        {"in_force": "current", "wanted": "pending", "ticked_at": "applied_at"},
    ),
    "HealthState": ("HealthState", {"blocks": "interval_count", "lead": "advantage"}),
    "BaselineState": ("BaselineState", {"blocks": "interval_count"}),
    "PlainState": ("PlainState", {"falling_blocks": "falling_intervals"}),
    "GapState": (
        "GapState",
        {
            "blocks": "interval_count",
            "lead": "advantage",
            "surprise": "discriminator_regret",
            "came_trained": "is_pretrained",
            "mobilities": "unit_ratios",
        },
    ),
}


def _rename(fields: Saved, **names: str) -> None:
    fields.update({new: fields.pop(old) for old, new in names.items() if old in fields})


def _drop(fields: Saved, *names: str) -> None:
    for name in names:
        fields.pop(name, None)
