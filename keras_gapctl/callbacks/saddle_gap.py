"""`SaddleGapController`: sets both sides' learning rates from the saddle gap."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_gapctl.callbacks.controller import Controller
from keras_gapctl.compat.models import get_all_layers
from keras_gapctl.control.custom_game import CustomGame
from keras_gapctl.control.gap_monitor import GapMonitor
from keras_gapctl.control.keras_runner import KerasRunner
from keras_gapctl.control.rates import GameRates
from keras_gapctl.control.recovery import get_float_variables
from keras_gapctl.control.saddle import SaddleControl
from keras_gapctl.control.session import Session
from keras_gapctl.control.storage import get_cached, get_storage
from keras_gapctl.laws import Decision, Law, Limited, PlainRule, TravelBudget
from keras_gapctl.laws.saddle.records import ROLES
from keras_gapctl.measurement.custom_step.players import get_optimizers, has_builtin_step
from keras_gapctl.measurement.probe import DEFAULT_PROBE, Probe
from keras_gapctl.model.adversarial import AdversarialModel
from keras_gapctl.optimizers.access import check_controllable, get_optimizer_variables, unwrap
from keras_gapctl.reports import get_category
from keras_gapctl.utils.validation import check_count, choose

_LAWS = {"budget": TravelBudget(), "plain": PlainRule()}
_ONE_OPTIMIZER = (
    "SaddleGapController needs a step that applies two or more Keras optimizers, but this one has "
    "applied only one. For a model with one loss, use `CriticalRateController`. In place of a "
    "gradient-reversal layer, give the adversary its own optimizer, as "
    "examples/domain_adaptation.py does."
)


class SaddleGapController(Controller):
    """Steers both players' learning rates from the discounted saddle gap.

    It takes an `AdversarialModel`, or any model whose custom `train_step` applies two or more
    optimizers. Their own settings are never changed: a schedule's shape scales the chosen rate.
    The controller's state lives in the model and is saved with it.

    Args:
        law: "budget", "plain", or a law object such as `gapctl.laws.PlainRule(discount=0.99)`.
        min_rate, max_rate: Limits on both rates.
        total_steps: The model's step count at the end of the run. It lets the law anneal.
        keep_momentum: Whether the optimizers keep their own momentum, whatever the law allows.
        recover: Whether to return to a healthy snapshot when training breaks or collapses.
        max_failures: Failures in a row after which `TrainingFailed` is raised.
        players: For a custom step whose sides cannot be told apart: `{"generator": ...,
            "discriminator": ...}`, each an optimizer, its attribute's name, or a list of those.
        probe: For a custom step: how the gap is measured.

    Attributes:
        decision: The latest decision.
        tally: How often each kind of decision (its reason's first word) was taken in this fit.
        verdict: One line on how the last fit ended, and what to do next.
    """

    is_game = True

    def __init__(
        self,
        law: str | Law = "budget",
        *,
        min_rate: float = 1e-8,
        max_rate: float = 10.0,
        total_steps: int | None = None,
        keep_momentum: bool = False,
        recover: bool = True,
        max_failures: int = 5,
        players: Mapping[str, Any] | None = None,
        probe: Probe | None = None,
    ) -> None:
        super().__init__()
        if total_steps is not None:
            check_count("total_steps", total_steps)
        check_count("max_failures", max_failures)
        if players is not None and not (isinstance(players, Mapping) and {*players} == {*ROLES}):
            raise ValueError(f"`players` must be a dict with the keys {ROLES}. Got: {players!r}.")
        if not isinstance(probe, Probe | None):
            raise TypeError(f"`probe` must be `gapctl.Probe(...)`. Received: {probe!r}.")
        self.law = Limited(choose("law", law, _LAWS, "initial_state"), min_rate, max_rate)
        self.momentum_limit = None if keep_momentum else self.law.momentum
        self.total_steps, self.recover, self.max_failures = total_steps, recover, max_failures
        self.players, self.probe = players, probe
        self._control: SaddleControl | None = None

    @property
    def decision(self) -> Decision | None:
        return self._control.decision if self._control else None

    @property
    def tally(self) -> Counter[str]:
        return self._control.tally if self._control else Counter()

    @property
    def verdict(self) -> str:
        if self._session and not self._control:
            step = self._session.state.step
            return f"Too early to tell: after {step:,} steps, there is no game. {_ONE_OPTIMIZER}"
        return self._control.verdict if self._control else ""

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        # A GAN is never called as a whole, so Keras takes it for unbuilt and will not save it.
        if _has_custom_step(model) and type(model).build is keras.Model.build:
            model.built |= all(layer.built for layer in get_all_layers(model)[1:])

    def on_train_begin(self, logs: dict | None = None) -> None:
        model, self._control = self.model, None
        if isinstance(model, AdversarialModel):
            if model.probe is None:
                raise ValueError("SaddleGapController needs the gap. Remove `probe=None`.")
            if self.players or self.probe:
                raise ValueError(
                    "An AdversarialModel has its own `players` and `probe`. Remove them."
                )
        elif has_builtin_step(model):
            raise TypeError(
                "SaddleGapController needs an AdversarialModel or a model with its own "
                f"`train_step`, not a {type(model).__name__}. {_ONE_OPTIMIZER.partition('. ')[2]}"
            )
        super().on_train_begin(logs)
        self._game: CustomGame | None = None

    def on_train_closing(self) -> None:
        if self._control:
            self._control.finish()

    def on_train_end(self, logs: dict | None = None) -> None:
        if self._game:
            self._game.average.resume_training()
            self.on_train_closing()
            self._game.average.swap_in()
        if self.params.get("verbose"):
            print(self.verdict)
        elif get_category(self.verdict) in ("Failed", "Collapsed"):
            logging.getLogger("keras_gapctl").warning(self.verdict)

    def check_weights(self) -> None:
        """Rolls back if a weight is not finite, as at the end of an epoch."""
        if self._session and self._control:
            self._session.synchronize()
            self._control.on_epoch_end()

    def _is_stale(self) -> bool:
        return not get_storage(self._trained).is_bound  # a file has been loaded since

    def _attach(self, session: Session, callbacks: Sequence[Any], batch: Any) -> None:
        model, runner = self._trained, session.runner
        for player in runner.players:
            check_controllable(player.optimizer, runner.get_optimizer_name(player))
        if not isinstance(runner, KerasRunner):
            control = self._start(session, model.trainer.gap_monitor, model.average, "", [])
            control.augmentation = model.trainer.augmentation
            return
        # Keras skips an optimizer that is not yet built when it loads, so slots are saved here too.
        groups = {
            f"{p.name} {type(unwrap(p.optimizer)).__name__}": get_optimizer_variables(p.optimizer)
            for p in runner.players
        }
        self.set_model(model)
        self._control = self._game = None
        if len(runner.players) < 2:
            self._wait_for_players(session)
            get_storage(model).bind(groups)
            return
        analysis = runner.analysis
        assert analysis
        probe = self.probe or DEFAULT_PROBE
        key = (
            runner,
            self.players,
            probe,
            [getattr(x, "shape", ()) for x in keras.tree.flatten(batch)],
        )
        game = self._game = get_cached(
            model, "game", key, lambda: CustomGame(model, analysis, self.players, probe)
        )
        get_storage(model).bind({"average": game.average.weights} | groups)
        game.average.resume_training()
        idle = [role for role in ROLES if role not in {p.role for p in analysis.first_players}]
        reason = (
            game.meter.start(batch) or (idle and f"the {idle[0]} has not been updated yet") or ""
        )
        # A loop's average of the weights is in no model. Its scalars are metrics, best left alone.
        others = [*model.weights, *(v for v in analysis.trace.assigned if v.ndim)]
        session.monitors.append(monitor := GapMonitor(session, game.meter, []))
        self._start(session, monitor, game.average, reason, get_float_variables(others))
        session.monitors.append(game)

    def _wait_for_players(self, session: Session) -> None:
        """A step that branches in Python may apply its second optimizer later."""
        model = self._trained
        (applied,) = (player.optimizer for player in session.runner.players)
        has_other = any(x not in (applied, model.optimizer) for x in get_optimizers(model).values())
        if not (hasattr(model, "function") or (model.run_eagerly and has_other)):
            raise ValueError(_ONE_OPTIMIZER)
        text = (
            "wait: the step has applied only one optimizer so far, which runs as you configured it"
        )
        logging.getLogger("keras_gapctl").warning("Step %d: %s", session.state.step, text)
        session.report(session.state.step, text=text)

    def _start(
        self,
        session: Session,
        monitor: GapMonitor,
        average: Any,
        invalid_reason: str,
        others: Sequence,
    ) -> SaddleControl:
        rates = GameRates(session, self.momentum_limit)
        control = self._control = SaddleControl(
            session, monitor, average, self.law, rates, self.total_steps
        )
        control.start(invalid_reason, self.max_failures if self.recover else None, others)
        monitor.add_controller(control)
        session.monitors.append(control)
        return control


def _has_custom_step(model: keras.Model) -> bool:
    return not (has_builtin_step(model) or isinstance(model, AdversarialModel))
