"""The events that the driver has yet to take from its launcher."""

from __future__ import annotations

from collections import Counter, deque

from distkeras.protocol.events import Event, Lost


class EventQueue:
    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._losses: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._events)

    def add(self, *events: Event) -> None:
        self._events.extend(events)
        self._losses.update(rank for event in events if isinstance(event, Lost) for rank in event.ranks)

    def pop(self) -> Event:
        if isinstance(event := self._events.popleft(), Lost):
            self._losses.subtract(event.ranks)
        return event

    def holds_loss_of(self, rank: int) -> bool:
        """What the driver sends until it knows is meant for the lost process, and must not reach its successor."""
        return self._losses[rank] > 0
