"""What the driver tells and asks a worker."""

from __future__ import annotations

import numpy as np

from distkeras.protocol.centre import Shard
from distkeras.protocol.codec import Message
from distkeras.protocol.progress import SyncPoints
from distkeras.protocol.schedules import Schedule
from distkeras.protocol.snapshots import ModelState, OptimizerState, RowBlock, WorkerState
from distkeras.protocol.tables import RowFormat, StoredTable


class Connect(Message, frozen=True):
    """To a synchronous worker: reach the others."""

    shares: list[int]  # each worker's usable rows
    endpoints: list[str]
    skipped: np.ndarray  # the places of the rows for which later ones fill in; see `StepRows`


class Train(Message, frozen=True):
    """To a synchronous worker: take these steps of an epoch."""

    epoch: int
    first: int
    stop: int
    ends_at_sync_point: bool
    paces: list[float] | None  # the part of its rows that each worker is to take, if not all


class Validate(Message, frozen=True):
    """Validate these weights or, without any, the worker's own."""

    trainable: np.ndarray | None = None
    moving: np.ndarray | None = None
    counters: list[np.ndarray] | None = None  # for asynchronous workers
    first: int = 0  # of the worker's batches
    stop: int | None = None
    shards: list[Shard] = []  # of an asynchronous centre, which has the rows of the tables


class GiveModel(Message, frozen=True):
    """To a synchronous worker: send the model."""


class GiveSmallValues(Message, frozen=True):
    """To a synchronous worker: send these few values of the model, without its weights."""

    counters: list[int]  # places in `ModelState.counters`
    optimizer: list[str]  # keys of `ModelState.optimizer`


class Settle(Message, frozen=True):
    """To a synchronous worker: agree with the others on one model, as at a sync point."""


class GiveState(Message, frozen=True):
    """Send the worker's own state and, if it is synchronous, its part of the model."""


class LoadRows(Message, frozen=True):
    """To a synchronous worker: replace its part of these tables. Here and below, a table is its place in the plan."""

    tables: dict[int, StoredTable]
    same: list[int]  # those that it has already, unless rows have changed since it last loaded or saved them


class CountRows(Message, frozen=True):
    """To a synchronous worker: say how many ids it owns."""


class SaveRows(Message, frozen=True):
    """To a synchronous worker: write a segment of each of these tables, if the folder that it sees has the marker."""

    folder: str  # which may hold credentials
    marker: str
    is_lasting: bool
    tables: dict[int, bool]  # whether all its rows are wanted, and not just those that have changed


class GiveRows(Message, frozen=True):
    """To the synchronous worker of that rank: send the next block of a segment that it could not write."""

    rank: int
    table: int
    is_whole: bool
    is_first: bool


class Finish(Message, frozen=True):
    """Answer with the last report, and take no more commands."""


_AboutRows = LoadRows | CountRows | SaveRows | GiveRows
Question = Connect | Train | Validate | GiveModel | GiveSmallValues | Settle | GiveState | _AboutRows | Finish


class Ask(Message, frozen=True):
    """A question, with a number that its answer carries. A question that is asked again keeps its number."""

    number: int
    question: Question


class Regroup(Message, frozen=True):
    """Drop all work that was asked for so far."""

    generation: int


class Restore(Message, frozen=True):
    model: ModelState  # a worker ignores its `tables`: see `LoadRows`
    own: WorkerState | None = None
    counts: tuple[int, int] | None = None  # the steps and rows of a predecessor that had done all its training


class PutRows(Message, frozen=True):
    """To a synchronous worker: these rows are a part of what it could not load."""

    table: int
    format: RowFormat
    block: RowBlock


class SetRates(Message, frozen=True):
    rates: list[float | None]


class SetHeld(Message, frozen=True):
    values: dict[int, np.ndarray]  # by their place in `StepParts.held`


class Start(Message, frozen=True):
    """To an asynchronous worker: train on this schedule. The centre has all the windows before it."""

    shards: list[Shard]
    token: int  # the fencing token
    schedule: Schedule
    counts: tuple[int, int]  # the steps and rows of those windows
    epochs: list[int]  # see `AsynchronousSnapshot`
    warmup_steps: int
    sync_points: SyncPoints
    seconds: float  # that the run has lasted
    checkpoints: bool  # whether the centre at the end of an epoch must be sent whole
    last_row: int  # of the run, as the centre counts them
    has_schedule: bool  # whether a learning rate follows the count of steps
    pulls: list[int]  # in a replay: the positions at which the recorded worker read the centre anew
    gain: float = 1.0
    is_controlled: bool = False  # whether the driver may go back, and so must hear of a collapse in time


class SetGain(Message, frozen=True):
    """To an asynchronous worker: multiply what each commit adds to the centre by this."""

    gain: float


class LendOptimizer(Message, frozen=True):
    """To an asynchronous worker: send the optimizer, for the snapshot of that many commits. Nobody waits for it."""

    commits: int


class GoBack(Message, frozen=True):
    """To an asynchronous worker: take this optimizer, and forget what the rule has kept."""

    optimizer: OptimizerState


class Reschedule(Message, frozen=True):
    """To an asynchronous worker: follow this schedule from its `position` on."""

    schedule: Schedule


class Allow(Message, frozen=True):
    """To an asynchronous worker: begin no window once the centre has had this many rows."""

    rows: int


class Welcome(Message, frozen=True):
    """This attempt of the task is the worker."""

    secret: str = ""  # the run's, which opens what the task carries sealed. Only an encrypted link is given it

    def __repr__(self) -> str:
        return "Welcome()"


class Model(Message, frozen=True):
    archive: np.ndarray


class Ping(Message, frozen=True):
    """Sent only to find out whether the connection is there."""


class Dismiss(Message, frozen=True):
    """This attempt is not, or no longer, a worker."""


class Abort(Message, frozen=True):
    """The run has no more use for any worker of this job."""


Command = (
    Ask
    | Regroup
    | Restore
    | PutRows
    | SetRates
    | SetHeld
    | Start
    | SetGain
    | LendOptimizer
    | GoBack
    | Reschedule
    | Allow
    | Welcome
    | Model
    | Ping
    | Dismiss
    | Abort
)


class ToWorker(Message, frozen=True):
    command: Command
