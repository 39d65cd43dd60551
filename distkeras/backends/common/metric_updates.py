"""Records, on a worker, the updates of the metrics that the driver replays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import keras
import numpy as np

from distkeras.backends.common.engine import Engine
from distkeras.model.metrics.plain_data import Outline
from distkeras.model.metrics.tally import Entry, Kind, with_entries

_is_updating = ContextVar("is_updating", default=False)  # an update that another one makes is replayed with that


class UpdateRecorder:
    """Wraps each metric's `update_state` for good. It records only while `is_on` says so. With no metrics it is idle.

    The metrics are still updated here too, since a step may look at their results.
    """

    def __init__(self, engine: Engine, metrics: Sequence[keras.Metric], is_on: Callable[[], bool]) -> None:
        self._engine, self._is_idle, self._is_on = engine, not metrics, is_on
        self._entries: list[Entry] = []
        for place, metric in enumerate(metrics):
            vars(metric)["update_state"] = self._recording(place, metric.update_state)

    def begin(self) -> None:
        """Inside a compiled function: forget what an earlier call has left."""
        self._tell(lambda: self._entries.clear())

    def end_batch(self) -> None:
        """Inside a compiled function: note that the next updates are those of another batch."""
        self._tell(lambda: self._entries.append(Entry(Kind.BATCH_END)))

    def appended_to(self, values: np.ndarray) -> np.ndarray:
        """After a compiled call: the state with these values, and with the updates that the call has made."""
        if self._is_idle:
            return values
        self._engine.await_told()
        entries, self._entries = self._entries, []
        return with_entries(values, entries)

    def _recording(self, place: int, update: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(update)
        def update_state(*args: Any, **kwargs: Any) -> Any:
            if not _is_updating.get():
                outline, tensors = Outline.of_call(args, kwargs)
                self._tell(partial(self._record, place, outline), tensors)
            token = _is_updating.set(True)
            try:
                return update(*args, **kwargs)
            finally:
                _is_updating.reset(token)

        return update_state

    def _record(self, place: int, outline: Outline, *arrays: np.ndarray) -> None:
        self._entries.append(Entry(Kind.UPDATE, place, outline.packed(arrays)))

    def _tell(self, function: Callable[..., None], tensors: Sequence[Any] = ()) -> None:
        def if_on(*arrays: np.ndarray) -> None:
            if self._is_on():
                function(*arrays)

        if not self._is_idle:
            self._engine.tell_host(if_on, tensors)
