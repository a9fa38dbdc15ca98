"""Each player's regret: what a few steps of best response gain on data they were not fitted to."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.games.evaluator import KeyedBatch, LossEvaluator
from keras_gapctl.games.net import Net
from keras_gapctl.utils.validation import check_count, check_range

_GROWTH_FACTOR, _BACKOFF_FACTOR = 1.5, 0.3
_MIN_STEP_SIZE = 1e-3
_PERTURBATION = 1e-4  # of the trust region: well above rounding, and too small to bias the payoff


@dataclass(frozen=True)
class Probe:
    """How the saddle gap is measured.

    Args:
        every: M, the training steps in a measurement interval, at whose end the gap is measured.
        steps: K, the best-response steps of each player. Each costs over a training step. One is
            enough to find the right step length, which is carried from one interval to the next.
        radius: The trust region, as a share of each weight's own norm. A player whose game gives
            it bounds may cross its whole box instead.
        discount: ρ of the logged `discounted_gap`, which remembers about 1 / (1 - ρ) intervals.
        stretch: How many times longer an interval may become. It grows by M after every 20 M
            steps without a shift in the data, a rollback or a discriminator weight decay.
    """

    every: int = 20
    steps: int = 1
    radius: float = 0.02
    discount: float = 0.9
    stretch: int = 1

    def __post_init__(self) -> None:
        check_count("every", self.every)
        check_count("steps", self.steps)
        check_count("stretch", self.stretch)
        check_range("radius", self.radius, 0)
        check_range("discount", self.discount, 0, 1, "[)")


DEFAULT_PROBE = Probe(stretch=3)


class Response(NamedTuple):
    regret: Tensor
    fitted_gain: Tensor
    step_size: Tensor
    """The step length to start from next time, as a share of the longest allowed."""
    weight_norm: Tensor


class Baseline(NamedTuple):
    """The payoff on both batches, each player's gradient on the first, and its weights' norms."""

    on_fit: Tensor
    on_score: Tensor
    gradients: dict[Net, list[Tensor]]
    norms: dict[Net, list[Tensor]]


def compute_baseline(
    evaluator: LossEvaluator, probe: Probe, fit: KeyedBatch, score: KeyedBatch
) -> Baseline:
    """What both players' responses share. One backward pass serves the two.

    It is taken just beside the live weights. At a stationary point that is no equilibrium, the
    gradient at the weights themselves is zero, and would lead nowhere.
    """
    count = len(evaluator.generator.variables)

    def split_by_net(parts: list[Tensor]) -> dict[Net, list[Tensor]]:
        return {evaluator.generator: parts[:count], evaluator.discriminator: parts[count:]}

    weights = [weight for net in evaluator.nets for weight in net.read_weights()]
    norms = [size for net in evaluator.nets for size in _compute_scales(net.read_weights())]
    on_fit, _, gradients = backend.value_and_grad(
        lambda weights: (evaluator.compute_payoff(fit, split_by_net(weights)), None),
        [
            _perturb(w, _PERTURBATION * probe.radius * n)
            for w, n in zip(weights, norms, strict=True)
        ],
    )
    return Baseline(
        on_fit, evaluator.compute_payoff(score, {}), split_by_net(gradients), split_by_net(norms)
    )


def compute_best_response(
    evaluator: LossEvaluator,
    net: Net,
    probe: Probe,
    fit: KeyedBatch,
    score: KeyedBatch,
    baseline: Baseline,
    step_size: Tensor,
) -> Response:
    """Improve one player on `fit`, holding the other still, and measure the gain on `score`.

    The steps are unrolled and branch-free: some CPU convolutions are slow in XLA's control flow.
    """
    step_size = ops.cast(step_size, baseline.on_fit.dtype)
    sign = 1.0 if net is evaluator.discriminator else -1.0

    def payoff(weights: list[Tensor]) -> tuple[Tensor, None]:
        return evaluator.compute_payoff(fit, {net: weights}), None

    def compute_max_factors(gradient: list[Tensor]) -> list[Tensor]:
        """Returns each gradient's factor for the longest allowed step."""
        if net.bounds:
            size = sum(math.prod(part.shape) for part in gradient)
            return [
                (net.bounds[1] - net.bounds[0]) * math.sqrt(size) / _compute_norm(gradient)
            ] * len(gradient)
        pairs = zip(baseline.norms[net], gradient, strict=True)
        return [probe.radius / probe.steps * size / _compute_norm([part]) for size, part in pairs]

    weights = net.read_weights()
    weight_norm = _compute_norm(weights)
    best, gradient = baseline.on_fit, baseline.gradients[net]
    for step in range(1, probe.steps + 1):
        parts = zip(weights, compute_max_factors(gradient), gradient, strict=True)
        trial = net.project([w + sign * step_size * factor * g for w, factor, g in parts])
        if step < probe.steps:
            result, _, trial_gradient = backend.value_and_grad(payoff, trial)
        else:
            result, trial_gradient = payoff(trial)[0], gradient
        # A tie counts as a success, so a player resting against its bounds keeps its step size.
        is_better = sign * result >= sign * best
        best = ops.where(is_better, result, best)
        weights, gradient = (
            _select(is_better, trial, weights),
            _select(is_better, trial_gradient, gradient),
        )
        step_size = ops.minimum(
            ops.where(is_better, step_size * _GROWTH_FACTOR, step_size * _BACKOFF_FACTOR), 1.0
        )

    if probe.steps == 1:  # choosing between two numbers saves a pass over the weights
        after = ops.where(
            is_better, evaluator.compute_payoff(score, {net: trial}), baseline.on_score
        )
    else:
        after = evaluator.compute_payoff(score, {net: weights})
    regret = sign * (after - baseline.on_score)
    # Not moving is always an option, so regret is never negative.
    gains = ops.maximum(regret, 0.0), sign * (best - baseline.on_fit)
    return Response(*gains, ops.maximum(step_size, _MIN_STEP_SIZE), weight_norm)


def _compute_norm(parts: list[Tensor]) -> Tensor:
    return ops.maximum(ops.sqrt(sum(ops.sum(ops.square(part)) for part in parts)), 1e-18)


def _compute_scales(weights: list[Tensor]) -> list[Tensor]:
    """The norm that each weight's moves are measured against; 1 where it has no scale to go by."""
    norms = [ops.sqrt(ops.sum(ops.square(weight))) for weight in weights]
    if all(len(weight.shape) < 2 for weight in weights):
        return [ops.maximum(norm, 1.0) for norm in norms]
    pairs = zip(weights, norms, strict=True)
    return [ops.where(norm == 0, 1.0, norm) if len(w.shape) > 1 else norm for w, norm in pairs]


def _perturb(weight: Tensor, length: Tensor) -> Tensor:
    """Moved by `length`. A product of signs for each axis costs less than a draw for each entry."""
    shape = tuple(weight.shape)
    offset = length / math.sqrt(math.prod(shape))
    for axis, size in enumerate(shape):
        signs = np.random.default_rng(axis).choice(np.array([-1, 1], np.int8), size)
        signs = signs.reshape(-1, *(1 for _ in shape[axis + 1 :]))
        offset = offset * ops.cast(signs, weight.dtype)
    return weight + offset


def _select(condition: Tensor, if_true: list[Tensor], if_false: list[Tensor]) -> list[Tensor]:
    return [ops.where(condition, this, that) for this, that in zip(if_true, if_false, strict=True)]
