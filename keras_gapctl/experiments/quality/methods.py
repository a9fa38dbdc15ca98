"""The ways of setting the rates that the benchmark compares."""

import inspect
from dataclasses import dataclass
from typing import Any

from keras_gapctl import AdversarialModel, Probe
from keras_gapctl.laws import Law, PlainRule, TravelBudget
from keras_gapctl.laws.baselines import FixedRates, GapAware, LinearDecay, LossAverage

_DEFAULT_PROBE = inspect.signature(AdversarialModel).parameters["probe"].default


@dataclass(frozen=True)
class Method:
    """A law, and how it is run.

    Attributes:
        reads_gap: Whether its rates depend on the probe, whose FLOPs then count against its budget.
        is_default: Whether it runs in a default `SaddleGapController`, with rollback.
        every_step: Whether the law acts after each step.
    """

    law: Law
    update: str = "alternating"
    probe: Probe = Probe()  # noqa: RUF009
    reads_gap: bool = False
    is_default: bool = False
    every_step: bool = False


def build_controlled_method(law: Law, **options: Any) -> Method:
    return Method(law, probe=_DEFAULT_PROBE, reads_gap=True, is_default=True, **options)


FIXED = Method(FixedRates())
PLAIN = Method(PlainRule(), reads_gap=True)
DEFAULT = build_controlled_method(TravelBudget())
BASELINES = {
    "Linear decay": Method(LinearDecay()),
    "Loss-EMA control": Method(LossAverage()),
    "Gap-aware scheduler": Method(GapAware(), every_step=True),
    "Plain rule": PLAIN,
    "Extragradient": Method(FixedRates(), "extragradient"),
    "Extragradient with the controller": build_controlled_method(
        TravelBudget(), update="extragradient"
    ),
}
