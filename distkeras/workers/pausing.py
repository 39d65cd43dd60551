"""Lets a worker that takes turns with others wait for its peers in the middle of a step.

Keras and the backends keep a step's tapes and scopes by thread, and greenlets share one. So the step has a thread of
its own, and hands each exchange to the worker's greenlet. Only one of the two runs at any time.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from distkeras.arrays import Merge
from distkeras.backends.protocols import Peers

T = TypeVar("T")
_Request = tuple[Callable[[], Any], Future[Any]]


@dataclass(frozen=True)
class _Relay:
    peers: Peers
    requests: SimpleQueue[_Request | None]

    @property
    def share(self) -> float:
        return self.peers.share

    def merge(self, site: int, how: Merge, values: np.ndarray) -> np.ndarray:
        return self._ask(partial(self.peers.merge, site, how, values))

    def gather(self, site: int, values: np.ndarray) -> np.ndarray:
        return self._ask(partial(self.peers.gather, site, values))

    def _ask(self, call: Callable[[], T]) -> T:
        answer: Future[T] = Future()
        self.requests.put((call, answer))
        return answer.result()


def in_own_thread(step: Callable[[Peers], T], peers: Peers) -> T:
    relay, outcome = _Relay(peers, SimpleQueue()), Future[T]()
    outcome.add_done_callback(lambda _: relay.requests.put(None))
    threading.Thread(target=settle, args=(partial(step, relay), outcome), daemon=True).start()
    while request := relay.requests.get():
        settle(*request)
    return outcome.result()


def settle(call: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:  # also the end of a greenlet, which the step's thread raises back
        future.set_exception(error)
