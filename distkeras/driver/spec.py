"""What a run takes, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from distkeras.checkpoints.folder import Folder
from distkeras.data.holdout import Holdout
from distkeras.history.steps import RecordedSteps
from distkeras.model.optimizers.lr_constants import Growth
from distkeras.workers.plan import Scheme

if TYPE_CHECKING:
    import keras

DEFAULT_BATCH = 32  # rows, as in `fit`


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """A trainer's options, with every default resolved. The launcher has the rows and the workers."""

    identity: Sequence[str]  # tells this trainer's checkpoints from another's
    settings: Sequence[str]  # of this kind of trainer, for the line logged at the start
    hint: str  # printed after that line
    scheme: Scheme
    min_share: float
    sparse_updates: bool
    growth: Growth | None  # how the learning rate grows with the number of workers

    model: keras.Model
    given: Mapping[str, Any]  # arguments of `compile` that take the place of the model's own
    custom_objects: Mapping[str, Any] | None
    keep: Callable[[keras.Model], None]  # is given the run's model once it trains, so that an error does not lose it

    began: float = 0.0  # the `time.perf_counter()` of the call
    batch_size: int  # with a `global_batch_size`, the largest of the workers' parts of that
    global_batch_size: int | None
    epochs: int
    steps_per_epoch: int | None
    shuffle: bool
    skip_invalid: bool
    seed: int
    split_seed: int  # of the validation rows, which the members of an ensemble share
    holdout: Holdout  # the way in which a fraction is held out

    validation_every: int | None
    is_compared: bool  # then the untrained model is validated too, and starting up is kept off the clock
    callbacks: Sequence[keras.callbacks.Callback]
    callback_steps: int | None
    verbose: int | str

    checkpoints: Folder | None
    table_dir: str | None  # a local path, or a URI that may hold credentials
    max_failures: int
    snapshot_seconds: float | None
    stall_timeout: float | None
    shard_bytes: int


@dataclass(frozen=True)
class RunResult:
    model: keras.Model
    steps: RecordedSteps
