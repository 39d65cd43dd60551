"""Records, on a worker, the updates of the metrics that the driver replays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import keras
import numpy as np

from distkeras.backends.common.engine import Engine
from distkeras.model.metrics.plain_data import Outline
from distkeras.model.metrics.tally import Entry, Kind, Replay, with_entries

_is_inside = ContextVar("is_inside", default=False)  # a call that another one makes is replayed with that


class UpdateRecorder:
    """Wraps each metric's `update_state` and `reset_state` for good, and records their calls while `is_on`.

    The metrics are still updated here too, since a step may look at their results.
    """

    def __init__(self, engine: Engine, replays: Sequence[Replay], is_on: Callable[[], bool]) -> None:
        self._engine, self._is_idle, self._is_on = engine, not replays, is_on
        self._entries: list[Entry] = []
        for place, (metric, _, reads) in enumerate(replays):
            for kind, name in ((Kind.UPDATE, "update_state"), (Kind.RESET, "reset_state")):
                vars(metric)[name] = self._recording(kind, place, reads, getattr(metric, name))

    @contextmanager
    def beginning(self) -> Iterator[None]:
        """Inside a compiled function: forget what an earlier call has left, and record nothing meanwhile."""
        self._tell(lambda: self._entries.clear())
        with _inside():
            yield

    def end_batch(self, rows: Any) -> None:
        """Inside a compiled function: note that the next updates are those of another batch."""
        if not self._is_idle:
            tensors = [keras.ops.convert_to_tensor(rows)]
            self._tell(lambda count: self._entries.append(Entry(Kind.BATCH_END, data=b"%d" % count)), tensors)

    def appended_to(self, values: np.ndarray) -> np.ndarray:
        """After a compiled call: the state with these values, and with the updates that the call has made."""
        if self._is_idle:
            return values
        self._engine.await_told()
        entries, self._entries = self._entries, []
        return with_entries(values, entries)

    def _recording(self, kind: Kind, place: int, reads: Sequence[Any], method: Callable[..., Any]) -> Any:
        @wraps(method)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if not _is_inside.get():
                if reads and kind is Kind.UPDATE:
                    self._record(Kind.READ, place, reads, {})
                self._record(kind, place, args, kwargs)
            with _inside():
                return method(*args, **kwargs)

        return recorded

    def _record(self, kind: Kind, place: int, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        outline, tensors = Outline.of_call(args, kwargs)
        self._tell(lambda *arrays: self._entries.append(Entry(kind, place, outline.packed(arrays))), tensors)

    def _tell(self, function: Callable[..., None], tensors: Sequence[Any] = ()) -> None:
        def if_on(*arrays: np.ndarray) -> None:
            if self._is_on():
                function(*arrays)

        if not self._is_idle:
            self._engine.tell_host(if_on, tensors)


@contextmanager
def _inside() -> Iterator[None]:
    token = _is_inside.set(True)
    try:
        yield
    finally:
        _is_inside.reset(token)
