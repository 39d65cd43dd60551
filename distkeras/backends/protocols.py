"""What workers, the simulator and inference need from a backend. Everything goes in and out as NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from distkeras.arrays import Merge, Moment
from distkeras.data.binding import Batch
from distkeras.data.loading.dataset import Chunk
from distkeras.embeddings.rows import RowSet, SparseGradient

if TYPE_CHECKING:
    import keras

    from distkeras.model.metrics.tally import Tally
    from distkeras.model.optimizers.lr_scaling import ScaledRate
    from distkeras.model.step import OwnStep


Outputs = dict[int | str, np.ndarray]  # the flat outputs by position and, if the model returns a dict, by key too


@dataclass(frozen=True)
class Gradient:
    dense: np.ndarray  # flat
    embeddings: Sequence[SparseGradient] = ()  # of the embeddings that the optimizer steps whole
    tables: Sequence[SparseGradient] = ()  # of those that it steps a row at a time


@dataclass(frozen=True)
class Steps:
    """The result of the steps over a chunk. They end early at a loss that is not finite."""

    weights: np.ndarray
    metrics: np.ndarray  # the state of the loss and the metrics, for these steps alone
    loss: float  # the mean over these steps
    count: int


@dataclass(frozen=True)
class Portion:
    """How much of the combined batch a replica's batch is."""

    rows: float
    divisors: np.ndarray | None = None  # its own and all replicas' together, if `GradientReplica.measures`
    all_divisors: np.ndarray | None = None


class Replica(Protocol):
    """The compiled functions of a model, and the state that is a worker's own.

    The trainable weights are not part of that state: each call is given them, as one flat array.
    """

    warnings: list[str]
    metrics_size: int
    tally: Tally
    scaled_rate: ScaledRate | None
    jit_compile: bool  # whether a call may spend its time compiling, when a batch has a new shape
    no_rows: RowSet  # the empty row set of its tables, which are the embeddings that it takes a row at a time

    def select(self, batches: Iterable[Batch]) -> RowSet:
        """The rows of its tables that training on the batches will touch."""

    def evaluate(self, weights: np.ndarray, moving: np.ndarray, chunks: Iterable[Chunk]) -> np.ndarray:
        """The state of the metrics after `test_step` on each batch."""

    def reseed(self, seed: int, rank: int) -> None:
        """Give this replica its own dropout masks and noise."""

    def own_values(self) -> list[np.ndarray]:
        """The moving weights, the counters and every random state."""

    def set_own_values(self, values: Sequence[np.ndarray]) -> None: ...
    def moving(self) -> np.ndarray: ...
    def set_moving(self, values: np.ndarray) -> None: ...
    def counters(self) -> list[np.ndarray]: ...
    def set_counters(self, values: Sequence[np.ndarray]) -> None: ...
    def set_held(self, values: Mapping[int, np.ndarray]) -> None: ...
    def optimizer_state(self) -> dict[str, np.ndarray]: ...
    def set_optimizer_state(self, state: Mapping[str, np.ndarray]) -> None: ...
    def set_learning_rates(self, rates: Sequence[float | None]) -> None: ...

    def place_rate(self, steps: range, epoch_steps: int) -> None:
        """Tell the `scaled_rate` which steps of the run come next."""

    def variables(self) -> tuple[list[keras.Variable], list[keras.Variable]]:
        """The variables in which one worker's replica differs from another's: the model's, and the optimizer's."""


class LocalReplica(Replica, Protocol):
    """Trains with the model's own `train_step` and optimizer."""

    def train(self, weights: np.ndarray, chunk: Chunk, rows: RowSet) -> Steps:
        """Take a step on each batch. The weights go in and come out as the gathered weights of `rows`."""

    def skip_steps(self, steps: int) -> None:
        """Move the optimizer's count of steps, which its schedule follows."""


class GradientReplica(Replica, Protocol):
    """Takes gradients in one call, and applies the optimizer in another."""

    sliced: bool  # whether it holds the optimizer's state for one slice of the weights, rather than for all
    measures: bool  # whether what the loss is divided by depends on the values in a batch
    moment: Moment | None  # what its optimizer takes of an id's rows in a sparse gradient, beside their sum
    lengths: list[int]  # the number of ids of each embedding in `Gradient.embeddings`

    def divisors(self, batch: Batch | None) -> np.ndarray: ...

    def gradient(
        self, weights: np.ndarray, rows: RowSet, batch: Batch, portion: Portion
    ) -> tuple[Gradient, np.ndarray, float]:
        """This replica's part of the combined gradient, the state of its metrics, and its loss."""

    def no_gradient(self) -> Gradient:
        """The gradient of a replica that has no rows in this step."""

    def apply(self, weights: np.ndarray, gradient: Gradient) -> None:
        """Take one step of the optimizer, in place. Only if not `sliced`."""

    def apply_slice(self, weights: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return a slice of the weights, padded to full length, after one step. Only if `sliced`."""

    def slice_state(self, rank: int) -> dict[str, np.ndarray]:
        """The sliced optimizer's state. Per-weight arrays are flat, under keys such as "momentum/"."""

    def set_slice_state(self, rank: int, state: Mapping[str, np.ndarray]) -> None:
        """Take this worker's slice out of the state of a whole optimizer."""


class Peers(Protocol):
    """The other workers, in the middle of a step. All make the same calls; `site` tells one call from another."""

    @property
    def fraction(self) -> float:
        """This worker's part of the step's rows. What a worker without rows gives is left out."""

    def merge(self, site: int, how: Merge, values: np.ndarray) -> np.ndarray: ...

    def gather(self, site: int, values: np.ndarray) -> np.ndarray:
        """Every worker's values, end to end."""


class SteppingReplica(Replica, Protocol):
    """Takes the model's own step together with its peers, so that all end with the same weights."""

    def step(self, weights: np.ndarray, batch: Batch | None, peers: Peers) -> Steps: ...


class Replicas(Protocol):
    """One model, as whichever kind of replica its worker needs. Ask for one only."""

    def local(self) -> LocalReplica: ...
    def gradient(self, workers: int) -> GradientReplica: ...

    def stepping(self, own: OwnStep, *, eager: bool = False) -> SteppingReplica:
        """If `eager`, it calls its peers from the thread that called it."""


class Objects(Protocol):
    """The backend's part in pickling a live model. The defaults suit one that adds nothing to Keras's objects."""

    def is_variable(self, thing: Any) -> bool:
        """Whether it is a variable of Keras, or one of the backend's own."""

    def variables_inside(self, model: keras.Model) -> list[Any]:
        """The backend's own variables that the model's layers hold out of Keras's sight."""
        return []

    def reduce(self, thing: Any) -> tuple[Any, ...] | None:
        """As `__reduce__` does, for the backend's objects that need it."""

    def attributes_to_send(self, thing: Any, attributes: dict[str, Any]) -> dict[str, Any]:
        """The attributes of one of Keras's objects, without what the backend keeps on it."""
        return attributes

    def revive(self, thing: Any) -> None:
        """Give the copy of an object what `attributes_to_send` left out."""
        return

    def aliases(self, variable: Any) -> list[Any]:
        """The backend's own objects through which a variable's value can be reached, for as long as it lives."""
        return []

    def noticing(self, notice: Callable[[Any], None]) -> AbstractContextManager[Any]:
        """Inside, `notice` is called with each such object before the backend uses it."""
        return nullcontext()

    def call_untraced(self, function: Callable[[], None]) -> None:
        """Call a function whose operations must run at once, even if the caller is being traced or compiled."""


class Swap(Protocol):
    """Exchanges the values of some variables for others, by reference. Values are the backend's own tensors."""

    initial: list[Any]

    def __call__(self, values: list[Any], /) -> list[Any]: ...
