"""`CriticalRateController`: follows a learning-rate schedule wherever that is safe."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from keras_gapctl import backend
from keras_gapctl.callbacks.controller import Controller
from keras_gapctl.callbacks.saddle_gap import SaddleGapController
from keras_gapctl.control.critical.control import CriticalControl
from keras_gapctl.control.critical.limiter import RateLimiter
from keras_gapctl.control.critical.rollouts import Rollouts
from keras_gapctl.control.keras_runner import KerasRunner
from keras_gapctl.control.recovery import Recovery, get_float_variables
from keras_gapctl.control.session import Session
from keras_gapctl.control.storage import get_cached
from keras_gapctl.laws import FollowSchedule, MeasuredMargin, RateLaw, SaddleNodeRule
from keras_gapctl.laws.critical.horizon import build_auto_schedule
from keras_gapctl.laws.critical.records import RateDecision, StepReading
from keras_gapctl.measurement.custom_step.players import get_optimizers
from keras_gapctl.measurement.updates import UpdateMeter
from keras_gapctl.observables import Observable, RitzValue, StateNorm, Subject
from keras_gapctl.optimizers.access import check_controllable, get_iteration
from keras_gapctl.optimizers.interceptor import UpdateInterceptor
from keras_gapctl.optimizers.players import Player
from keras_gapctl.optimizers.schedules import ScheduleCache
from keras_gapctl.utils.validation import check_count, check_range, choose

_LAWS = {"margin": MeasuredMargin(), "plain": SaddleNodeRule(), "follow": FollowSchedule()}
_OBSERVABLES = {"projection": None, "ritz": RitzValue(), "state_norm": StateNorm()}


class CriticalRateController(Controller):
    """Holds any Keras model's learning rate below the point where training turns unstable.

        model.compile(keras.optimizers.SGD(), "mse")
        model.fit(x, y, callbacks=[gapctl.CriticalRateController(schedule)])

    The optimizer's `learning_rate` is never changed; the applied rate is in the logs. The
    controller's state lives in the model and is saved with it.

    Args:
        schedule: A `LearningRateSchedule`, a function of the step, or a number. By default, the
            optimizer's own rate or schedule. With "auto", the law chooses the peak of a cosine
            decay over the `fit`.
        law: "margin", "plain", "follow", or a law object such as `laws.SaddleNodeRule(gamma=2)`.
        observable: "projection", "ritz", "state_norm", or an object from `gapctl.observables`.
        calibration: `gapctl.Rollouts()` adjusts the slope limit by trial runs.
        player: For an `AdversarialModel`, "generator" or "discriminator". For a `train_step`
            with several optimizers, the name of one's attribute. By default, all are controlled.
        recover: Whether to return to a healthy snapshot when a step blows up.
        max_failures: Failures in a row after which `TrainingFailed` is raised.

    Attributes:
        readings, decisions: The latest of each, for every optimizer under control.
    """

    def __init__(
        self,
        schedule: Callable[[Any], Any] | float | str | None = None,
        *,
        law: str | RateLaw = "margin",
        observable: str | Observable = "projection",
        calibration: Rollouts | None = None,
        player: str | None = None,
        recover: bool = True,
        max_failures: int = 5,
    ) -> None:
        super().__init__()
        if not (callable(schedule) or schedule in (None, "auto")):
            check_range("schedule", schedule, 0)
        if not isinstance(calibration, Rollouts | None):
            raise TypeError(
                f"`calibration` must be `gapctl.Rollouts()`. Received: {calibration!r}."
            )
        check_count("max_failures", max_failures)
        self.law = choose("law", law, _LAWS, "decide")
        self.observable = choose("observable", observable, _OBSERVABLES, "watch")
        if schedule == "auto" and not isinstance(self.law, MeasuredMargin):
            raise ValueError('`schedule="auto"` needs the default law. Remove `law`.')
        self.calibration, self.player = calibration, player
        self.recover, self.max_failures = recover, max_failures
        self.schedule = schedule
        self._control: CriticalControl | None = None

    @property
    def readings(self) -> list[StepReading | None]:
        return [limiter.reading for limiter in self._control.limiters] if self._control else []

    @property
    def decisions(self) -> list[RateDecision]:
        return [limiter.decision for limiter in self._control.limiters] if self._control else []

    def on_train_begin(self, logs: dict | None = None) -> None:
        model, self._control = self.model, None
        with backend.strategy_scope(getattr(model, "distribute_strategy", None)):
            if backend.get_replica_count() > 1 and (self.calibration or self.observable):
                raise ValueError("On several replicas, leave out `observable` and `calibration`.")
        if not model.compiled or not (model.optimizer or get_optimizers(model)):
            raise ValueError("CriticalRateController needs `model.compile(optimizer=...)`.")
        super().on_train_begin(logs)

    def on_train_end(self, logs: dict | None = None) -> None:
        if self._control:
            self._control.recovery = None  # frees the snapshot

    def _can_loop(self) -> bool:
        return bool(self._control and not self._control.needs_batches)

    def _attach(self, session: Session, callbacks: Sequence[Any], batch: Any) -> None:
        runner, state, others = session.runner, session.state, []
        proposers = [
            callback for callback in callbacks if isinstance(callback, SaddleGapController)
        ]
        momentum_limit = proposers[0].momentum_limit if proposers else None
        recovers = self.recover and not any(proposer.recover for proposer in proposers)
        interceptors, limiters = self._select_interceptors(session), []
        schedule = self._create_schedule(session, interceptors[0].player)
        for interceptor in interceptors:
            meter = UpdateMeter(interceptor, momentum_limit)
            settings = state.limiters, self.law, schedule, bool(proposers), recovers
            limiter = RateLimiter(interceptor, meter, *settings)
            if self.observable:
                limiter.watcher = self._get_watcher(session, interceptor.player)
                limiter.observation_period = self.observable.every
            limiters.append(limiter)
        if isinstance(runner, KerasRunner):
            others = get_float_variables(self._trained.weights)
            if len(runner.players) == 1:  # it may have been trained without a controller since
                state.step = get_iteration(runner.players[0].optimizer)
        recovery = (
            Recovery(runner.players, runner.compiler, self.max_failures, state.step, others)
            if recovers
            else None
        )
        self._control = CriticalControl(session, limiters, recovery, self.calibration)
        self._control.should_warn = self.schedule != "auto"  # whose rate is always limited
        session.monitors.insert(0, self._control)

    def _create_schedule(self, session: Session, player: Player) -> ScheduleCache | None:
        if self.schedule == "auto":
            steps, state = self.params.get("steps"), session.state
            elapsed = (self._new_epoch or state.epoch) * (steps or 0) + state.step_in_epoch
            first_step = max(get_iteration(player.optimizer) - elapsed, 0)
            return ScheduleCache(build_auto_schedule(first_step, steps, self.params["epochs"]))
        if callable(self.schedule):
            return ScheduleCache(self.schedule)
        return None if self.schedule is None else ScheduleCache(lambda step: self.schedule)

    def _select_interceptors(self, session: Session) -> list[UpdateInterceptor]:
        """Returns those to control, once the options are known to suit them."""
        runner = session.runner
        names = [player.name for player in runner.players]
        if self.player and len(names) == 1:
            raise ValueError("`player` is for a model with several optimizers. Remove it.")
        if self.player not in (None, *names):
            raise ValueError(f"`player` must be one of {names} or None. Received: {self.player!r}.")
        if self.calibration and len(names) > 1:
            raise ValueError("Rollouts need a model with one loss. Remove `calibration`.")
        if self.observable and len(names) > 1 and isinstance(runner, KerasRunner):
            raise ValueError("A `train_step` with several optimizers takes no `observable`.")
        selected = [one for one in runner.interceptors if self.player in (None, one.player.name)]
        for one in selected:
            check_controllable(one.player.optimizer, runner.get_optimizer_name(one.player))
        return selected

    def _get_watcher(self, session: Session, player: Player) -> Callable:
        model, runner = self._trained, session.runner
        loss = (
            runner.compute_loss
            if isinstance(runner, KerasRunner)
            else partial(model.trainer.compute_loss, player.name)
        )
        subject = Subject(player.nets[0], player.optimizer, loss, model)
        return get_cached(
            model,
            f"watcher {player.name}",
            (runner, self.observable),
            partial(self.observable.watch, subject),
        )
