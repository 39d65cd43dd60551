"""Says which code a worker is in, for the driver to tell the user when it makes no progress."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from itertools import takewhile
from traceback import walk_stack
from types import FrameType


def whereabouts(worker: int) -> str:
    """Of the thread with that id, and of any other that is not ours: a backend calls Python from its own."""
    ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith("distkeras")}
    frames = sys._current_frames()  # noqa: SLF001, as it is documented
    others = (frame for ident, frame in frames.items() if ident != worker and ident not in ours)
    return "; another thread is in ".join(", called by ".join(_places(f)) for f in (frames[worker], *others))


def _places(innermost: FrameType) -> Iterator[str]:
    """The three innermost calls, and the last one on the way into the user's code or a library."""
    stack = [frame for frame, _ in walk_stack(innermost)]
    foreign = len(
        list(takewhile(lambda frame: not frame.f_globals.get("__name__", "").startswith("distkeras."), stack))
    )
    for depth, frame in enumerate(stack[: foreign + 1]):
        if depth < 3 or (depth >= foreign - 1 and foreign < len(stack)):
            yield f"`{frame.f_code.co_name}` ({frame.f_code.co_filename}:{frame.f_lineno})"
