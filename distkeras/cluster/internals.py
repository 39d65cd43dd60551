"""Every use of Spark beyond its public interface, so that a new Spark release has one file to break."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.ml.param import Params

Stage = TypeVar("Stage", bound="Params")


def kill_task(context: SparkContext, attempt: int, reason: str) -> None:
    context._jsc.sc().killTaskAttempt(attempt, True, reason)


def jobs_with_tag(context: SparkContext, tag: str) -> list[int]:
    return list(context._jsc.sc().statusTracker().getJobIdsForTag(tag))


def task_slots(context: SparkContext) -> int:
    """Of the executors that have registered."""
    scala = context._jsc.sc()
    return scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile())


@contextmanager
def own_properties(context: SparkContext) -> Iterator[None]:
    """Give this thread a copy of its local properties. CrossValidator's threads share one object of them."""
    scala = context._jsc.sc()
    shared = scala.getLocalProperties()
    scala.setLocalProperties(shared.clone())
    try:
        yield
    finally:
        scala.setLocalProperties(shared)


@contextmanager
def interpreter(context: SparkContext, executable: str) -> Iterator[None]:
    """Python functions that are given to Spark inside run in that interpreter."""
    before, context.pythonExec = context.pythonExec, executable
    try:
        yield
    finally:
        context.pythonExec = before


def unowned_params(kind: type[Params]) -> Params:
    """The parent of a Param that is declared on a class."""
    return kind._dummy()


def set_params(stage: Stage, **values: Any) -> Stage:
    return stage._set(**values)


def set_defaults(stage: Params, **values: Any) -> None:
    stage._setDefault(**values)


def set_uid(stage: Params, uid: str) -> None:
    stage._resetUid(uid)
