"""What workers, the simulator and inference need from a backend. Everything goes in and out as NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from distkeras.arrays import Merge, Moment
from distkeras.data.binding import Batch
from distkeras.data.loading.dataset import Chunk
from distkeras.embeddings.ids import LookUp
from distkeras.embeddings.rows import Rows
from distkeras.protocol.tables import TableSpec

if TYPE_CHECKING:
    import keras

    from distkeras.model.metrics.tally import Tally
    from distkeras.model.optimizers.lr_scaling import ScaledRate
    from distkeras.transport.devices import Device


Waiting = Callable[[], AbstractContextManager[Any]]
SparseGradient = tuple[np.ndarray, np.ndarray]  # of an embedding: indices, which may repeat, and a row for each
Outputs = dict[str, np.ndarray]  # what `predict_step` returns, flat and by name


@dataclass(frozen=True)
class Steps:
    """The result of the steps over a chunk. They end early at a loss that is not finite."""

    metrics: np.ndarray  # the state of the loss and the metrics, for these steps alone
    loss: float  # the mean over these steps
    count: int
    weights: Sequence[np.ndarray] = ()  # if asked for: a flat array for each variable, which no later step changes


class Replica(Protocol):
    """The compiled functions of a model, and the state that is a worker's own.

    The trainable weights stay in the backend from call to call. They come and go as one flat array.
    No replica keeps a table. A call is given `rows`: for each table, at least those of its `look_ups`, by ascending id.
    """

    tally: Tally
    scaled_rate: ScaledRate | None
    jit_compile: bool  # whether a call may spend its time compiling, when a batch has a new shape
    is_eager: bool
    tables: Sequence[TableSpec]

    def look_ups(self, batches: Sequence[Batch], method: str) -> list[LookUp]:
        """What `train_step` or `test_step` on those batches will look up in each table."""

    def evaluate(
        self, weights: np.ndarray, moving: np.ndarray, chunks: Iterable[Chunk], rows: Sequence[Rows] = ()
    ) -> np.ndarray:
        """The state of the metrics after `test_step` on each batch. The rows need no state."""

    def skip_steps(self, steps: int) -> None:
        """Move the optimizer's count of steps, which its schedule follows."""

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

    def variables(self) -> list[Any]:
        """The variables in which one worker's replica differs from another's."""


class LocalReplica(Replica, Protocol):
    """Trains with the model's own `train_step` and optimizer."""

    def load_weights(self, weights: np.ndarray) -> None:
        """No step writes to that array. The backend may be reading it until the next step has ended."""

    def weights(self) -> np.ndarray: ...

    def train(
        self, chunk: Chunk, rows: Sequence[Rows] = (), start: np.ndarray | None = None, reads: bool = False
    ) -> Steps:
        """Take a step on each batch. With tables that is one step, which changes the values of `rows` in place.

        First it loads `start`, if that is given, and last it `reads` the weights. That is quicker than in other calls.
        """


class Bucket(NamedTuple):
    """Some dense gradients that travel together."""

    name: str  # tells optimizers apart
    number: int
    size: int


class Collectives(Protocol):
    """The other workers, as a step of AllReduce calls them. All make the same calls, in the same order.

    A worker that has no rows takes the step on stand-in rows. What it gives is left out.
    For a replica that has a `device`, the values of a bucket may also be the backend's tensors.
    """

    rank: int
    rows: list[int]  # of each worker, in this step

    def meet(self, site: int, flags: np.ndarray) -> np.ndarray:
        """Raise unless all workers are at the same `site` of their steps. Returns the maximum of their flags."""

    def merge(self, how: Merge, values: np.ndarray) -> np.ndarray:
        """Merge the workers' flat values."""

    def gather(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Give this worker's rows of some arrays, and get those of the combined batch, in its order."""

    def own_rows(self, array: np.ndarray) -> np.ndarray:
        """This worker's rows of an array that has the combined batch's."""

    def scatter(self, array: np.ndarray) -> np.ndarray:
        """Like `own_rows`, of the sum of the workers' arrays."""

    def send_gradient(self, bucket: Bucket, gradient: np.ndarray) -> None:
        """Begin a `reduce_scatter`. It waits for nobody."""

    def own_sum(self, bucket: Bucket) -> np.ndarray:
        """End it. Returns this worker's slice of the summed gradient, padded to the longest."""

    def send_slice(self, bucket: Bucket, own: np.ndarray) -> None:
        """Begin an `all_gather`. It waits for nobody."""

    def whole(self, bucket: Bucket) -> np.ndarray:
        """End it. Returns every worker's slice, as one vector."""

    def abort(self) -> None:
        """After an error: drop the buckets that are under way."""

    def own_slice(self, vector: np.ndarray) -> np.ndarray:
        """This worker's slice of a vector that it has itself, padded to the longest."""

    def shared_look_up(self, gradient: SparseGradient) -> SparseGradient:
        """Add up the gradient of a look-up that all workers make alike. One gets the sum, and the others no rows."""

    def embeddings(
        self, gradients: Sequence[SparseGradient], lengths: Sequence[int], moment: Moment | None
    ) -> list[SparseGradient]:
        """Combine sparse gradients for all workers. See `embeddings.gradients.combined`."""

    def hand_in(self, tables: Sequence[int], gradients: Sequence[SparseGradient]) -> list[SparseGradient]:
        """Give the gradients of those tables to the rows' owners, and get those of this worker's rows.

        Indices are into the step's `rows`. A dense gradient has every index once, also those that this worker did not
        look up. What arrives is not added up, and comes in the order of the workers.
        """


class SplitReplica(Replica, Protocol):
    """Takes the model's step together with its peers, so that all end with the weights of the combined batch.

    The weights stay in the backend from step to step.
    """

    owns_rows: bool  # whether a row is stepped by its owner alone. If not, all workers step the same `rows`, alike
    aligns: bool  # whether a step pads its batch to the longest row of the combined batch
    repeats: bool  # whether `steps` may be called
    is_on_gpu: bool
    device: Device | None  # on which the buckets stay, if the other workers' can too
    on_host_because: str  # why there is no such device
    can_be_shared: bool  # whether several workers' steps can be under way on it at once, each with its own variables

    def weights(self) -> np.ndarray: ...
    def set_weights(self, rank: int, weights: np.ndarray) -> None: ...

    def step(
        self, groups: Sequence[Batch], peers: Collectives, rows: Sequence[Rows] = (), waiting: Waiting = nullcontext
    ) -> tuple[np.ndarray, float]:
        """Step on a batch, on the `groups` of a batch that runs by shape, or on no rows.

        Returns this worker's part of the metrics' state, and its loss. It calls its peers inside `waiting`.
        It changes the values of `rows` in place. They are right only for the rows whose gradients it got. Stand-in
        rows, for a worker that has no `groups`, need none.
        """

    def steps(self, batches: Batch, peers: Collectives) -> list[tuple[np.ndarray, float]]:
        """Like `step` on each of several batches, which lie end to end. Each step has the same `peers.rows`.

        The steps end early at a loss that is not finite.
        """

    def sent_ahead(self, batches: Batch, rows: int) -> Batch:
        """Copy batches of `rows` to the GPU, for `steps`. Another thread may call this during a step."""

    def unmerged(self) -> list[tuple[str, np.ndarray]]:
        """By name, the variables that no step is known to write, and that all workers must therefore have alike."""

    def slice_state(self, rank: int) -> dict[str, np.ndarray]:
        """The sliced optimizers' state. Under "momentum/3" is this worker's flat piece of that array, if any."""

    def set_slice_state(self, rank: int, state: Mapping[str, np.ndarray]) -> None:
        """Take this worker's slices out of the state of whole optimizers."""


@dataclass(frozen=True)
class Team:
    """What a `SplitReplica` must know of its run."""

    workers: int
    compresses: bool = False
    is_shared: bool = False  # whether other workers of the process take their steps while this one waits
    is_eager: bool = False  # whether to compile nothing, whatever the model says


class Replicas(Protocol):
    """One model, as whichever kind of replica its worker needs. Ask for one only."""

    def local(self) -> LocalReplica: ...
    def split(self, team: Team) -> SplitReplica: ...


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

    def exported(self, layer: keras.Layer) -> dict[str, bytes]:
        """The files of the SavedModel that a layer has loaded, by their paths within its folder."""
        return {}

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
