"""The errors raised for bad data, bad models and failed runs."""

import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_LONGEST_TEXT = 100_000


class DistKerasError(Exception):
    """Base of the errors raised for bad data, bad models and failed runs."""


class DataError(DistKerasError):
    """The data does not fit the model."""


class MissingRowsError(DataError):
    """A worker's rows ended early: their source has changed, or its executor is failing."""


class ModelError(DistKerasError):
    """The model cannot be trained as it is."""


class RunError(DistKerasError):
    """A run could not start, or lost a part that it needs."""


class LostError(RunError):
    """A connection or the central variable was lost, which the driver can mend."""


class CheckpointError(DistKerasError):
    """A checkpoint cannot be read or written, or is another run's."""


class DivergedError(DistKerasError):
    """The loss or the weights stopped being finite."""


def report_of(error: Exception) -> tuple[str | None, str]:
    """An exception as plain data: one of ours by its class and its message, any other by its traceback."""
    if isinstance(error, DistKerasError):
        return next(c.__name__ for c in type(error).__mro__ if c.__module__ == __name__), str(error)
    return None, "".join(traceback.format_exception(error))[-_LONGEST_TEXT:]


def error_from(who: str, name: str | None, text: str) -> DistKerasError:
    """What to raise on the driver for `report_of`."""
    kinds: list[type[DistKerasError]] = [DistKerasError, *DistKerasError.__subclasses__(), MissingRowsError]
    for kind in kinds:
        if kind.__name__ == name:
            return kind(text)
    return RunError(f"{who} raised an exception:\n\n{text}")


def settle(call: Callable[[], Any], future: Future[Any]) -> None:
    """Make the call, and give its result or its exception to the future."""
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
