"""The central variable in Redis: shards over one or more servers, each changed under a fenced lease."""

from __future__ import annotations

import dataclasses
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple, TypeVar

import numpy as np

from distkeras.centre.base import Centre, Change, Ids, RowChange, RowsRead, Standing, Window
from distkeras.centre.redis import scripts
from distkeras.centre.redis.address import RedisAddress
from distkeras.centre.redis.connection import Call, Packed, RedisClient
from distkeras.centre.redis.rows import RowFields
from distkeras.embeddings.ids import counted, hashed
from distkeras.embeddings.rows import BLOCK_BYTES, Rows
from distkeras.errors import LostError, RunError
from distkeras.protocol.centre import CentreState, Shard, Stored

T = TypeVar("T")
_WINDOW = b"window:"
_WAKE_SECONDS = 0.2  # a queued worker asks again this often, in case the lease has run out
_TIDYING_SECONDS = 10.0  # for which a server that is away or not ready may keep a run from ending
_RUN_BYTES = 2**24  # of changed ids, which the driver sorts at once
_MARK_BYTES = 8
_MOST_RECENT, _DIGEST_BYTES = 64, 2**19  # commits whose ids are remembered, and the most for each
_ENTRIES_AT_ONCE = 256
_IDS_AT_ONCE = 2**14  # that the driver reads or writes in one call, while the server does nothing else
_stamps = count(1)  # for all centres, so that one that is made again has higher stamps than the last


Fields = dict[bytes, bytes]  # of a shard's hash


class _Lease(NamedTuple):
    number: int
    stored: Stored
    fields: Fields
    replies: list[Any]  # to the calls that came with the request for it


class RedisCentre(Centre):
    """Applies each window to each shard exactly once, whatever is dropped or repeated on the way.

    A replica that takes over may lack the last writes. The window numbers show a lost commit, and the stamps show a
    lost write of the driver's: a token, a revision, or a whole centre. `check` is called in long waits, and may raise.
    """

    def __init__(
        self, address: RedisAddress, shards: Sequence[Shard], who: str, check: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(shards, len(address.servers))
        self._address, self._who, self._check, self._key = address, who, check, cache(address.key)
        self._keys = [[self._key(index, name) for name in scripts.KEYS] for index in range(len(shards))]
        self._tables = [[RowFields(*each) for each in enumerate(shard.tables)] for shard in shards]
        self._frozen: dict[int, Fields] = {}
        self._lease = address.lease
        self._stamps = [0] * len(shards)  # the last that this connection has given each shard
        self._clients = address.connect(who, check)

    def read(self, index: int) -> Stored:
        return self._read(index, [])[0]

    def commit(self, index: int, window: Window, change: Change[T]) -> T | None:
        def writes(lease: _Lease) -> tuple[list[Call], T]:
            (values, result), staged = change(lease.stored), self._key(index, "staged")
            self.note_traffic(sent=self.shards[index].nbytes)
            stage = ["SET", staged, self.shards[index].encoded(values), "EX", self._address.lifetime]
            return [stage, self._store_call(scripts.STORE, index, window, lease), ["DEL", staged]], result

        return self._commit(index, window, [], writes)

    def read_rows(self, index: int, ids: Ids) -> RowsRead:
        stored, fields, replies = self._read(index, self._reads(index, ids))
        rows, versions = zip(*self._found(index, ids, replies), strict=True)
        return RowsRead(stored, rows, versions, fields[b"mark"])

    def commit_rows(self, index: int, window: Window, read: RowsRead, change: RowChange[T]) -> T | None:
        value, _, meta, kept = keys = [self._key(index, name) for name in ("value", "staged", "meta", "kept")]
        tables = self._tables[index]
        digests = [table.digests(rows.ids) for table, rows in zip(tables, read.rows, strict=True)]

        def writes(lease: _Lease) -> tuple[list[Call], T]:
            now = self._read_again(index, read, digests, lease.replies[0])
            changed, result = change(lease.stored, now.rows)
            version, frozen = int(lease.fields[b"version"]), int(lease.fields.get(b"frozen", 0))
            calls, entries, recent = list[Call](), list[bytes](), lease.fields[b"mark"]
            for table, before, versions, after, own in zip(
                tables, now.rows, now.versions, changed, digests, strict=True
            ):
                if len(after):
                    entries += table.entries(before.ids[versions != version])
                    recent += own.tobytes()
                    calls += table.writes(value, after, version)
                    self.note_traffic(sent=table.bytes_of(after))
                if len(after) and frozen:  # the tag keeps a write that comes very late from doing harm
                    is_wanted = versions <= frozen if int(lease.fields[b"whole"]) else versions == frozen
                    calls += table.writes(kept, before[is_wanted], frozen, _tag(frozen))
            remembered = recent if len(recent) <= _DIGEST_BYTES else b"", min(4 * self._address.workers, _MOST_RECENT)
            more = version, secrets.token_bytes(_MARK_BYTES), *remembered, *entries
            store = self._store_call(scripts.STORE_ROWS, index, window, lease, *more)
            undo = ["EVAL", scripts.UNDO, len(keys), *keys, self._address.lifetime]
            return [["EVAL", scripts.HIDE, len(keys), *keys], store, *calls, undo], result

        since = ["EVAL", scripts.SINCE, 2, meta, self._key(index, "recent"), read.mark]
        return self._commit(index, window, [since], writes)

    def load_rows(self, index: int, table: int, rows: Rows) -> None:
        value, fields = self._key(index, "value"), self._tables[index][table]
        for first in range(0, len(rows), _IDS_AT_ONCE):
            writes = fields.writes(value, rows[first : first + _IDS_AT_ONCE], 0)
            self._run_stamped(scripts.STAMP, index, 0, 0, then=[*writes, ["EXPIRE", value, self._address.lifetime]])

    def end_loading(self, index: int) -> None:
        """Redis doubles a hash's buckets at each power of two, and then moves one full bucket with every look-up.

        Until all have moved, which is under two thirds of the old buckets, a window's rows take twice as long.
        """
        value, client = self._key(index, "value"), self._client(index)
        (rows,) = client.run(["HLEN", value])
        for left in range(5 * 2 ** rows.bit_length() // 6 - rows, 0, -_IDS_AT_ONCE):
            count = min(left, _IDS_AT_ONCE)
            client.run(Packed(["HMGET", value], count, b"$0\r\n\r\n" * count))

    def freeze(self, index: int, *, whole: bool = False) -> Stored:
        (fields,) = self._run_stamped(scripts.FREEZE, index, 0, 0, int(whole))
        self._frozen[index] = _paired(fields)
        return self._stored(index, b"", self._frozen[index])

    def frozen_rows(self, index: int) -> Iterator[tuple[int, Iterator[Rows]]]:
        is_whole = int(self._frozen[index][b"whole"])
        for run in _in_runs(self._all_names(index) if is_whole else self._frozen_entries(index)):
            for table, fields in enumerate(self._tables[index]):
                if len(ids := counted(fields.ids_named(run)).ids if is_whole else fields.ids_in(run)):
                    yield table, self._frozen_blocks(index, table, ids[np.argsort(hashed(ids))])

    def thaw(self, index: int) -> None:
        self._run_stamped(scripts.THAW, index, 0, 0)

    def tick(self, worker: int, clock: int | None) -> Standing:
        if clock is None:
            self._doubt_primaries()
        return Standing(*self._run(scripts.TICK, 0, worker, self.token, "" if clock is None else clock))

    def leave(self, worker: int) -> None:
        self._client(0).run(["ZREM", self._key(0, "clocks"), worker])

    def fence(self, worker: int, token: int) -> int:
        self._doubt_primaries()
        return min(self._run_stamped(scripts.FENCE, index, worker, token)[0] for index in range(len(self.shards)))

    def revise(self, worker: int, revision: int) -> list[int]:
        windows = self._run_stamped(scripts.REVISE, 0, worker, 0, revision)
        for index in range(1, len(self.shards)):
            (last,) = self._client(index).run(["HGET", self._key(index, "meta"), f"window:{worker}"])
            windows.append(int(last or 0))
        return windows

    def summaries(self, first: int) -> dict[int, bytes]:
        (found,) = self._client(0).run(["ZRANGEBYSCORE", self._key(0, "summaries"), first, "+inf", "WITHSCORES"])
        return {int(number): summary for summary, number in zip(found[::2], found[1::2], strict=True)}

    def forget(self, first: int) -> None:
        self._client(0).run(["ZREMRANGEBYSCORE", self._key(0, "summaries"), "-inf", first - 1])

    def close(self) -> None:
        for client in self._clients:
            client.close()

    def create(self, index: int, stored: Stored) -> None:
        """Store a shard, in place of whatever is there."""
        (meta, _, value, *_), shard, lifetime = self._keys[index], self.shards[index], self._address.lifetime
        fields: list[Any] = [word for worker, last in stored.windows.items() for word in (f"window:{worker}", last)]
        self._stamps[index] = stamp = next(_stamps)
        if shard.tables:
            fields += ["version", stamp, "entries", 0, "mark", secrets.token_bytes(_MARK_BYTES)]
        calls = _transaction(
            ["UNLINK", *self._keys[index]],
            ["HSET", value, "", ""] if shard.tables else ["SET", value, shard.encoded(stored.values)],
            ["HSET", meta, "commits", stored.commits, "rows", stored.rows, "stamp", stamp, *fields],
            *(["EXPIRE", key, lifetime] for key in (value, meta)),
        )
        self._client(index).run(*calls)

    def renew(self) -> None:
        """Put off the keys' expiry. The wake-up lists are left out: the loss of one costs a moment's wait."""
        lifetime = self._address.lifetime
        self._on_each_server(lambda i: [["EXPIRE", key, lifetime] for key in self._keys[i]])

    def remove(self) -> None:
        def deletion(index: int) -> list[Call]:
            wakes = [key for worker in range(self._address.workers) for key in self._wakes(index, worker)]
            return [["UNLINK", *self._keys[index], *wakes]]

        self._on_each_server(deletion)

    def _on_each_server(self, calls_for: Callable[[int], list[Call]]) -> None:
        """Send the calls for each shard to its server. A server that stays away is passed over."""
        deadline = time.monotonic() + min(self._address.timeout, _TIDYING_SECONDS)
        for server in range(self.servers):
            with suppress(RunError):
                for index in range(server, len(self.shards), self.servers):
                    client, patience = self._client(index), max(deadline - time.monotonic(), 1.0)
                    client.attempt(partial(client.ask, *calls_for(index)), patience)

    def _doubt_primaries(self) -> None:
        """After a fault, the driver and the workers must all start again on the same servers."""
        for client in self._clients:
            client.doubt_primary()

    def _read(self, index: int, reads: Sequence[Call]) -> tuple[Stored, Fields, list[Any]]:
        """The shard, its fields, and the replies to `reads` at the same moment."""
        calls = _transaction(self._value_call(index), ["HGETALL", self._key(index, "meta")], *reads)
        value, words, *replies = self._client(index).run(*calls, few_words=not reads)[-1]
        stored = self._stored(index, value, fields := _paired(words))
        if int(fields[b"stamp"]) < self._stamps[index]:
            raise self._lost(index, "has lost commits")
        return stored, fields, replies

    def _commit(
        self, index: int, window: Window, reads: Sequence[Call], writes: Callable[[_Lease], tuple[list[Call], T]]
    ) -> T | None:
        """`writes` gives the calls of a transaction, of which the second is the script that records the window."""
        # If the reply to a write is lost, the next `_acquire` either finds the window applied or fences
        # that write off for good. So what was applied is always what `writes` returned last.
        result = None

        def try_once() -> int:
            nonlocal result
            if (lease := self._acquire(index, window, reads)) is None:
                return scripts.APPLIED
            calls, result = writes(lease)
            replies = self._client(index).ask(*_transaction(*calls), few_words=True)[-1]
            status, *standing = self._checked(index, replies[1])
            if standing:
                self.standing = Standing(*standing)
            return status

        while (status := self._client(index).attempt(try_once)) != scripts.APPLIED:
            if status == scripts.FENCED:
                self._lease *= 2  # too short for this link or this rule: do not send the shard in vain again
        return result

    def _acquire(self, index: int, window: Window, reads: Sequence[Call]) -> _Lease | None:
        """Wait for the lease. Returns None if the shard already has this window."""
        client, (meta, _, value, staged, *_) = self._client(index), self._keys[index]
        wants_fields = self.gives_windows or self.shards[index].tables
        deadline = time.monotonic() + self._address.timeout + self._address.workers * self._lease
        while (asked := time.monotonic()) < deadline:
            calls = _transaction(
                self._call(scripts.ACQUIRE, index, window.worker, self.token, window.number),
                self._value_call(index),
                *reads,
                ["EVAL", scripts.UNHIDE, 2, value, staged],
                *([["HGETALL", meta]] if wants_fields else []),
            )
            reply, fetched, *replies = client.ask(*calls, few_words=True)[-1]
            status, *lease = self._checked(index, reply)
            if status == scripts.APPLIED:
                return None
            if status == scripts.GRANTED:
                fields = _paired(replies[-1]) if wants_fields else {b"commits": lease[1], b"rows": lease[2]}
                return _Lease(lease[0], self._stored(index, fetched, fields), fields, replies)
            if not client.ask(["BLPOP", self._wakes(index, lease[0])[lease[1]], _WAKE_SECONDS])[0]:
                self._check()
            self.note_queueing(time.monotonic() - asked)
        raise RunError(
            f"{self._who} waited too long for its turn at shard {index} on {client.address}. "
            "Raise `communication_window`, or list more servers in `redis_url`."
        )

    def _store_call(self, script: str, index: int, window: Window, lease: _Lease, *more: Any) -> Call:
        of_first = ("", "") if index else (window.summary, "" if window.clock is None else window.clock)
        arguments = window.number, lease.number, window.rows, *of_first, *more
        return self._call(script, index, window.worker, self.token, *arguments)

    def _value_call(self, index: int) -> Call:
        value = self._key(index, "value")
        return ["HGET", value, ""] if self.shards[index].tables else ["GET", value]

    def _reads(self, index: int, ids: Ids) -> list[Call]:
        pairs = zip(self._tables[index], ids, strict=True)
        return [call for table, each in pairs for call in table.reads(self._key(index, "value"), each)]

    def _read_again(
        self, index: int, read: RowsRead, digests: Sequence[np.ndarray], since: list[bytes] | None
    ) -> RowsRead:
        """Bring rows up to date, under the lease. `since` has the entries of `recent` that are newer, if it has all."""
        if since is None:
            stale = [np.arange(len(rows)) for rows in read.rows]
        else:
            written = np.sort(np.frombuffer(b"".join(entry[_MARK_BYTES:] for entry in since), "<u4"))
            stale = [np.flatnonzero(written.searchsorted(own) < written.searchsorted(own, "right")) for own in digests]
        ids = [rows.ids[places] for rows, places in zip(read.rows, stale, strict=True)]
        if not (calls := self._reads(index, ids)):
            return read
        found = self._found(index, ids, self._client(index).ask(*calls))
        now = read._replace(rows=list(map(Rows.copy, read.rows)), versions=list(map(np.array, read.versions)))
        for rows, versions, places, (newer, their_versions) in zip(now.rows, now.versions, stale, found, strict=True):
            rows.counts[places], rows.made[places], rows.values[places] = newer.arrays[1:]
            versions[places] = their_versions
        return now

    def _found(self, index: int, ids: Ids, replies: Sequence[Any]) -> list[tuple[Rows, np.ndarray]]:
        """Each table's rows and their versions, from the replies to `_reads`."""
        rest = iter(replies)
        return [self._rows(index, table, each, rest) for table, each in zip(self._tables[index], ids, strict=True)]

    def _rows(self, index: int, table: RowFields, ids: np.ndarray, replies: Iterator[Any]) -> tuple[Rows, np.ndarray]:
        try:
            rows, versions = table.rows(ids, replies)
        except ValueError:
            raise self._lost(index, "has a row of the wrong length") from None
        self.note_traffic(received=table.bytes_of(rows))
        return rows, versions

    def _frozen_entries(self, index: int) -> Iterator[list[bytes]]:
        """The frozen version's list of changes, in pieces."""
        key, total = self._key(index, "frozen_changes"), int(self._frozen[index][b"entries"])
        for first in range(0, total, _ENTRIES_AT_ONCE):
            stop = min(first + _ENTRIES_AT_ONCE, total)
            (entries,) = self._client(index).run(["LRANGE", key, first, stop - 1])
            if len(entries) != stop - first:
                raise self._lost(index, "has lost commits")
            yield entries

    def _all_names(self, index: int) -> Iterator[list[bytes]]:
        """The names of all rows' fields, in pieces. Some may come twice. A cursor holds only on its own server."""
        cursor, node = b"0", self._client(index).server
        while True:
            cursor, words = self._read(index, [["HSCAN", self._key(index, "value"), cursor, "COUNT", 1024]])[2][0]
            if self._client(index).server != node:
                raise self._lost(index, "has moved")
            yield words[::2]
            if cursor == b"0":
                return

    def _frozen_blocks(self, index: int, table: int, ids: np.ndarray) -> Iterator[Rows]:
        fields, frozen = self._tables[index][table], int(self._frozen[index][b"version"])
        is_whole = int(self._frozen[index][b"whole"])

        def read(name: str, some: np.ndarray, tag: bytes = b"") -> tuple[Rows, np.ndarray]:
            replies = self._client(index).run(*fields.reads(self._key(index, name), some, tag))
            return self._rows(index, fields, some, iter(replies))

        length = min(max(BLOCK_BYTES // self.shards[index].tables[table].row_bytes, 1), _IDS_AT_ONCE)
        for first in range(0, len(ids), length):
            rows, versions = read("value", ids[first : first + length])
            rows = rows.copy()
            if len(newer := np.flatnonzero(versions > frozen if is_whole else versions != frozen)):
                kept, versions = read("kept", rows.ids[newer], _tag(frozen))
                if np.any(versions != frozen):
                    raise self._lost(index, "has lost commits")
                rows.counts[newer], rows.made[newer], rows.values[newer] = kept.arrays[1:]
            is_known = rows.made | (rows.counts > 0)  # else it was first seen after the freeze
            yield rows if is_known.all() else rows[is_known]

    def _call(self, script: str, index: int, worker: int, token: int, *more: Any) -> Call:
        """The call of a script, with the keys and the arguments that all the scripts begin with."""
        keys = self._keys[index] + self._wakes(index, worker)
        return ["EVAL", script, len(keys), *keys, worker, token, int(self._lease * 1000), self._address.lifetime, *more]

    def _run(self, script: str, index: int, *arguments: Any) -> list[int]:
        return self._checked(index, self._client(index).run(self._call(script, index, *arguments))[0])[1:]

    def _run_stamped(
        self, script: str, index: int, worker: int, token: int, *more: int, then: Sequence[Call] = ()
    ) -> list[Any]:
        """Run a script for the driver, in one transaction with the calls that follow it."""
        stamp = next(_stamps)
        call = self._call(script, index, worker, token, self._stamps[index], stamp, *more)
        replies = self._client(index).run(*_transaction(call, *then))[-1] if then else self._client(index).run(call)
        reply = self._checked(index, replies[0])[1:]
        self._stamps[index] = stamp
        return reply

    def _checked(self, index: int, reply: Any) -> list[Any]:
        if reply[0] == scripts.REPLACED:
            raise LostError(f"{self._who} has been replaced, and may commit no more.")
        if reply[0] in (scripts.GONE, scripts.BEHIND):
            raise self._lost(index, "is gone" if reply[0] == scripts.GONE else "has lost commits")
        return reply

    def _stored(self, index: int, value: Any, fields: Fields) -> Stored:
        shard, size = self.shards[index], self.shards[index].nbytes
        if value is None or fields.get(b"commits") is None:
            raise self._lost(index, "is gone")
        if len(value) != size:
            raise self._lost(index, f"has {len(value)} bytes instead of {size}")
        self.note_traffic(received=size)
        windows = {int(name[len(_WINDOW) :]): int(last) for name, last in fields.items() if name.startswith(_WINDOW)}
        return Stored(shard.decoded(value), int(fields[b"commits"]), int(fields[b"rows"]), windows)

    def _client(self, index: int) -> RedisClient:
        return self._clients[index % self.servers].at(index)

    def _wakes(self, index: int, worker: int) -> list[str]:
        return [self._key(index, f"wake:{worker}:{parity}") for parity in range(2)]

    def _lost(self, index: int, how: str) -> LostError:
        return LostError(
            f"{self._who} found that shard {index} of the central variable {how} on "
            f"{self._client(index).address}. The server evicted it, was restarted or replaced by a replica, or another "
            "client changed it. If it is short of memory, give it more, and `maxmemory-policy noeviction`."
        )


def _transaction(*calls: Call) -> list[Call]:
    """The `calls` as a transaction. Its last reply lists all of theirs."""
    return [["MULTI"], *calls, ["EXEC"]]


def _in_runs(pieces: Iterable[list[bytes]]) -> Iterator[list[bytes]]:
    """Join the pieces until they take `_RUN_BYTES`."""
    run, size = list[bytes](), 0
    for piece in pieces:
        run += piece
        size += sum(map(sys.getsizeof, piece))
        if size >= _RUN_BYTES:
            yield run
            run, size = [], 0
    yield run


def _paired(words: Sequence[bytes]) -> Fields:
    return dict(zip(words[::2], words[1::2], strict=True))


def _tag(version: int) -> bytes:
    return version.to_bytes(8, "little")


@contextmanager
def hosted(
    address: RedisAddress, state: CentreState, check: Callable[[], None] = lambda: None
) -> Iterator[RedisCentre]:
    """The driver's part: create the keys, keep them from expiring, and remove them at the end."""
    with ExitStack() as stack:
        connect = partial(RedisCentre, address, state.shards, "The driver", check)
        centre, ended = stack.enter_context(closing(connect())), threading.Event()
        stack.callback(centre.remove)
        for index, contents in enumerate(state.stored):
            centre.create(index, contents)
        stack.callback(ended.set)

        def keep_alive(own: RedisCentre) -> None:
            with closing(own):
                while not ended.wait(address.lifetime / 4):
                    own.renew()

        threading.Thread(target=keep_alive, args=[connect()], name="distkeras-keys", daemon=True).start()
        yield centre


def try_out(address: RedisAddress, who: str) -> None:
    """Commit to a tiny centre on each of the servers, and remove it. Raises if one of them cannot serve a run."""
    address = dataclasses.replace(address, prefix=f"{address.prefix}:{secrets.token_hex(8)}", workers=1)
    shards = [Shard("trainable", 0, 1, 1, "float32")] * len(address.servers)
    with closing(RedisCentre(address, shards, who)) as centre:
        try:
            for index, shard in enumerate(shards):
                centre.create(index, Stored(np.zeros(shard.shape, shard.dtype), 0, 0))
                centre.commit(index, Window(0, 1, 1, b"trial", 1), lambda stored: (stored.values, None))
                centre.read(index)
            centre.fence(0, 1)
        finally:
            centre.remove()
