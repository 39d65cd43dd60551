"""Updates, on the driver, the metrics whose states cannot be merged."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import keras
import numpy as np

from distkeras.model.inspection import patched
from distkeras.model.metrics import saving
from distkeras.model.metrics.plain_data import NotPlain, unpacked
from distkeras.model.metrics.tally import Entry, Kind, Replay, Tally, with_entries
from distkeras.model.variables import as_array

_MOST_BYTES = 2**20  # of updates in a running total; beyond that the metrics' own state takes their place


class Replayer:
    """Puts `tally.replayed` in any state. It remembers the last, so that a growing total is replayed only once."""

    def __init__(self, tally: Tally, replays: Sequence[Replay]) -> None:
        self._tally, self._metrics, self._replays = tally, tally.replayed, replays
        self._read: dict[int, bytes] = {}  # for each metric, the last values of what it reads
        self._shown: np.ndarray | None = None  # the state that the metrics are in
        self._updated: set[int] = set()
        self._is_whole = True  # False if some updates were dropped
        self._room = _MOST_BYTES

    @property
    def has_updates(self) -> bool:
        return bool(self._updated)

    def extended(self, total: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Merge `state` into a running total. The total stays about as small as the metrics that can be saved.

        A total is complete in itself, so a run may go back to an earlier one, or store it in a checkpoint.
        """
        if not self._metrics:
            return self._tally.merged([total, state])
        self.show(total)
        if len(total) == len(self._tally.start):  # `reset_state` need not clear everything
            total = self._compacted(total)
        self.apply(self._tally.entries(state))
        total = self._tally.merged([total, state])
        self._shown = self._compacted(total) if total.nbytes > self._room else total
        return self._shown

    def show(self, state: np.ndarray) -> None:
        """Put the metrics in that state."""
        if state is not self._shown:
            self.reset()
            self.apply(self._tally.entries(state))
            self._shown = state

    def reset(self) -> None:
        self._shown, self._updated, self._read, self._is_whole = None, set(), {}, True
        for metric in self._metrics:
            metric.reset_state()

    def apply(self, entries: Iterable[Entry]) -> None:
        self._shown = None
        for kind, place, data in entries:
            if kind is Kind.UPDATE:
                args, kwargs = unpacked(data)
                with self._reading(place):
                    self._metrics[place].update_state(*args, **kwargs)
            elif kind is Kind.RESET:
                self._metrics[place].reset_state()
            elif kind is Kind.READ:
                self._read[place] = data
            elif kind in (Kind.FRESH, Kind.SAVED):
                saving.load(self._metrics[place], data)
            elif kind is Kind.DROPPED:
                self._is_whole = False
            if kind in (Kind.UPDATE, Kind.SAVED):
                self._updated.add(place)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Inside, a metric's `result` is NaN if updates were dropped, or if it raises because it has had none."""
        with ExitStack() as stack:
            for place, metric in enumerate(self._metrics):
                stack.enter_context(patched(metric, "result", partial(self._result, place, metric.result)))
            yield

    def _result(self, place: int, result: Callable[[], Any]) -> Any:
        try:
            with self._reading(place):
                value = result()
                if place in self._read:  # it may be the very variable that is read
                    value = keras.tree.map_structure(as_array, value)
        except Exception:  # the user's code may raise anything
            if place in self._updated:
                raise
            return math.nan
        return value if self._is_whole else keras.tree.map_structure(_unknown, value)

    def _reading(self, place: int) -> AbstractContextManager[None]:
        if place not in self._read:
            return nullcontext()
        return saving.holding(self._replays[place].reads, unpacked(self._read[place])[0])

    def _compacted(self, total: np.ndarray) -> np.ndarray:
        """Replace the updates of each metric that can be saved by what it now holds."""
        saved = {}
        for place, replay in enumerate(self._replays):
            if replay.is_savable:
                with suppress(NotPlain):
                    kind = Kind.SAVED if place in self._updated else Kind.FRESH
                    saved[place] = Entry(kind, place, saving.saved(replay.metric))
        read = [Entry(Kind.READ, place, data) for place, data in self._read.items() if place in saved]
        kept = [each for each in self._tally.entries(total) if each.kind != Kind.BATCH_END and each.metric not in saved]
        total = with_entries(self._tally.values(total), [*saved.values(), *read, *kept])
        self._room = _MOST_BYTES + 2 * total.nbytes
        return total


def _unknown(value: Any) -> np.ndarray:
    return np.full(tuple(getattr(value, "shape", ())), math.nan)
