"""The queues at the two ends of the control link, on Spark and in the simulator."""

from __future__ import annotations

from collections import Counter, deque

from distkeras.protocol.commands import (
    Abort,
    Allow,
    Command,
    Dismiss,
    GoBack,
    Ping,
    Regroup,
    Restore,
    SetHeld,
    SetRates,
)
from distkeras.protocol.reports import Event, Lost

_CHANGES_OF_STATE = (Restore, SetRates, SetHeld, Allow, GoBack)


class Aborted(Exception):
    """The driver has no more use for this job's workers. Their tasks may end normally."""


class Dismissed(Exception):
    """This process is not, or no longer, one of the run's workers. Its task must fail."""


class Interrupted(Exception):
    """The worker is to drop what it is doing. A `Regroup` is waiting for it."""


class Inbox:
    """The commands that a worker has yet to obey. Those that cut its work short are raised as exceptions."""

    def __init__(self) -> None:
        self._commands: deque[Command] = deque()
        self._end: Exception | None = None

    def __bool__(self) -> bool:
        return bool(self._commands)

    def add(self, command: Command) -> None:
        """A `Regroup` cancels the work that was asked for before it, but no change of state."""
        match command:
            case Abort():
                self._end = Aborted()
                raise self._end
            case Dismiss():
                self._end = Dismissed("The driver has no place for this attempt of the task.")
                raise self._end
            case Regroup():
                self._commands = deque(each for each in self._commands if isinstance(each, _CHANGES_OF_STATE))
            case Ping():
                return
        self._commands.append(command)

    def check_end(self) -> None:
        """Raise if an `Abort` or a `Dismiss` has come, which another thread may have taken in."""
        if self._end:
            raise self._end

    def check(self) -> None:
        if any(isinstance(command, Regroup) for command in self._commands):
            raise Interrupted

    def pop(self) -> Command:
        return self._commands.popleft()


class EventQueue:
    """The events that the driver has yet to take from its launcher."""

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
        """Whether the driver has yet to hear of that loss. Until then its commands must not reach the successor."""
        return self._losses[rank] > 0
