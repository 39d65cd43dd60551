"""The rows that a worker holds, and the batches that it draws from them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, pairwise, starmap, zip_longest
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from distkeras.data import grouping, invalid_rows
from distkeras.data.binding import Batch, Binding, Part
from distkeras.data.columns.ragged import Packed, Serialized, Values, deserialized, expanded, serialized
from distkeras.data.loading.blocks import Block, joined
from distkeras.data.loading.store import Store
from distkeras.data.partitioning import RowAssignment, derive_seed
from distkeras.seeding import seeded

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
_CHUNK_BYTES = 32 * 2**20
_CHUNK_STEPS = 128


@dataclass(frozen=True)
class Chunk:
    """Consecutive batches of one shape, end to end: batch `i` is rows `bounds[i]` to `bounds[i + 1]`.

    Under `Binding.by_shape`, a training step whose rows differ in shape is a chunk of its own, and has `groups`. The
    model then gets those, and the padded batch serves only to count the rows.
    """

    arrays: Batch
    bounds: np.ndarray
    groups: tuple[Batch, ...] = ()  # the step's rows without padding, in a batch for each shape

    def batches(self) -> Iterator[Batch]:
        for start, stop in pairwise(self.bounds.tolist()):
            yield [array[start:stop] for array in self.arrays]


def chunked(batches: Iterable[Batch | Chunk]) -> Iterator[Chunk]:
    """Join batches for as long as they have one shape and the chunk stays small. A chunk among them stays as it is."""
    group: list[Batch] = []
    size = 0
    for batch in batches:
        if isinstance(batch, Chunk):
            if group:
                yield _joined(group)
            group, size = [], 0
            yield batch
            continue
        alike = not group or all(a.shape[1:] == b.shape[1:] for a, b in zip(batch, group[0], strict=True))
        if group and (not alike or size >= _CHUNK_BYTES or len(group) == _CHUNK_STEPS):
            yield _joined(group)
            group, size = [], 0
        group.append(batch)
        size += sum(array.nbytes for array in batch)
    if group:
        yield _joined(group)


def _joined(group: list[Batch]) -> Chunk:
    arrays = group[0] if len(group) == 1 else [np.concatenate(parts) for parts in zip(*group, strict=True)]
    return Chunk(arrays, _bounds([batch[0] for batch in group]))


def _bounds(batches: Sequence[Sized]) -> np.ndarray:
    return np.array([0, *map(len, batches)], np.int32).cumsum(dtype=np.int32)


@dataclass(frozen=True)
class Share:
    """One worker's rows. They are stored as the model takes them if possible, or else bound a batch at a time.

    A batch is a range of *positions*, which count the rows through all passes, in the order in which they are used.
    The share's length is the number of rows in an epoch.
    """

    binding: Binding
    assignment: RowAssignment
    training: bool
    columns: tuple[str, ...] | None  # what the store holds; None if it holds the binding's feeds
    name_row: Callable[[int], str]  # what an error calls the row at a place
    store: Store | None  # None without a usable row
    usable: int
    first_epoch: range  # its positions
    skipped: int
    digests: tuple[int, int]  # of its `digested_rows`, and of those in their places. The first adds up over the shares
    batch_size: int
    skipped_places: np.ndarray  # only of training rows, and only with a `global_batch_size`
    lock: AbstractContextManager[Any] = field(default_factory=nullcontext)  # held while the user's functions run
    ahead: Ahead[tuple[range, int], _Decoded] | None = None

    def __len__(self) -> int:
        return len(self.first_epoch)

    @property
    def epoch_steps(self) -> int:
        return -(-len(self) // self.batch_size)

    def batch(self, step: int) -> range:
        """The positions of a step, which counts from the start of epoch 0."""
        epoch, index = divmod(step, self.epoch_steps)
        first, size = self.first_epoch.start + epoch * len(self), self.batch_size
        return range(first, first + len(self))[index * size : (index + 1) * size]

    def batches(self, epoch: int = 0, steps: range | None = None) -> list[range]:
        """The batches of those steps of an epoch, as far as the share has rows for them."""
        own = range(epoch * self.epoch_steps, (epoch + 1) * self.epoch_steps)
        return list(map(self.batch, own if steps is None else own[steps.start : steps.stop]))

    def chunks(self, batches: Sequence[range], rank: int = 0, step: int = 0) -> Iterator[Chunk]:
        """The rows of `batches` in few pieces of bounded size. `rank` and the first `step` seed `augment`."""
        if not batches:
            return
        if self.columns is not None:
            bound = self._bound_steps(batches, rank, step)
            if self._by_shape and not self.training:
                yield from chunked(grouping.pooled((each for _, own in bound for each in own), self.batch_size))
            else:
                yield from chunked(starmap(self._step, bound))
            return
        steps = min(_CHUNK_STEPS, max(1, _CHUNK_BYTES // (self.batch_size * self._row_bytes)))
        for first in range(0, len(batches), steps):
            group = batches[first : first + steps]
            yield Chunk(list(map(expanded, joined(list(map(self._rows, _merged(group)))).columns[1:])), _bounds(group))

    def serialized(self, step: int) -> tuple[np.ndarray, list[Serialized]]:
        """A step's places and columns for another worker, which runs the user's functions. Any thread may call it."""
        rows = self._rows(self.batch(step))
        return rows.places, list(map(serialized, rows.columns[1:]))

    def fetched_batch(self, places: np.ndarray, columns: Sequence[Serialized], owner: int, step: int) -> Batch | Chunk:
        """Make from what `owner` has `serialized` the step that it would have made. This share must have a row."""
        found = [deserialized(*column, like) for column, like in zip(columns, self._any_row.columns[1:], strict=True)]
        if self.columns is None:
            return list(map(expanded, found))
        decoded = self._preprocessed(Block([places, *found]), owner, step)
        return self._step(decoded.parts, self._filled(decoded, owner, step))

    @property
    def _by_shape(self) -> bool:
        return self.binding.by_shape if self.training else self.binding.evaluates_by_shape

    def _step(self, parts: Sequence[Part], filled: Sequence[Batch]) -> Batch | Chunk:
        """A step's batch or, if its rows must run in several groups, its chunk."""
        batch = self.binding.joined(parts, filled)
        if self._by_shape and len(filled) > 1 and len(groups := grouping.merged(filled)) > 1:
            return Chunk(batch, _bounds(batch[:1]), tuple(groups))
        return batch

    def _rows(self, positions: range) -> Block:
        assert self.store is not None
        parts: list[Block] = []
        while positions:
            pass_, start = divmod(positions.start, self.usable)
            stop = min(start + len(positions), self.usable)
            parts.append(self.store.rows(pass_ if self.assignment.shuffle else 0, start, stop))
            positions = positions[stop - start :]
        return joined(parts)

    @cached_property
    def _any_row(self) -> Block:
        return self._rows(range(1))

    @cached_property
    def _row_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._any_row.buffers())

    def _bound_steps(self, batches: Sequence[range], rank: int, step: int) -> Iterator[tuple[list[Part], list[Batch]]]:
        """Yield the parts of each step, and a batch for each part."""

        def decode(which: tuple[range, int]) -> _Decoded:
            return self._preprocessed(self._rows(which[0]), rank, which[1])

        wanted, depth = list(zip(batches, count(step))), 1
        is_slow = self.binding.preprocess or any(isinstance(column, Packed) for column in self._any_row.columns)
        if self.ahead is None or not is_slow:
            decoded = map(decode, wanted)
        else:
            most, size, last = min(len(batches), _CHUNK_STEPS), self.batch_size, batches[-1].start
            rest = range(last + size, (last // self.usable + 1) * self.usable)[: most * size]  # of the pass
            likely = zip((rest[i : i + size] for i in range(0, len(rest), size)), count(step + len(batches)))
            futures = self.ahead.results(decode, wanted, list(likely), lambda: min(depth, most))
            decoded = map(Future.result, futures)
        for own_step, each in enumerate(decoded, step):
            yield each.parts, (filled := self._filled(each, rank, own_step))
            depth = max(_CHUNK_BYTES // max(sum(array.nbytes for batch in filled for array in batch), 1), 1)

    def _preprocessed(self, rows: Block, rank: int, step: int) -> _Decoded:
        columns = dict(zip(self.columns or (), rows.columns[1:], strict=True))
        with self._calling(rows.places, columns, rank, step, 1) if self.binding.preprocess else nullcontext():
            return _Decoded(rows.places, columns, self.binding.preprocessed(columns, by_shape=self._by_shape))

    def _filled(self, decoded: _Decoded, rank: int, step: int) -> list[Batch]:
        with self._calling(decoded.places, decoded.columns, rank, step):
            return self.binding.filled(decoded.parts, training=self.training)

    @contextmanager
    def _calling(self, places: np.ndarray, columns: Mapping[str, Values], *keys: int) -> Iterator[None]:
        """The user's functions run inside: one at a time, seeded by `keys`, and with errors that name the row."""
        augments = self.training and self.binding.augment
        with (
            self.lock,
            seeded(derive_seed(self.assignment.seed, *keys)) if augments else nullcontext(),
            invalid_rows.blaming(self.binding, columns, lambda i: self.name_row(int(places[i]))),
        ):
            yield


class Ahead(Generic[K, T]):
    """Prepares batches in advance. Its thread lacks our prefix, so that a stall's report shows the user's function."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "preprocess")
        self._begun: Mapping[K, Future[T]] = {}

    def results(
        self, work: Callable[[K], T], wanted: Sequence[K], likely: Sequence[K], depth: Callable[[], int]
    ) -> Iterator[Future[T]]:
        """Yield a result for each of `wanted`, and work on up to `depth` more: first of those, then of `likely`."""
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


class _Decoded(NamedTuple):
    places: np.ndarray
    columns: Mapping[str, Values]
    parts: list[Part]


def _merged(batches: Sequence[range]) -> Iterator[range]:
    """Merge the ranges that follow each other."""
    start = batches[0].start
    for batch, following in zip_longest(batches, batches[1:]):
        if following is None or following.start != batch.stop:
            yield range(start, batch.stop)
            start = following.start if following else start
