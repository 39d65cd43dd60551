"""What the driver hears: the reports and answers of workers, and the events that a launcher adds."""

from __future__ import annotations

from typing import Literal

import numpy as np

from distkeras.protocol.centre import CentreState, CommitRecord
from distkeras.protocol.codec import Message, Record
from distkeras.protocol.snapshots import Arrays, ModelState, OptimizerState, RowBlock, StepRecords, WorkerState
from distkeras.protocol.tables import Segment

REPORT_SECONDS = 0.2  # between a worker's reports of progress


class Work(Record, frozen=True):
    """The rows that a process has computed, and the time that took without waiting and compiling."""

    rows: int
    seconds: float


class Connected(Message, frozen=True):
    collectives: str = ""  # what carries AllReduce's dense gradients: "nccl" or "host"
    on_host_because: str = ""


class Trained(Message, frozen=True):
    dropped: int  # rows left out, to keep pace
    work: Work


class Validated(Message, frozen=True):
    metrics: np.ndarray
    seconds: float = 0.0


class Given(Message, frozen=True):
    model: ModelState | None = None  # the first synchronous worker speaks for all
    optimizer_slice: Arrays = {}  # if each holds one; see `SplitReplica.slice_state`
    own: WorkerState | None = None


class RowsLoaded(Message, frozen=True):
    lacking: list[int]  # the tables whose files it cannot read


class RowsCounted(Message, frozen=True):
    ids: list[int]  # of each table
    changed: list[int]


class RowsSaved(Message, frozen=True):
    segments: dict[int, Segment]  # of the tables that it could write


class RowsGiven(Message, frozen=True):
    block: RowBlock | None = None  # None after the last


class SmallValues(Message, frozen=True):
    values: list[np.ndarray | None]  # in the order of the question; None for state that the worker does not keep


class Finished(Message, frozen=True):
    host: str
    totals: dict[str, int | float]  # its row of `History.workers`
    work: Work
    exchanges: int
    step_log: StepRecords


_AboutRows = RowsLoaded | RowsCounted | RowsSaved | RowsGiven
Reply = Connected | Trained | Validated | Given | SmallValues | _AboutRows | Finished


class Answer(Message, frozen=True):
    question: int  # the number of the `Ask`
    reply: Reply


class Hello(Message, frozen=True):
    """An attempt of a Spark task has started."""

    launch: int  # which of the run's jobs it belongs to
    attempt: int
    task: int  # Spark's id of the attempt
    host: str


class Standby(Message, frozen=True):
    """A standby task has started, which shows that a slot is free."""

    launch: int


class Heartbeat(Message, frozen=True):
    """Sent at even intervals, also while the worker is inside the user's code."""

    seconds: float  # since it last made progress, or waited for the driver or a peer
    where: str


class Loading(Message, frozen=True):
    rows: int  # that have reached its task so far


class Rows(Record, frozen=True):
    """A worker's share of the training or the validation rows."""

    usable: int  # in an epoch
    held: int  # the usable rows that it has, which `steps_per_epoch` may make more or fewer
    skipped: int
    content: int  # a digest; those of all shares add up to that of all the rows
    placed: int  # a digest of the rows in their places


class Ready(Message, frozen=True):
    """The worker has its rows and its replica."""

    training: Rows
    validation: Rows
    endpoint: str  # where its peers reach it, if they need to
    skipped: np.ndarray  # see `Share.skipped_places`


class Progress(Message, frozen=True):
    """What a synchronous worker has trained on since its last report."""

    rows: int
    metrics: np.ndarray | None


class Commits(Message, frozen=True):
    commits: list[CommitRecord]
    queued_seconds: float = 0.0  # for which they kept the worker waiting behind others


class Readings(Message, frozen=True):
    """Commits without their metrics, sent ahead of `Commits` so that a collapse is seen in time."""

    commits: list[CommitRecord]


class LentOptimizer(Message, frozen=True):
    commits: int  # see `LendOptimizer`
    optimizer: OptimizerState


class Diverged(Message, frozen=True):
    """An asynchronous worker's loss or weights are no longer finite, and it has dropped its work."""

    text: str


class AtSyncPoint(Message, frozen=True):
    """The centre as the commit that passed a sync point left it. It comes before that commit's record."""

    centre: CentreState  # the weights alone, unless a checkpoint is to be made of it
    counters: list[np.ndarray]
    optimizer: Arrays  # at the end of an epoch


class WarmedUp(Message, frozen=True):
    """The warm-up is over, so the other workers may start."""


class ShareDone(Message, frozen=True):
    """An asynchronous worker has come to the end of its schedule."""

    windows: int
    steps: int
    rows: int


class FetchFailed(Message, frozen=True):
    """An asynchronous worker cannot get the rows of its next window. It rests until it has a new schedule."""

    revision: int  # of the one that it has
    position: int
    owner: int
    endpoint: str


class Cut(Message, frozen=True):
    """The worker lost a peer or the centre, and has dropped its work."""

    text: str


class Failed(Message, frozen=True):
    """The worker has raised an exception. See `errors.report_of`."""

    error: str | None
    text: str


Report = (
    Answer
    | Hello
    | Standby
    | Heartbeat
    | Loading
    | Ready
    | Progress
    | Commits
    | Readings
    | LentOptimizer
    | Diverged
    | AtSyncPoint
    | WarmedUp
    | ShareDone
    | FetchFailed
    | Cut
    | Failed
)


class FromWorker(Message, frozen=True):
    rank: int
    generation: int  # of the last `Regroup` that it obeyed
    report: Report


class Lost(Record, frozen=True):
    """These workers are gone, and others will take their places."""

    ranks: list[int]
    what: int | Literal["job", "resize", "more_rows"]  # one worker, or all at once; the last two are no failures
    text: str


class Stalled(Record, frozen=True):
    """These workers live, but have made no progress. It is said again for as long as that lasts."""

    ranks: list[int]
    seconds: float
    where: str  # completes "has made no progress for 60 s"


class Tick(Record, frozen=True):
    """Comes now and then, so that no wait of the driver's is long."""


Event = FromWorker | Lost | Stalled | Tick
