"""The replica calls of a backend whose steps see the whole batch."""

from contextlib import nullcontext
from typing import Any


def get_strategy() -> Any:
    return None


def strategy_scope(strategy: Any) -> Any:
    return nullcontext()


def get_replica_count() -> int:
    return 1


def get_replica_id() -> Any:
    return 0


def reduce_replica_mean(value: Any) -> Any:
    return value


def join_replicas(batch: Any) -> Any:
    return batch


def is_chief(strategy: Any) -> bool:
    return True
