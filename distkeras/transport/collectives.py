"""The collectives, straight from worker to worker. Each worker owns one slice of a flat vector, as in BigDL."""

from __future__ import annotations

import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import zmq

from distkeras.arrays import aligned_empty, slices
from distkeras.errors import LostError, RunError
from distkeras.protocol.codec import joined, pieces
from distkeras.transport.network import Network
from distkeras.transport.sealing import Sealer
from distkeras.transport.shared_memory import Neighbour, Neighbourhood
from distkeras.transport.sockets import POLL_MS, Connection, Sockets

_HEADER = struct.Struct("!IQIi")  # generation, round, sender, receiver
_EVERYONE = -1  # as the receiver
_ROUND = 2**19  # values of a slice that travel at once, so that buffers stay small however large the model is

Merge = Callable[[list[np.ndarray]], np.ndarray]  # element by element, from each worker's values to one
Arrival = Callable[[], list[np.ndarray]]  # waits for a round's end, and returns what each worker gave to this one
_Begin = Callable[[Sequence[np.ndarray]], Arrival]


def rounds(length: int) -> list[slice]:
    return [slice(start, start + _ROUND) for start in range(0, length, _ROUND)]


class Exchange(ABC):
    """One worker's end of the collectives. Every worker makes the same calls in the same order."""

    endpoint = ""

    def __init__(self, rank: int, workers: int) -> None:
        self.rank, self.workers = rank, workers
        self.bytes_in = self.bytes_out = 0
        self._posted: Arrival | None = None

    def connect(self, endpoints: Sequence[str], generation: int) -> None:
        """Begin anew. What was sent in an earlier generation is ignored."""
        self._posted = None

    @abstractmethod
    def disconnect(self) -> None: ...

    @abstractmethod
    def _all_to_all(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]: ...

    def _begin(self, parts: Sequence[np.ndarray]) -> Arrival:
        """Begin a round. An exchange that can send in the background does so here."""
        return partial(self._all_to_all, parts)

    def _send_ahead(self, parts: Sequence[np.ndarray]) -> Arrival:
        """Like `_begin`, for a round that any number of others may overtake."""
        return partial(self._all_to_all, parts)

    def reduce_scatter(self, vector: np.ndarray, merge: Merge | None = None) -> np.ndarray:
        """Send each slice to its owner. Returns this worker's, merged, and padded with zeros to the longest.

        By default the slices are added up, in the order of the workers, so that a seed repeats.
        """
        return self._scattering(vector, merge, self._on_demand)()

    def begin_reduce_scatter(self, vector: np.ndarray) -> Callable[[], np.ndarray]:
        """Let the slices travel while the caller works. Returns what waits for the result of `reduce_scatter`.

        Several may be under way, beside other collectives. All workers begin them in one order, and end them in one.
        """
        return self._scattering(vector, None, self._ahead)

    def all_gather_into(self, own: np.ndarray, vector: np.ndarray) -> None:
        """Fill `vector` with every worker's `own` slice of it. Do not write to `own` afterwards."""
        self._gathering(own, len(vector), self._on_demand)(vector)

    def begin_all_gather(self, own: np.ndarray, size: int) -> Callable[[np.ndarray], None]:
        """Like `begin_reduce_scatter`. What it returns fills a vector of that size."""
        return self._gathering(own, size, self._ahead)

    def _scattering(self, vector: np.ndarray, merge: Merge | None, begin: _Begin) -> Callable[[], np.ndarray]:
        parts = [vector[part] for part in slices(len(vector), self.workers)]
        arrivals = [(span, begin([part[span] for part in parts])) for span in rounds(len(parts[0]))]

        def end() -> np.ndarray:
            merged = aligned_empty(parts[0].shape, vector.dtype)
            own, padding = merged[: len(parts[self.rank])], merged[len(parts[self.rank]) :]
            padding[:] = 0
            for span, arrival in arrivals:
                arrived = arrival()
                if merge or len(arrived) == 1:
                    own[span] = merge(arrived) if merge else arrived[0]
                else:
                    reduce(partial(np.add, out=own[span]), arrived)
            return merged

        return end

    def _gathering(self, own: np.ndarray, size: int, begin: _Begin) -> Callable[[np.ndarray], None]:
        spans = slices(size, self.workers)
        own = own[: spans[self.rank].stop - spans[self.rank].start]
        arrivals = [(span, begin([own[span]] * self.workers)) for span in rounds(spans[0].stop)]

        def end(vector: np.ndarray) -> None:
            for span, arrival in arrivals:
                for part, received in zip(spans, arrival(), strict=True):
                    vector[part][span] = received

        return end

    def _on_demand(self, parts: Sequence[np.ndarray]) -> Arrival:
        return partial(self.all_to_all, parts)

    def _ahead(self, parts: Sequence[np.ndarray]) -> Arrival:
        arrival = self._send_ahead(parts)

        def end() -> list[np.ndarray]:
            self._end_posted()
            return self._counted(parts, arrival())

        return end

    def all_gather(self, part: np.ndarray) -> np.ndarray:
        """Send `part`, of any length, to all. Returns every worker's, end to end. Do not write to it afterwards."""
        return np.concatenate(self.all_to_all([part] * self.workers))

    def all_to_all(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Give `parts[i]` to worker `i`, and return what each worker gave to this one, until the next call."""
        self._end_posted()
        return self._counted(parts, self._all_to_all(parts))

    def post(self, parts: Sequence[np.ndarray]) -> Arrival:
        """Like `all_to_all`, but the parts travel while the caller works. What arrives is the caller's to keep.

        No two rounds are ever under way: the next one first waits for the end of this one.
        """
        self._end_posted()
        arrival = self._begin(parts)
        self._posted = posted = cache(lambda: [part.copy() for part in self._counted(parts, arrival())])
        return posted

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """What is exchanged inside sets the run up, and is left out of `bytes_in` and `bytes_out`."""
        before = self.bytes_in, self.bytes_out
        try:
            yield
        finally:
            self.bytes_in, self.bytes_out = before

    def _end_posted(self) -> None:
        if posted := self._posted:
            self._posted = None
            posted()

    def _counted(self, parts: Sequence[np.ndarray], received: list[np.ndarray]) -> list[np.ndarray]:
        own = parts[self.rank].nbytes
        self.bytes_out += sum(part.nbytes for part in parts) - own
        self.bytes_in += sum(part.nbytes for part in received) - own
        return received


class SocketExchange(Exchange):
    """One listening socket, and one connection to each peer. `check` is called during long waits.

    A peer on the same host gets its slices through shared memory instead. Its connection still shows that it lives.
    In an encrypted run each slice is sealed, together with its header. It is then good only for its own generation,
    round and receiver, and only from the process that the driver has named as its sender.
    """

    def __init__(self, rank: int, workers: int, network: Network, check: Callable[[], None]) -> None:
        super().__init__(rank, workers)
        self._timeout, self._check = network.timeout, check
        self._peers: dict[int, Connection] = {}
        self._generation = self._round = 0
        self._sealer, self._encrypted = Sealer(network.secret), network.encrypted
        self._names: list[bytes] = []  # of each worker's sealer
        self._arrived: dict[tuple[int, int, int, bytes], list[Any]] = {}  # a fast peer can be some rounds ahead
        self._neighbours: dict[int, Neighbour] = {}
        self._announced: dict[tuple[int, ...], tuple[int, int]] = {}
        advertised, own = network.worker_hosts()
        self._neighbourhood = Neighbourhood()
        self._sockets = Sockets(network, workers)
        try:
            self._inbox, port = self._sockets.listen(zmq.PULL, own, _link(self._sealer.name))
        except BaseException:
            self.close()
            raise
        self._inbox.rcvtimeo = POLL_MS
        self.endpoint = f"tcp://{advertised}:{port} {self._sealer.name.hex()} {self._neighbourhood.address}"

    def connect(self, endpoints: Sequence[str], generation: int) -> None:
        super().connect(endpoints, generation)
        self._generation, self._round = generation, 0
        self._arrived = {key: frames for key, frames in self._arrived.items() if key[0] >= generation}
        urls, names, addresses = zip(*(endpoint.split(" ") for endpoint in endpoints), strict=True)
        self._names = list(map(bytes.fromhex, names))
        others = {rank: (urls[rank], addresses[rank]) for rank in range(self.workers) if rank != self.rank}
        self._peers = {rank: self._sockets.connect(zmq.PUSH, urls[rank], _link(self._names[rank])) for rank in others}
        deadline = time.monotonic() + 1.5 * self._timeout + 1  # by then the driver has noticed a frozen peer
        for rank, peer in self._peers.items():
            while not peer.made(POLL_MS):
                self._check()
                if time.monotonic() > deadline:
                    raise (LostError if generation else RunError)(
                        f"Worker {self.rank} could not reach worker {rank} at {peer.endpoint}. Executors must reach "
                        "each other: check `ClusterOptions(ports=..., interface=...)`, and open those ports."
                    )
        self._meet_neighbours(others)

    def disconnect(self) -> None:
        while self._peers:
            self._peers.popitem()[1].close()
        while self._neighbours:
            self._neighbours.popitem()[1].close()

    def check_peers(self) -> None:
        """Only the sender knows that a slice may have been lost, so it must look even while it is idle."""
        for rank, peer in self._peers.items():
            if peer.cut():
                self.disconnect()
                raise LostError(f"Worker {self.rank} lost its connection to worker {rank} at {peer.endpoint}.")

    def close(self) -> None:
        self.disconnect()
        self._neighbourhood.close()
        self._sockets.close()

    def _meet_neighbours(self, others: Mapping[int, Sequence[str]]) -> None:
        """Two workers share memory only if each can open the other's."""
        found, host = {}, self.endpoint.partition(" ")[0].rpartition(":")[0]
        for rank, (url, address) in others.items():
            if url.rpartition(":")[0] == host and self._neighbourhood.address:
                with suppress(OSError, ValueError):
                    found[rank] = Neighbour(address)
        answers = self._all_to_all([np.array([rank in found]) for rank in range(self.workers)])
        self._neighbours = {rank: neighbour for rank, neighbour in found.items() if answers[rank][0]}

    def _all_to_all(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._begin(parts)()

    def _begin(self, parts: Sequence[np.ndarray]) -> Arrival:
        return self._send_near(parts, self._send_far(parts))

    def _send_ahead(self, parts: Sequence[np.ndarray]) -> Arrival:
        """Neighbours have no link to wait for. They get their parts when those are wanted, which saves memory."""
        number = self._send_far(parts)
        return lambda: self._send_near(parts, number)()

    def _send_far(self, parts: Sequence[np.ndarray]) -> int:
        """Returns the number of the round."""
        self._check_connected()
        self._round += 1
        if len(self._neighbours) < len(self._peers):
            ranks = ((self.rank + step) % self.workers for step in range(1, self.workers))  # so no peer is swamped
            is_for_everyone = all(part is parts[0] for part in parts)
            shared = self._message(_EVERYONE, parts[0]) if is_for_everyone else None  # which is sealed only once
            for rank in ranks:
                if rank not in self._neighbours:
                    self._peers[rank].send(shared or self._message(rank, parts[rank]))
        return self._round

    def _send_near(self, parts: Sequence[np.ndarray], number: int) -> Arrival:
        self._check_connected()
        if self._neighbours:
            near = {neighbour: parts[rank] for rank, neighbour in self._neighbours.items()}
            self._neighbourhood.send((self._generation, number, self.rank), near)
        return partial(self._received, parts[self.rank], number)

    def _check_connected(self) -> None:
        if len(self._peers) < self.workers - 1:
            raise LostError(f"Worker {self.rank} lost its connection to a peer.")

    def _received(self, own: np.ndarray, number: int) -> list[np.ndarray]:
        ranks = range(self.workers)
        return [own if rank == self.rank else joined(self._receive(rank, number), own.dtype) for rank in ranks]

    def _message(self, receiver: int, part: np.ndarray) -> list[Any]:
        header = _HEADER.pack(self._generation, self._round, self.rank, receiver)
        body = self._sealer.seal(self._generation, header, pieces(part)) if self._encrypted else pieces(part)
        return [header, *body]

    def _receive(self, sender: int, number: int) -> Sequence[Any]:
        key = self._generation, number, sender
        if sender in self._neighbours:
            while key not in self._announced:
                if not (notices := self._neighbourhood.notices(POLL_MS)):
                    self._wait()
                self._announced |= notices
            return [self._neighbours[sender].view(*self._announced.pop(key))]
        wanted = *key, self._names[sender] if self._encrypted else b""
        while wanted not in self._arrived:
            try:
                header, *body = self._inbox.recv_multipart(copy=False)
            except zmq.Again:
                self._wait()
                continue
            self._take_in(header.bytes, body)
        return self._arrived.pop(wanted)

    def _take_in(self, header: bytes, body: list[Any]) -> None:
        body = [memoryview(frame) for frame in body]
        try:
            name, body = self._sealer.open(header, body) if self._encrypted else (b"", body)
            generation, number, sender, receiver = _HEADER.unpack(header)
            if receiver not in (self.rank, _EVERYONE):
                raise ValueError(f"it was meant for worker {receiver}")
        except (ValueError, struct.error) as error:  # the slice that it stands for may never come
            self.disconnect()
            raise LostError(f"Worker {self.rank} refused a slice from the network, because {error}.") from None
        if generation >= self._generation:
            self._arrived[generation, number, sender, name] = body

    def _wait(self) -> None:
        self._check()
        self.check_peers()


def _link(name: bytes) -> str:
    """Each worker's listening socket is a link of its own, so that a password for one is useless for another."""
    return f"slices for {name.hex()}"
