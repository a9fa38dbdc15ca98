"""Returns finished runs, and trains those that were requested and are missing."""

import multiprocessing
import time
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from tqdm import tqdm

from keras_gapctl.experiments.code_version import hash_sources
from keras_gapctl.experiments.quality.data import Sources
from keras_gapctl.experiments.quality.methods import FIXED, Method
from keras_gapctl.experiments.quality.runner import Result, Run
from keras_gapctl.experiments.quality.tasks import Hyperparameters, Task
from keras_gapctl.experiments.store import ANY_VERSION, Store

SEARCH_SEED = 0
_RUNS_PER_JOB = 4
_RATE_GRID = (2e-6, 6e-6, 2e-5, 6e-5, 2e-4, 6e-4, 2e-3, 6e-3, 2e-2, 6e-2, 0.2)
_DIAGONAL_MOVES, _AXIS_MOVES = [(1, 1), (-1, -1)], [(0, 1), (0, -1), (1, 0), (-1, 0)]


class Trial(Protocol):
    """A run that is trained once and cached."""

    @property
    def compilation_key(self) -> Hashable:
        """Trials with equal keys share compiled code, and so run in one process."""

    @property
    def baseline_sources(self) -> tuple[str, ...]:
        """For a baseline, the `hash_sources` patterns of its dependencies. Otherwise empty."""

    def get_settings(self) -> dict[str, Any]: ...

    def train(self, sources: Sources) -> Result: ...


@dataclass
class Study:
    """A report requests the runs that it needs, so what is trained and shown cannot differ.

    Attributes:
        seeds: The seeds of a reported figure.
        reuse_baselines: Whether a baseline from another version of the code is accepted.
        missing: The runs that were requested and are not finished.
        has_stale_results: Whether such a baseline has been returned.
    """

    store: Store
    sources: Sources
    seeds: range = range(1, 4)
    reuse_baselines: bool = False
    missing: dict[Trial, None] = field(default_factory=dict)
    has_stale_results: bool = False

    def get_results(self, runs: Iterable[Trial]) -> list[Result]:
        """Returns the results of all `runs`, or an empty list if any is missing."""
        results = {run: self._load_result(run) for run in runs}
        self.missing |= {run: None for run, result in results.items() if result is None}
        return [] if None in results.values() else list(results.values())

    def get_seed_results(
        self,
        task: Task,
        method: Method,
        start: Hyperparameters | None,
        seed_count: int = 0,
        audit: bool = False,
    ) -> list[Result]:
        seeds = range(self.seeds.start, self.seeds.start + (seed_count or len(self.seeds)))
        return self.get_results(Run(task, method, start, n, audit) for n in seeds) if start else []

    def find_best_fixed(self, task: Task) -> Hyperparameters | None:
        """Returns a local optimum over `_RATE_GRID` and β₁ on one seed; None if unfinished.

        The search starts above the task's default rates, and first moves both rates together.
        """
        rate = next(rate for rate in _RATE_GRID if rate > max(task.defaults[:2]))
        tried = [Hyperparameters(rate, rate, 0.0)]
        while results := self.get_results(Run(task, FIXED, point, SEARCH_SEED) for point in tried):
            best = min(zip(get_distances(results), tried, strict=True))[1]
            stages = (
                _get_neighbours(best, _DIAGONAL_MOVES),
                [*_get_neighbours(best, _AXIS_MOVES), best._replace(beta_1=0.5 - best.beta_1)],
            )
            untried = ([point for point in stage if point not in tried] for stage in stages)
            if not (candidates := next(filter(None, untried), None)):
                return best
            tried += candidates
        return None

    def train_missing(self, workers: int, deadline: float) -> None:
        """No run starts after `deadline`, a `time.time()`."""
        groups: dict[Hashable, list[Trial]] = {}
        for run in self.missing:
            groups.setdefault(run.compilation_key, []).append(run)
        jobs = [
            {run: hash_sources(*run.baseline_sources) for run in runs[at : at + _RUNS_PER_JOB]}
            for runs in groups.values()
            for at in range(0, len(runs), _RUNS_PER_JOB)
        ]
        train_job = partial(_train_job, self.store, self.sources, deadline)
        # Neither backend survives a fork.
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        try:
            with tqdm(total=len(self.missing), unit="run", disable=None) as progress:
                for count in (pool.map if workers > 1 else map)(train_job, jobs):
                    progress.update(count)
        finally:
            pool.shutdown(cancel_futures=True)
        self.missing.clear()

    def _load_result(self, run: Trial) -> Any:
        result = self.store.get(run.get_settings(), hash_sources(*run.baseline_sources))
        if result is None and self.reuse_baselines and run.baseline_sources:
            result = self.store.get(run.get_settings(), ANY_VERSION)
            self.has_stale_results |= result is not None
        return result


def get_distances(results: Sequence[Result]) -> list[float]:
    return [result["distance"] for result in results]


def get_mode_counts(results: Sequence[Result]) -> list[float]:
    """Returns the modes that each run covers at its end. Only mixtures have any."""
    return [count for result in results for count in result["series"].get("modes", ())[-1:]]


def _get_neighbours(
    centre: Hyperparameters, moves: Sequence[tuple[int, int]]
) -> list[Hyperparameters]:
    row, column = map(_RATE_GRID.index, centre[:2])
    indices = ((row + down, column + across) for down, across in moves)
    inside = (pair for pair in indices if set(pair) <= set(range(len(_RATE_GRID))))
    return [Hyperparameters(_RATE_GRID[g], _RATE_GRID[d], centre.beta_1) for g, d in inside]


def _train_job(store: Store, sources: Sources, deadline: float, versions: dict[Trial, str]) -> int:
    for run, version in versions.items():
        if hash_sources(*run.baseline_sources) != version:  # a new worker imports the files again
            raise RuntimeError("The source changed during the benchmark. Run the command again.")
        if time.time() < deadline:
            store.get_or_run(run.get_settings(), partial(run.train, sources), version)
    return len(versions)
