"""Finds the workers that make no progress, by their pulses or by the lack of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from distkeras.cluster.attempts import Attempt
from distkeras.protocol.events import Stalled
from distkeras.protocol.reports import Pulse


class Pulses:
    """Its time is that for which the driver has listened: while it is in a callback, silence means nothing."""

    def __init__(self, limit: float) -> None:
        self.listened, self._limit = 0.0, limit
        self._last: dict[Attempt, tuple[Pulse, float]] = {}

    def hear(self, attempt: Attempt, pulse: Pulse) -> None:
        self._last[attempt] = pulse, self.listened

    def stalls(self, holders: Iterable[Attempt]) -> Iterator[Stalled]:
        self._last = {each: self._last.get(each, (Pulse(0.0, "its start-up"), self.listened)) for each in holders}
        for attempt, (pulse, heard) in self._last.items():
            if (silent := self.listened - heard) >= self._limit:
                how = (
                    f"where its Python is frozen, or held by a call that does not return. It was last in {pulse.where}"
                )
                yield Stalled([attempt.rank], silent, f"on {attempt.host}, {how}")
            elif pulse.seconds >= self._limit:
                yield Stalled([attempt.rank], pulse.seconds, f"on {attempt.host}, in {pulse.where}")
