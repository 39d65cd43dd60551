"""How a compiled step calls the other workers."""

from __future__ import annotations

import contextvars
import threading
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from distkeras.backends.common.engine import Engine, Spec
from distkeras.backends.protocols import Collectives, Waiting
from distkeras.errors import settle

T = TypeVar("T")
Exchange = Callable[..., Sequence[np.ndarray]]  # takes the `Collectives` and some arrays
_NO_FLAGS = np.zeros(0, np.int64)


@dataclass
class _Step:
    """One worker's step that is under way."""

    peers: Collectives | None = None  # None in a rehearsal
    waiting: Waiting = nullcontext
    failure: BaseException | None = None
    requests: SimpleQueue[Callable[[], Sequence[np.ndarray]] | None] = field(default_factory=SimpleQueue)
    replies: SimpleQueue[Sequence[np.ndarray]] = field(default_factory=SimpleQueue)


class Host:
    """Runs a step, and answers its calls.

    Keras and the backends keep a step's tapes and scopes by thread, and the simulator's workers have one thread
    between them. So if the process `is_shared`, the step gets a thread of its own, and hands each exchange back to its
    worker. Only one of the two runs at any time.

    If `may_branch`, workers compare where in the step they are before an exchange. They might otherwise wait for ever,
    or add up what does not belong together.
    """

    def __init__(self, engine: Engine, *, is_shared: bool, is_eager: bool, may_branch: bool, has_device: bool) -> None:
        self._engine, self._is_shared, self._may_branch = engine, is_shared, may_branch
        self._gate = engine.gate() if is_shared and not is_eager else None
        self._step, self._has_device = _Step(), has_device

    def run(self, step: Callable[[], T], peers: Collectives | None, waiting: Waiting = nullcontext) -> T:
        """Call `step`, which calls a compiled function. Without peers, every exchange gives zeros."""
        self._step = own = _Step(peers, waiting)
        try:
            return self._in_own_thread(step, own) if self._is_shared else step()
        finally:
            if own.failure is not None:  # any other error has come from the zeros that the step went on with
                raise own.failure

    def ask(self, site: str | None, exchange: Exchange, tensors: Sequence[Any], results: Sequence[Spec]) -> list[Any]:
        """Inside a compiled function: get `exchange(peers, *arrays)`. With no `site`, workers do not meet first."""
        if site is not None and self._may_branch:
            exchange = partial(_after_meeting, site, exchange)

        def call(*arrays: np.ndarray) -> Sequence[np.ndarray]:
            return self._answer(self._step, exchange, arrays, results)

        def post(*arrays: np.ndarray) -> Sequence[np.ndarray]:
            self._step.requests.put(partial(self._answer, self._step, exchange, arrays, results))
            return [np.zeros((), np.int32)]

        def post_and_wait(*arrays: np.ndarray) -> Sequence[np.ndarray]:
            own = self._step
            post(*arrays)
            return own.replies.get()

        if self._gate is None:
            return self._engine.on_host(post_and_wait if self._is_shared else call, tensors, results)
        token = self._gate.wait(self._engine.on_host(post, tensors, [((), "int32")])[0])
        return self._engine.on_host(lambda _: self._step.replies.get(), [token], results)

    def ask_on_device(
        self, site: str | None, exchange: Exchange, tensors: Sequence[Any], results: Sequence[Spec]
    ) -> list[Any]:
        """Like `ask`, for the values of buckets. If the replica has a device, they stay there."""
        if not self._has_device:
            return self.ask(site, exchange, tensors, results)
        if site is not None and self._may_branch:
            exchange = partial(_after_meeting, site, exchange)
        return self._engine.on_device(lambda *own: self._answer(self._step, exchange, own, results), tensors, results)

    def agree(self, site: str, flags: Sequence[int]) -> list[int]:
        """In a step that runs eagerly: the maximum of each flag over the workers. It also serves as their meeting."""
        agreed = list(flags)

        def meet(peers: Collectives) -> list[np.ndarray]:
            agreed[:] = peers.meet(_number(site), np.array(flags, np.int64)).tolist()
            return []

        self.ask(None, meet, [], [])
        return agreed

    def _answer(
        self, step: _Step, exchange: Exchange, arrays: Sequence[np.ndarray], results: Sequence[Spec]
    ) -> Sequence[np.ndarray]:
        """After an error the step goes on alone to its end. A backend would turn the error into one of its own."""
        if step.peers is not None and step.failure is None:
            try:
                with step.waiting():
                    return exchange(step.peers, *arrays)
            except BaseException as error:  # also the end of a simulated worker
                step.failure = error
                step.peers.abort()
        return [_blank(*spec) for spec in results]

    def _in_own_thread(self, step: Callable[[], T], own: _Step) -> T:
        outcome = Future[T]()
        outcome.add_done_callback(lambda _: own.requests.put(None))
        work = partial(contextvars.copy_context().run, settle, step, outcome)
        with self._gate.closed() if self._gate else nullcontext(lambda: None) as open_gate:
            threading.Thread(target=work, name="distkeras-step", daemon=True).start()
            try:
                self._serve(own, open_gate)
            except KeyboardInterrupt as interrupt:  # a step that is left waiting would keep the process from ending
                own.failure = interrupt
                self._serve(own, open_gate)
            return outcome.result()

    def _serve(self, own: _Step, open_gate: Callable[[], None]) -> None:
        while request := own.requests.get():
            reply, self._step = request(), own
            own.replies.put(reply)
            open_gate()


def _after_meeting(site: str, exchange: Exchange, peers: Collectives, *arrays: np.ndarray) -> Sequence[np.ndarray]:
    peers.meet(_number(site), _NO_FLAGS)
    return exchange(peers, *arrays)


def _number(site: str) -> int:
    return zlib.crc32(site.encode())


def _blank(shape: Sequence[int | None], dtype: str) -> np.ndarray:
    size = [length or 0 for length in shape]
    return np.full(size, b"", object) if dtype == "string" else np.zeros(size, dtype)
