"""The state that a run goes back to. Checkpoints hold these, so a change needs a version in `checkpoints.format`."""

from __future__ import annotations

from typing import Any

import numpy as np

from distkeras.protocol.centre import CentreState, CommitRecord, CommitTotals
from distkeras.protocol.codec import Message, Record
from distkeras.protocol.progress import RunPosition
from distkeras.protocol.schedules import WindowRange
from distkeras.protocol.tables import StoredTable

Arrays = dict[str, np.ndarray]


class ModelState(Record, frozen=True):
    """All that training changes in a model."""

    trainable: np.ndarray  # flat; what optimizers and rules update
    moving: np.ndarray  # flat; BatchNormalization's statistics and the like, averaged over replicas
    counters: list[np.ndarray]  # state that is not floating point, then variables that are no weights
    optimizer: Arrays  # by the keys of `model.optimizers.traits.state_variables`; may be left empty
    tables: list[StoredTable] = []  # for each of `Plan.tables`. Neither `trainable` nor `optimizer` has their rows


class RowBlock(Record, frozen=True):
    """Some `embeddings.rows.Rows` on their way between a worker and the driver."""

    ids: np.ndarray  # see `embeddings.ids.to_bytes`
    counts: np.ndarray
    made: np.ndarray
    values: np.ndarray


class StepRecords(Record, frozen=True):
    """A worker's log of its steps. See `workers.stats`."""

    step: np.ndarray
    seconds: np.ndarray
    metrics: np.ndarray
    calls: int
    stride: int


class OpenWindow(Record, frozen=True):
    """Where an averaging worker is in its window."""

    weights: np.ndarray | None  # so far; None before its first step
    rows: np.ndarray  # that each worker has trained on in it
    velocity: np.ndarray | None  # the outer momentum of this worker's slice
    sums: Arrays = {}  # the state that adds up, as it was when it was last merged


class WorkerState(Record, frozen=True, rename={"unsynced_rows": "unmarked_rows"}):
    """What a worker needs, beside the model, to go on as another would have."""

    variables: list[np.ndarray]  # see `Replica.own_values`
    step_log: StepRecords
    steps: int
    rows: int
    exchanges: int
    optimizer: Arrays = {}  # if it has one of its own
    unsynced_rows: np.ndarray | None = None  # synchronous: each worker's, since the last sync point
    window: OpenWindow | None = None  # averaging
    rule: Arrays = {}  # asynchronous: the rule's `worker_state`
    carried: Arrays = {}  # synchronous: what compression has left out, and what an overlapped exchange has brought


class SynchronousSnapshot(Message, frozen=True, tag="synchronous", rename={"synced_step": "marked_step"}):
    workers: list[WorkerState]
    step: int  # of the epoch
    synced_step: int


class StreamState(Record, frozen=True):
    """How far the driver has followed the commits."""

    number: int  # of the next commit
    rows: int  # of all before it
    last: CommitRecord | None = None
    ahead: list[CommitRecord] = []  # that the centre has, and the driver has yet to follow


class OptimizerState(Record, frozen=True):
    """An asynchronous worker's optimizer."""

    variables: Arrays  # those that are left out are as in a new optimizer
    steps: int  # that the worker had taken


class GoodState(Record, frozen=True):
    """What an asynchronous run goes back to if it collapses."""

    centre: CentreState
    stream: StreamState
    tables: list[StoredTable]
    logged: CommitTotals
    position: RunPosition
    optimizer: OptimizerState  # of one worker, which stands for all


class ControlState(Record, frozen=True):
    """See `staleness.control`."""

    pace: dict[str, Any]  # the fields of a `Pace`
    levels: tuple[float | None, dict[int, float], float, float]  # and those of the `Levels`
    good: GoodState | None  # None without `staleness_control`


class AsynchronousSnapshot(Message, frozen=True, tag="asynchronous", rename={"schedules": "routes"}):
    workers: list[WorkerState | None]  # they may be older or newer than the centre
    centre: CentreState
    stream: StreamState
    epochs: list[int]  # at which a window must end: where the run began, and where it was to end each time
    warmup_steps: int
    schedules: list[list[WindowRange]] = []  # of each worker; a window that is in none is its owner's, after those
    whole_epochs: int | None = None  # in a checkpoint: the epochs that even the slowest worker's rows have had
    control: ControlState | None = None  # in a checkpoint


Snapshot = SynchronousSnapshot | AsynchronousSnapshot
