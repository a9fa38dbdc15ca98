"""Learn to balance a pendulum from an expert's trajectories, with no reward.

The dynamics are differentiable, so the policy learns through its own rollouts.

    python examples/imitation.py
"""

import math

import keras
import numpy as np
from comparison import compare_rates, create_parser
from keras import layers, ops

import keras_gapctl as gapctl

HORIZON, TIME_STEP = 6, 0.25


def rollout(policy, state):
    """Rows of (angle, speed, torque), from `state` = (angle, speed). Angle 0 is upright."""
    visited = []
    for _ in range(HORIZON):
        torque = policy(state)
        visited.append(ops.concatenate([state, torque], axis=1))
        speed = state[:, 1:] + TIME_STEP * (2 * ops.sin(state[:, :1]) + 3 * torque)
        state = ops.concatenate([state[:, :1] + TIME_STEP * speed, speed], axis=1)
    return ops.stack(visited, axis=1)


def expert(state):
    return ops.tanh(-2 * state[:, :1] - state[:, 1:])


@keras.saving.register_keras_serializable("examples")
class Imitation(gapctl.Game):
    """The discriminator separates the expert's states and actions from the policy's."""

    value, ceiling = -math.log(4), 0.0

    def payoff(self, policy, discriminator, batch):
        on_expert = discriminator(batch.x)
        on_policy = discriminator(self.sample_trajectory(policy, batch))
        return -ops.mean(ops.softplus(-on_expert) + ops.softplus(on_policy))

    def generator_loss(self, policy, discriminator, batch):
        return ops.mean(ops.softplus(-discriminator(self.sample_trajectory(policy, batch))))

    def sample_trajectory(self, policy, batch):
        return rollout(policy, 2 * batch.uniform((2,), "start") - 1)


def build_model():
    policy = keras.Sequential(
        [keras.Input((2,)), layers.Dense(32, "tanh"), layers.Dense(1, "tanh")]
    )
    hidden = [layers.Dense(32, "leaky_relu") for _ in range(2)]
    discriminator = keras.Sequential([keras.Input((HORIZON, 3)), *hidden, layers.Dense(1)])
    return gapctl.AdversarialModel(policy, discriminator, Imitation())


def measure_distance(model):
    return float(ops.mean(ops.abs(rollout(model.generator, held_out) - rollout(expert, held_out))))


starts = ops.convert_to_tensor(np.random.default_rng(0).uniform(-1, 1, (2048, 2)), "float32")
demonstrations, held_out = ops.convert_to_numpy(rollout(expert, starts[:1024])), starts[1024:]
arguments = create_parser(steps=2000).parse_args()
name = "Mean distance from the expert's trajectory"
compare_rates(build_model, demonstrations, measure_distance, name, arguments)
