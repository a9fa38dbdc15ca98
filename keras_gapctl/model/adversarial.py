"""`AdversarialModel`: two players and a game behind the usual Keras methods."""

import random
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import keras
import numpy as np

from keras_gapctl import backend, games
from keras_gapctl.backend import Tensor
from keras_gapctl.compat.models import deduplicate, get_all_layers
from keras_gapctl.control.average import WeightAverage
from keras_gapctl.control.saddle import get_verdict
from keras_gapctl.control.state import RunState
from keras_gapctl.games.augment import is_adaptive_augmentation
from keras_gapctl.games.data import as_batch
from keras_gapctl.games.evaluator import create_replica_batch
from keras_gapctl.games.net import Net
from keras_gapctl.measurement.meter import IntervalMeter
from keras_gapctl.measurement.probe import DEFAULT_PROBE, Probe
from keras_gapctl.model import evaluation, fit_loop, sampling
from keras_gapctl.model.data_adapters import DataAdapter, create_data_adapter, split_validation
from keras_gapctl.model.export import export_generator
from keras_gapctl.model.keras_callbacks import StepCount
from keras_gapctl.model.saving import SerializableGame
from keras_gapctl.model.trainer import Trainer
from keras_gapctl.model.updates import UPDATES, update_player
from keras_gapctl.optimizers.access import unwrap
from keras_gapctl.utils.validation import check_count

Logs = dict[str, float]


@keras.saving.register_keras_serializable("gapctl")
class AdversarialModel(SerializableGame):
    """Trains a generator against a discriminator, and measures their saddle gap as it goes.

    Args:
        generator: A Keras model, or a list or dict of them. It minimises the payoff.
        discriminator: The same. In a GAN it returns logits or ends in a sigmoid.
        game: A name in `gapctl.games.BY_NAME`, or a `gapctl.Game`. "auto" is the non-saturating
            game, unless the first data is a table with one-hot columns: see docs/games.md.
        probe: How the gap is measured; None for not at all.
        discriminator_steps: Discriminator updates per step, on its batch with fresh noise.
        update: "alternating", or "extragradient" at twice the cost.
        seed: Seeds noise, dropout and shuffling. By default it follows `set_random_seed`.
    """

    def __init__(
        self,
        generator: Any,
        discriminator: Any,
        game: str | games.Game = "auto",
        probe: Probe | None = DEFAULT_PROBE,
        discriminator_steps: int = 1,
        update: str = "alternating",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_count("discriminator_steps", discriminator_steps)
        if update not in UPDATES:
            raise ValueError(f"`update` must be one of {list(UPDATES)}. Received: {update!r}.")
        if not isinstance(probe, Probe | None):
            raise TypeError(f"`probe` must be `gapctl.Probe(...)` or None. Received: {probe!r}.")
        seed = random.getrandbits(31) if seed is None else seed
        check_count("seed", seed, 0)
        self.awaits_game = game == "auto"
        self.game = games.NonSaturating() if self.awaits_game else games.get(game)
        self.probe = probe
        if is_adaptive_augmentation(self.game.augment) and not (
            probe and isinstance(self.game, games.GanGame)
        ):
            raise ValueError("An adaptive `augment` needs a GAN game and a `probe`.")
        self.meter = IntervalMeter(generator, discriminator, self.game, probe or Probe())
        self.trainer = Trainer(self, self.meter)
        self.generator, self.discriminator = generator, discriminator
        self.game_nets = self.game.frozen_nets
        self.discriminator_steps, self.update = discriminator_steps, update
        self.run_state = RunState(int(seed), meter=self.meter.state)
        self.noise_counter = self.add_weight(
            (), "zeros", backend.SEED_DTYPE, trainable=False, name="noise_counter"
        )
        # Scrambled, or the noise of seed n + 1 would be that of seed n, one step later.
        self.noise_counter.assign(int(np.random.default_rng(seed).integers(2**30)))
        self.adapter: DataAdapter | None = None
        if self.meter.evaluator.generator.built:
            self.build()

    def build(self, input_shape: Any = None) -> None:
        generators = self.meter.evaluator.generator.models
        self.average = WeightAverage(
            deduplicate(w for model in generators for w in model.weights),
            self.run_state,
            self.meter.probe.every,
        )

    def compile(
        self,
        generator_optimizer: Any = None,
        discriminator_optimizer: Any = None,
        jit_compile: bool | Literal["auto"] = "auto",
        steps_per_execution: int | Literal["auto"] = "auto",
        run_eagerly: bool = False,
        cpu_kernels: bool = True,
    ) -> None:
        """Configures the optimizers and how steps are run.

        Args:
            generator_optimizer, discriminator_optimizer: Each defaults to `Adam(2e-4, beta_1=0)`.
            jit_compile: "auto" uses XLA wherever Keras and the nets allow it.
            steps_per_execution: "auto" is 20, or 1 if a callback has batch hooks.
            cpu_kernels: Whether XLA on a CPU uses this package's kernels instead of Keras'.
        """
        configured = generator_optimizer, discriminator_optimizer
        with backend.strategy_scope(self.meter.compiler.strategy):
            optimizers = list(map(_create_optimizer, self.meter.evaluator.nets, configured))
        if unwrap(optimizers[0]) is unwrap(optimizers[1]):
            raise ValueError(
                "One optimizer was given to both players, so they would share a rate and a step "
                "count. Create one for each."
            )
        self.steps_per_execution_is_auto = steps_per_execution == "auto"
        execution = 1 if self.steps_per_execution_is_auto else steps_per_execution
        check_count("steps_per_execution", execution)
        # Without None, Keras would add an unused optimizer, whose rate TensorBoard would log.
        super().compile(
            None, run_eagerly=run_eagerly, steps_per_execution=execution, jit_compile=jit_compile
        )
        self.generator_optimizer, self.discriminator_optimizer = optimizers
        self.optimizer = StepCount(lambda: self.run_state.step)
        compiler = self.meter.compiler
        compiler.eager, compiler.cpu_kernels = run_eagerly, cpu_kernels
        compiler.jit = "auto" if jit_compile == "auto" else self.jit_compile
        compiler.clear()
        self.trainer.discard_runner()
        self.trainer.build_optimizers()

    @property
    def step_count(self) -> int:
        """The number of training steps over all fits."""
        return self.run_state.step

    def get_verdict(self) -> str:
        """Returns the one-line verdict on the run so far, from its saved state."""
        return get_verdict(self.run_state)

    def call(self, inputs: Any, training: bool = False) -> Any:
        """With several generators, `inputs` has a part for each, in the same list or dict."""
        generators = self.meter.evaluator.generator.structure
        if isinstance(generators, keras.Model):
            return generators(inputs, training=training)
        if isinstance(generators, Mapping):
            return {name: net(inputs[name], training=training) for name, net in generators.items()}
        return [net(x, training=training) for net, x in zip(generators, inputs, strict=True)]

    def train_step(self, data: Any) -> dict[str, Tensor]:
        """Updates both players on one batch, `(x,)` or `(x, y)`, and returns their losses."""
        evaluator, counter = self.meter.evaluator, backend.read_variable(self.noise_counter)
        interceptors = self.trainer.get_interceptors(data)
        for extra in range(1, self.discriminator_steps):
            batch = create_replica_batch(data, counter, f"extra {extra}")
            update_player(evaluator, evaluator.discriminator, interceptors, batch)
        logs = UPDATES[self.update](
            evaluator, interceptors, create_replica_batch(data, counter, "train")
        )
        self.noise_counter.assign(counter + 1)
        return logs[evaluator.discriminator] | logs[evaluator.generator]

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: None = None,
        sample_weight: None = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
    ) -> keras.callbacks.History:
        """Takes and returns what `keras.Model.fit` does, except weights. Finite data repeats."""
        self._check_compiled()
        _reject_weights(class_weight, sample_weight)
        if validation_split and validation_data is None:
            (x, y), validation_data = split_validation(x, y, validation_split)
        adapter = create_data_adapter(x, y, batch_size, shuffle, self.run_state.seed)
        self.trainer.resolve_game(adapter.sample_batch)
        steps = fit_loop.get_epoch_length(adapter, steps_per_epoch, "steps_per_epoch")
        callbacks = fit_loop.create_callback_list(
            self, callbacks, verbose, True, epochs=epochs, steps=steps
        )

        def create_validation_adapter() -> tuple[DataAdapter, int | None]:
            val_x, val_y, weights = keras.utils.unpack_x_y_sample_weight(validation_data)
            _reject_weights(weights)
            size = validation_batch_size or batch_size
            data = create_data_adapter(val_x, val_y, size, False, 0)
            return data, fit_loop.get_epoch_length(data, validation_steps, "validation_steps")

        def validate(epoch: int) -> Logs:
            is_list = isinstance(validation_freq, list)
            is_due = epoch + 1 in validation_freq if is_list else (epoch + 1) % validation_freq == 0
            if validation_data is None or not is_due:
                return {}
            validation_adapter, length = create_validation_adapter()
            with self.averaged():
                logs = evaluation.evaluate(self, validation_adapter, callbacks, length)
            return {f"val_{name}": value for name, value in logs.items()}

        if validation_data is not None:
            self.trainer.prepare(create_validation_adapter()[0].example)
        try:
            fit_loop.fit(self, adapter, callbacks, range(initial_epoch, epochs), steps, validate)
        except BaseException:
            with suppress(Exception):  # an interrupted run ends with the averaged weights
                self.swap_in_average()
            raise
        finally:
            self.adapter = None
        return self.history

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: None = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
    ) -> Logs | list[float]:
        """Returns the two players' losses on `x`, generator first, then any terms and metrics."""
        self._check_compiled()
        _reject_weights(sample_weight)
        adapter = create_data_adapter(x, y, batch_size, False, 0)
        self.trainer.resolve_game(adapter.sample_batch)
        steps = fit_loop.get_epoch_length(adapter, steps, "steps")
        with backend.strategy_scope(self.meter.compiler.strategy):
            self.meter.evaluator.validate_game(adapter.example)
        callbacks = fit_loop.create_callback_list(
            self, callbacks, verbose, False, epochs=1, steps=steps
        )
        with self.averaged():
            logs = evaluation.evaluate(self, adapter, callbacks, steps)
        return logs if return_dict else list(logs.values())

    def train_on_batch(
        self, x: Any, y: Any = None, *, return_dict: bool = False
    ) -> Logs | list[float]:
        self._check_compiled()
        batch = as_batch((x, y))
        if self.meter.batch is None:
            self.trainer.resolve_game(lambda: batch)
            self.trainer.prepare(batch)
        (session := self.trainer.open_session([], 1)).train([batch])
        row = session.get_means()
        return row if return_dict else list(row.values())

    def test_on_batch(
        self, x: Any, y: Any = None, *, return_dict: bool = False
    ) -> Logs | list[float]:
        size = len(keras.tree.flatten(x)[0])
        return self.evaluate(x, y, size, verbose=0, return_dict=return_dict)

    def make_train_function(self, force: bool = False) -> None:
        if force:
            self.meter.compiler.clear()

    def generate(self, count: int, conditions: Any = None, seed: int = 0, net: Any = None) -> Any:
        """Samples from the averaged generator.

        Args:
            count: The number of samples.
            conditions: A row per sample: an array for the last input, or a dict by input name.
            seed: The same seed gives the same samples.
            net: The index or name of one of several generators.

        Returns:
            A NumPy array with `count` rows, or a nest of them for several outputs.
        """
        with self.averaged():
            return sampling.generate(self.meter, count, conditions, seed, net)

    def export(
        self, filepath: Any, format: str = "tf_saved_model", *, net: Any = None, **kwargs: Any
    ) -> None:
        """Calls `export_generator` on the averaged generator. `net` selects one of several."""
        generator = self.meter.evaluator.generator.get_model(net)
        with self.averaged():
            export_generator(generator, filepath, format, **kwargs)

    def _check_compiled(self) -> None:
        if not self.compiled:
            raise ValueError("Call `compile()` before training or evaluating the model.")


def _create_optimizer(player: Net, configured: Any) -> keras.optimizers.Optimizer:
    optimizer = (
        keras.optimizers.Adam(2e-4, 0.0) if configured is None else keras.optimizers.get(configured)
    )
    is_float16 = any(
        layer.compute_dtype == "float16" for m in player.models for layer in get_all_layers(m)
    )
    if is_float16 and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return keras.optimizers.LossScaleOptimizer(optimizer)
    return optimizer


def _reject_weights(*weights: Any) -> None:
    if any(weight is not None for weight in weights):
        raise ValueError("A game takes no sample or class weights. Resample the data instead.")
