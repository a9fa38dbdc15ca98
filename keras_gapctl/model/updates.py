"""One training step of both players."""

from collections.abc import Callable, Mapping

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.games.evaluator import Gradient, KeyedBatch, LossEvaluator, Weights
from keras_gapctl.games.net import Net
from keras_gapctl.optimizers.access import get_optimizer_variables
from keras_gapctl.optimizers.interceptor import UpdateInterceptor

Logs = dict[str, Tensor]
Interceptors = Mapping[Net, UpdateInterceptor]


def update_player(
    evaluator: LossEvaluator, net: Net, interceptors: Interceptors, batch: KeyedBatch
) -> Logs:
    optimizer = interceptors[net].player.optimizer
    return _apply(
        net, interceptors[net], evaluator.compute_gradient(net, batch, {}, optimizer.scale_loss)
    )


def update_alternately(
    evaluator: LossEvaluator, interceptors: Interceptors, batch: KeyedBatch
) -> dict[Net, Logs]:
    """Updates the discriminator first. Both see one noise, so XLA runs the generator once."""
    return {
        net: update_player(evaluator, net, interceptors, batch) for net in reversed(evaluator.nets)
    }


def update_with_extragradient(
    evaluator: LossEvaluator, interceptors: Interceptors, batch: KeyedBatch
) -> dict[Net, Logs]:
    """Both take a trial step, and the gradients found there update the original weights."""

    def compute_gradients(weights: Weights) -> dict[Net, Gradient]:
        scales = {net: one.player.optimizer.scale_loss for net, one in interceptors.items()}
        return {net: evaluator.compute_gradient(net, batch, weights, scales[net]) for net in scales}

    current = compute_gradients({})
    trial = compute_gradients(
        {n: n.project(_look_ahead(n, x, current[n].values)) for n, x in interceptors.items()}
    )
    return {
        n: _apply(n, x, current[n]._replace(values=trial[n].values))
        for n, x in interceptors.items()
    }


UPDATES: dict[str, Callable[[LossEvaluator, Interceptors, KeyedBatch], dict[Net, Logs]]] = {
    "alternating": update_alternately,
    "extragradient": update_with_extragradient,
}


def _apply(net: Net, interceptor: UpdateInterceptor, gradient: Gradient) -> Logs:
    for weight in net.state:
        if id(weight) in gradient.updates:
            # Otherwise each replica would keep batch statistics of its own.
            weight.assign(backend.reduce_replica_mean(gradient.updates[id(weight)]))
    backend.apply_gradients(interceptor.player.optimizer, gradient.values, net.variables)
    if net.bounds:
        net.assign(net.read_weights())
    return gradient.logs


def _look_ahead(net: Net, interceptor: UpdateInterceptor, gradients: list) -> list[Tensor]:
    """Returns the weights after one update, and leaves no trace of it."""
    optimizer = interceptor.player.optimizer
    variables = *net.variables, *get_optimizer_variables(optimizer), interceptor.record
    values = list(map(backend.read_variable, variables))
    backend.apply_gradients(optimizer, gradients, net.variables)
    weights = net.read_weights()
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    return weights
