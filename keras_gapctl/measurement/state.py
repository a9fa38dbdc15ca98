"""What an `IntervalMeter` saves with the model."""

from dataclasses import dataclass, field

from keras_gapctl.measurement.shift import ShiftState


@dataclass
class MeterState:
    """Plain numbers.

    Attributes:
        interval_steps: The steps of the current interval so far.
        interval_multiplier: The length of that interval, in units of `probe.every`.
        losses: Both sides' losses, for each of its steps whose results have been fetched.
        update_norms: By player, each variable's latest ‖Δθ‖ in it, per unit of learning rate.
        updated_at: By role, the last step that updated that side.
        probe_step_sizes: Where each side's next probe starts its search for a step size.
        gradient_agreement, supervised_loss: A custom step's latest, as in a `Reading`.
        shifted_at: The step of the last shift in the data.
        disturbed_at: The step of the last shift, rollback, weight decay or restart of the law.
    """

    step: int = 0
    interval_steps: int = 0
    interval_multiplier: int = 1
    interval_count: int = 0
    losses: list[list[float]] = field(default_factory=list)
    update_norms: dict[str, list[float]] = field(default_factory=dict)
    updated_at: dict[str, int] = field(default_factory=dict)
    probe_step_sizes: list[float] = field(default_factory=lambda: [1.0, 1.0])
    gradient_agreement: float | None = None
    supervised_loss: float | None = None
    gap: float | None = None
    discounted_gap: float = 0.0
    data: ShiftState = field(default_factory=ShiftState)
    shifted_at: int = 0
    disturbed_at: int = 0
    batch_size: int = 0
