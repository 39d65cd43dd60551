"""Does some work on each batch before it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Ahead(Generic[K, T]):
    """Its thread is not named as ours, so that a report of a stall says where it is: in the user's function."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "preprocess")
        self._begun: Mapping[K, Future[T]] = {}

    def results(
        self, work: Callable[[K], T], wanted: Sequence[K], likely: Sequence[K], depth: Callable[[], int]
    ) -> Iterator[Future[T]]:
        """For each of `wanted`. Meanwhile it works on up to `depth` more, of those and then of the `likely` next."""
        order = [*wanted, *likely]
        begun = {key: self._begun[key] for key in self._begun.keys() & order}
        for key in self._begun.keys() - begun.keys():
            self._begun[key].cancel()
        self._begun, reached = begun, 0
        for index, key in enumerate(wanted):
            for later in order[reached : (reached := max(reached, index + 1 + depth()))]:
                if later not in begun:
                    begun[later] = self._thread.submit(work, later)
            yield begun.pop(key)

    def close(self) -> None:
        """A function that hangs is not waited for."""
        self._thread.shutdown(wait=False, cancel_futures=True)
