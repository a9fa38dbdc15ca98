"""One line that says how a run ended, and what to do next."""

from keras_gapctl.laws.saddle.health import HealthState
from keras_gapctl.laws.saddle.records import ROLES

_PENALTY = "add a gradient penalty, such as R1, to the discriminator's loss"


def format_verdict(health: HealthState, step: int, rollbacks: int) -> str:
    """The word before the colon names the outcome."""
    sentences = [_format_outcome(health, step, rollbacks)]
    if health.supervised_loss is not None:
        first, last = health.first_supervised_loss, health.supervised_loss
        sentences.append(f"The supervised loss went from {first:.3g} to {last:.3g}.")
    held = [f"{n:,} steps for the {x}" for x, n in zip(ROLES, health.held_steps, strict=True) if n]
    if held:
        sentences.append(f"The rate was below yours in {' and '.join(held)}.")
    return " ".join(sentences)


def _format_outcome(health: HealthState, step: int, rollbacks: int) -> str:
    after = f"after {step:,} steps"
    if rollbacks:
        after += f" and {rollbacks} rollback{'s' * (rollbacks > 1)}"
    varied = f"the samples are {health.diversity or 0:.0%} as varied as the data"
    if not health.interval_count:
        return f"Too early to tell: {after}, nothing has been measured. Train for more steps."
    if health.is_dead and health.has_narrowed:
        return (
            f"Collapsed: {after}, {varied}. Do not use this generator; start again and {_PENALTY}."
        )
    if health.is_dead:
        return f"Untrained: {after}, {varied}. Train for more steps."
    if health.is_narrow and health.supervised_loss is not None:
        return (
            f"Narrow: {after}, {varied}. A supervised loss averages away what its input does not "
            "determine, so train for more steps or give the adversarial loss more weight."
        )
    if health.is_narrow:
        return f"Narrow: {after}, {varied}. Train for more steps, and if that stays so, {_PENALTY}."
    if health.is_lopsided:
        return (
            f"Lopsided: {after}, the discriminator tells nearly every sample from the data. "
            f"Train for more steps, and if that stays so, add data or {_PENALTY}."
        )
    if health.diversity is None:
        return f"Healthy: {after}, neither player has broken down. Train longer to refine it."
    return f"Healthy: {after}, {varied}. Look at them, and train longer if they are still rough."
