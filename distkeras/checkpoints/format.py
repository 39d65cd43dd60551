"""What a checkpoint holds, and its bytes. A change to either needs a new `VERSION`.

Every version begins with `MAGIC` and its number in 4 bytes, and ends with the SHA-256 of all that comes before.
In versions 1 to 5, what lies between is the frames of one message (see `protocol.codec`), each after its length in
8 bytes. Numbers are big-endian. Versions 2 to 4 lack some fields that have defaults.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from distkeras.arrays import in_parts, release_spilled, spilled
from distkeras.checkpoints import version_1
from distkeras.errors import CheckpointError
from distkeras.protocol import codec
from distkeras.protocol.centre import CommitTotals
from distkeras.protocol.codec import Message, Record
from distkeras.protocol.progress import RunPosition
from distkeras.protocol.snapshots import Arrays, AsynchronousSnapshot, GoodState, ModelState, Snapshot
from distkeras.protocol.tables import Segment, StoredTable

MAGIC, VERSION = b"distkeras checkpoint\n", 5
_DIGEST_BYTES = hashlib.sha256().digest_size


class HistoryPart(Message, frozen=True, tag="history"):
    """Consecutive rows of the history's tables, and of its commits."""

    tables: dict[str, list[dict[str, Any]]] = {}
    commits: dict[str, np.ndarray] = {}  # by column


class StoredHistory(Record, frozen=True):
    files: list[str]  # in the same folder, each with an earlier part
    rest: HistoryPart
    totals: CommitTotals


class FixedState(Message, frozen=True, tag="fixed"):
    """What training leaves alone in a model. It is written once, to a file that every checkpoint names."""

    frozen: list[np.ndarray]  # the weights
    layers: dict[int, np.ndarray]  # vocabularies and other values by name, as `driver.resuming.values` has them


class Makeup(Record, frozen=True):
    """What it takes, beside the script's model, to make the run's model again without any rows."""

    fixed_file: str | None  # with the `FixedState`, if the model has any
    fixed_digest: str
    constants: dict[str, list[np.ndarray]]  # see `driver.resuming.constants`
    build_configs: list[str]  # as JSON, of the model and then of each layer in it
    optimizers: list[int]  # those that the step applies, by their place among the model's outermost ones


class StoredCallback(Record, frozen=True):
    """A callback's state, by attribute. See `callback_state` and `values` in `driver.resuming`."""

    identity: list[str]
    before: Arrays  # as the epoch under way began; if it `has_stopped` the run, as it was called; else as it is
    since: Arrays = {}  # what has changed in the epoch under way
    has_stopped: bool = False
    log: tuple[str, int] | None = None  # the path and the size of a CSVLogger's file


class StoredCallbacks(Record, frozen=True):
    each: list[StoredCallback]
    in_epoch: bool  # whether an epoch and a batch have begun for them
    epochs: int  # that the run was to have
    logs: np.ndarray  # of the last `on_epoch_end`, packed
    tables: dict[str, StoredTable] = {}  # those that their state names


class Checkpoint(Message, frozen=True, tag="checkpoint"):
    """The model, the position, the snapshot and the history are all of one moment of the run."""

    identity: dict[str, Any]  # the trainer, model, optimizer, loss, seed and number of rows; any other is refused
    content: int  # a digest of the training rows in any order; any other is refused
    geometry: dict[str, Any]  # all that gives `snapshot` its meaning; with any other, the epoch under way begins again
    first_rates: list[float | None]  # the learning rates that the trainer was given
    rates: list[float | None]
    model: ModelState
    position: RunPosition
    snapshot: Snapshot
    history: StoredHistory
    seconds: float
    details: dict[str, Any] = {}  # more of the model, its optimizers and its loss; any others are refused
    makeup: Makeup | None = None
    callbacks: StoredCallbacks | None = None
    validation: int | None = None  # a digest of the validation rows in any order
    table_layers: list[int] = []  # for each of `model.tables`, the place of its layer in `identity`

    @property
    def files(self) -> list[str]:
        """The other files in the folder that this checkpoint needs."""
        fixed = self.makeup.fixed_file if self.makeup else None
        return [*self.history.files, fixed] if fixed else self.history.files

    @property
    def segments(self) -> list[Segment]:
        """The files of its tables. They are all in one subfolder, which a stored checkpoint does not name."""
        tables = [*self.model.tables, *(self.callbacks.tables.values() if self.callbacks else ())]
        tables += self._good.tables if self._good else []
        return [segment for table in tables for segment in table.segments]

    def with_tables(self, change: Callable[[StoredTable], StoredTable]) -> Checkpoint:
        callbacks = self.callbacks
        if callbacks:
            callbacks = replace(callbacks, tables={name: change(each) for name, each in callbacks.tables.items()})
        snapshot, model = self.snapshot, replace(self.model, tables=[*map(change, self.model.tables)])
        if isinstance(snapshot, AsynchronousSnapshot) and snapshot.control and (good := self._good):
            good = replace(good, tables=[*map(change, good.tables)])
            snapshot = replace(snapshot, control=replace(snapshot.control, good=good))
        return replace(self, model=model, callbacks=callbacks, snapshot=snapshot)

    @property
    def _good(self) -> GoodState | None:
        control = self.snapshot.control if isinstance(self.snapshot, AsynchronousSnapshot) else None
        return control.good if control else None

    def with_segments_in(self, folder: str) -> Checkpoint:
        return self.with_tables(
            lambda table: replace(table, segments=tuple(replace(each, folder=folder) for each in table.segments))
        )


def encode(message: Message) -> Iterator[Any]:
    """Yield the file's bytes in pieces, so that the arrays are not copied."""
    digest = hashlib.sha256()
    framed = (piece for frame in codec.encode(message) for piece in (len(frame).to_bytes(8), frame))
    for piece in (MAGIC, VERSION.to_bytes(4), *framed):
        digest.update(piece)
        yield piece
        release_spilled()
    yield digest.digest()


def decode(data: Any, kind: type[codec.M]) -> codec.M:
    """Raises ValueError if `data` is damaged, and CheckpointError if it is whole but of a later version."""
    body, digest = memoryview(data)[:-_DIGEST_BYTES], hashlib.sha256()
    for part in in_parts(np.frombuffer(body, np.uint8)):
        digest.update(part.data)
    if body[: len(MAGIC)] != MAGIC or digest.digest() != data[-_DIGEST_BYTES:]:
        raise ValueError("Its checksum is wrong.")
    frames, at = [], len(MAGIC) + 4
    if (version := int.from_bytes(body[len(MAGIC) : at])) not in range(1, VERSION + 1):
        raise CheckpointError(
            f"It has format version {version}, and this release reads up to {VERSION}. Upgrade distkeras."
        )
    while at < len(body):
        length, at = int.from_bytes(body[at : at + 8]), at + 8
        frames.append(body[at : at + length])
        at += length
    if at != len(body):
        raise ValueError("Its last frame is cut short.")
    fields = codec.from_frames(frames, spilled)
    try:
        return msgspec.convert(version_1.upgraded(fields) if version == 1 else fields, kind, str_keys=True)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"It lacks a part: {error!r}.") from error
