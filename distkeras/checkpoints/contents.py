"""What a checkpoint holds. A change needs a new version in `checkpoints.codec`."""

from __future__ import annotations

from typing import Any

import numpy as np

from distkeras.history.commit_log import CommitTotals
from distkeras.protocol.codec import Message, Record
from distkeras.protocol.progress import RunPosition
from distkeras.protocol.snapshots import ModelState, Snapshot


class HistoryPart(Message, frozen=True, tag="history"):
    """Consecutive rows of the history's tables, and of its commits."""

    tables: dict[str, list[dict[str, Any]]] = {}
    commits: dict[str, np.ndarray] = {}  # by column


class StoredHistory(Record, frozen=True):
    files: list[str]  # in the same folder, each with an earlier part
    rest: HistoryPart
    totals: CommitTotals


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
