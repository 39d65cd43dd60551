"""The workers of the averaging trainers: a window of local steps, then a mean over all workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from distkeras.arrays import aligned_copy
from distkeras.backends.protocols import LocalReplica
from distkeras.embeddings.ids import LookUp
from distkeras.embeddings.sharding.window import WindowRows, as_arrays
from distkeras.protocol.commands import Restore
from distkeras.protocol.snapshots import Arrays, ModelState, OpenWindow, WorkerState
from distkeras.staleness.averaging import OuterNesterov, weighted_mean
from distkeras.staleness.state import Average, State, merged_state
from distkeras.transport.compression import Compression
from distkeras.workers.base import Planned
from distkeras.workers.context import Pending, WorkerContext
from distkeras.workers.synchronous import STEPS_AT_ONCE, SynchronousWorker


@dataclass(frozen=True)
class AveragingScheme:
    window: int | None
    outer: OuterNesterov | None = None
    adapt_optimizer: Callable[[Any], Any] | None = None
    overlap: bool = False
    compression: Compression | None = None
    state: State = field(default_factory=State)
    averages: tuple[Average, ...] = ()
    combines = share_rows = False

    @property
    def dense_because(self) -> str | None:
        if self.outer:
            return "the outer momentum moves every row (AveragingTrainer has none)"
        return "`overlap` and `compression` take the weights whole" if self.overlap or self.compression else None

    def steps_the_model(self, workers: int) -> bool:
        return workers == 1 and self.outer in (None, OuterNesterov(rate=1, momentum=0))

    def worker(self, context: WorkerContext) -> AveragingWorker:
        replica = context.replicas.local()
        is_plain = context.assignment.workers == 1 or not (self.overlap or self.compression)
        return (AveragingWorker if is_plain else ProgressWorker)(context, replica, self)


class AveragingWorker(SynchronousWorker[LocalReplica]):
    """The rows of a table always get the plain mean, whatever the scheme does with the other weights."""

    def __init__(self, context: WorkerContext, replica: LocalReplica, scheme: AveragingScheme) -> None:
        super().__init__(context, replica, scheme.compression)
        self._scheme = scheme
        self._velocity: np.ndarray | None = None  # of this worker's slice
        self._is_in_window = False  # if so, the replica has the weights so far
        self._window_rows = np.zeros(self.assignment.workers, int)
        self._tables = WindowRows(self.owned)
        self._float8 = scheme.state.where(lambda each: each.kind == "float8")
        self._state = {  # by when it is merged
            "window": scheme.state.where(lambda each: each.is_shared and each.kind != "float8"),
            "sync point": scheme.state.where(lambda each: not each.is_shared),
        }
        self._sums: Arrays = {}  # the sums in that state as they were last merged, if there has been a step since

    def train(self, steps: range, batches: Sequence[range], rows: np.ndarray) -> None:
        first = steps.start
        while first < steps.stop:
            window_end, last = self._end_of_window(first), min(self.end_of_part(first), steps.stop)
            part, first = slice(first - steps.start, last - steps.start), last
            own = [batch for batch in batches[part] if len(batch)]
            planned: Iterable[Planned] = self.planned(self.chunks(own))
            if self.owned.specs:
                planned = list(planned)
                self.lap("data")
                self._fetch([each.look_ups for each in planned])
            start, ended = None if self._is_in_window else self._start(), None
            self._note_sums()
            if own:
                taken = self.train_on(planned, self._tables.stores, start, len(own) if last == window_end else None)
                self.add_progress(taken.metrics)
                ended = np.concatenate(taken.weights) if taken.weights else None
            elif start is not None:
                self.replica.load_weights(start)
            self._is_in_window, self._window_rows = True, self._window_rows + rows[:, part].sum(axis=1)
            if last == window_end:
                self._close_window(ended)

    def reach_sync_point(self) -> None:
        """Only a callback asks for the model in the middle of a window."""
        self._close_window()
        self._merge_state("sync point", self._unsynced_rows.tolist())

    def _close_window(self, ended: np.ndarray | None = None) -> None:
        """`ended` has the replica's weights, if the last step has returned them."""
        if self._is_in_window and self._window_rows.any():
            self.exchanges += 1
            weights, rows = self.replica.weights() if ended is None else ended, self._window_rows.tolist()
            self.lap("compute")
            self._merge_state("window", rows)
            self._merge_tables(rows)
            self._end_window(self._with_largest_scales(weights, rows), rows)
            self._is_in_window, self._window_rows = False, np.zeros_like(self._window_rows)

    def _merge_tables(self, rows: list[int]) -> None:
        """A long window's rows go home in as many rounds as they came in."""
        if self.owned.specs:
            self._await()
            self._tables.hand_in(rows, -(-max(rows) // (STEPS_AT_ONCE * self.assignment.batch_size)))
            self._tables = WindowRows(self.owned)
            self.lap("communication")

    def end_of_part(self, first: int) -> int:
        """The steps from `first` up to this one are taken in one go."""
        return min(first + STEPS_AT_ONCE, self._end_of_window(first))

    def _end_of_window(self, step: int) -> int:
        length = self._scheme.window or self.epoch_steps
        return min(step - step % length + length, self.epoch_steps)

    def thinned(self, rows: np.ndarray, steps: range, paces: np.ndarray) -> np.ndarray:
        """A slow worker takes fewer steps in a window, but always the first."""
        into = np.array(steps) % (self._scheme.window or self.epoch_steps)
        return rows * (np.ceil((into + 1) * paces) > np.ceil(into * paces))

    def own_state(self) -> WorkerState:
        weights = self.replica.weights() if self._is_in_window else None
        window = OpenWindow(weights, self._window_rows, self._velocity, dict(self._sums))
        own = super().own_state()
        carried = own.carried if weights is None else own.carried | as_arrays(self._tables.rows())
        return replace(own, optimizer=self.optimizer_state(), window=window, carried=carried)

    def restore(self, command: Restore) -> None:
        self._sums = {}
        super().restore(command)

    def restore_own(self, own: WorkerState) -> None:
        self._tables = WindowRows(self.owned, own.carried)
        others = {key: value for key, value in own.carried.items() if not key.startswith("rows/")}
        super().restore_own(replace(own, carried=others))
        assert own.window is not None
        self._sums = dict(own.window.sums)
        self._is_in_window = own.window.weights is not None
        self._window_rows, self._velocity = own.window.rows, own.window.velocity
        if own.window.weights is not None:
            self.replica.load_weights(own.window.weights)

    def _fetch(self, steps: Sequence[Sequence[LookUp]]) -> None:
        """Get the rows of the tables that those steps look up."""
        self._tables.fetch(steps)
        self.lap("communication")

    def _start(self) -> np.ndarray:
        """The weights from which the current window began."""
        return self.weights

    def _end_window(self, weights: np.ndarray, rows: list[int]) -> None:
        self.combine(weights, partial(weighted_mean, rows=rows), self._new_slice)
        self._merge_averages(rows, weights if self._scheme.outer else None)

    def _await(self) -> None:
        """Wait for an exchange in the background, if there is one."""

    def _model_with(self, weights: np.ndarray) -> ModelState:
        return ModelState(weights, self.replica.moving(), self.replica.counters(), {})

    def _note_sums(self) -> None:
        for when, state in self._state.items():
            if when not in self._sums and (sums := state.where(lambda each: each.kind == "sum")):
                self._sums[when] = sums.read(self._model_with(self.weights))

    def _merge_state(self, when: str, rows: list[int]) -> None:
        if not (self._state[when] and any(rows)):
            return
        self._await()
        model, sums = self._model_with(self.weights), self._sums.pop(when, None)
        for kind, state in self._state[when].by_kind():
            values = state.read(model)
            if kind == "sum" and self.rank:
                values = values - (values if sums is None else sums)
            model = state.written(model, self.combine(values, partial(merged_state, kind, rows=rows)))
        self.replica.set_moving(model.moving)
        self.replica.set_counters(model.counters)

    def _with_largest_scales(self, weights: np.ndarray, rows: list[int]) -> np.ndarray:
        """The window's weights with the maximum of the workers' float8 state, which Keras counts among the weights."""
        if not self._float8:
            return weights
        self._await()
        ended = self._model_with(weights)
        largest = self.combine(self._float8.read(ended), partial(merged_state, "float8", rows=rows))
        if self._scheme.dense_because:
            self._move_start(lambda start: self._float8.written(replace(ended, trainable=start), largest).trainable)
        return self._float8.written(ended, largest).trainable

    def _move_start(self, move: Callable[[np.ndarray], np.ndarray]) -> None:
        """Change the weights from which the window began, so that a change is not taken for progress."""
        self.weights = move(self.weights)

    def _merge_averages(self, rows: list[int], ended: np.ndarray | None = None) -> None:
        """Under `use_ema`, the mean of the workers' moving averages is the moving average of their mean.

        With the weights at which this worker `ended` the window, the last step counts with the new centre instead.
        """
        if not ((averages := self._scheme.averages) and any(rows)):
            return
        state, own = self.replica.optimizer_state(), []
        for each in averages:
            own.append(state[each.key].reshape(-1).astype(self.weights.dtype))
            if ended is not None and each.span:
                momentum = each.momentum if state[each.steps_key] > 1 else 0.0  # as in Keras
                own[-1] += (1 - momentum) * (self.weights[each.span] - ended[each.span])
        mean = self.combine(np.concatenate(own), partial(weighted_mean, rows=rows))
        parts = zip(averages, np.split(mean, np.cumsum(list(map(len, own)))), strict=False)
        self.replica.set_optimizer_state({each.key: part.reshape(each.shape) for each, part in parts})

    def _new_slice(self, mean: np.ndarray) -> np.ndarray:
        if self._scheme.outer is None:
            return mean
        centre = self.weights[self.own]
        velocity = np.zeros_like(centre) if self._velocity is None else self._velocity
        centre, self._velocity = self._scheme.outer.apply(centre, mean[: len(centre)], velocity)
        return centre


class ProgressWorker(AveragingWorker):
    """Exchanges each window's change of the weights, which unlike the weights can be rounded or arrive late.

    Every worker then moves the whole centre. With overlap, a window's mean is applied at the end of the next window,
    however early it arrives, so that a seed repeats.
    """

    def __init__(self, context: WorkerContext, replica: LocalReplica, scheme: AveragingScheme) -> None:
        super().__init__(context, replica, scheme)
        self._ahead: np.ndarray | None = None  # where the window under way began, if not at the centre
        self._unsent: Callable[[], np.ndarray] | None = None  # an exchange that waits for the next window's rows
        self._pending: Pending[np.ndarray] | None = None
        self._arrived: np.ndarray | None = None

    def reach_sync_point(self) -> None:
        super().reach_sync_point()
        self._take_in()
        self._merge_averages(self._unsynced_rows.tolist())  # only here, as they would double every window's bytes

    def drop_work(self) -> None:
        if self._pending:
            self._pending.cancel()
        self._pending = self._unsent = None

    def own_state(self) -> WorkerState:
        self._await()
        own = super().own_state()
        delayed = {} if self._arrived is None or self._ahead is None else {"mean": self._arrived, "start": self._ahead}
        return replace(own, carried=own.carried | delayed)

    def restore_own(self, own: WorkerState) -> None:
        carried = dict(own.carried)
        self._arrived, self._ahead = carried.pop("mean", None), carried.pop("start", None)
        super().restore_own(replace(own, carried=carried))

    def _start(self) -> np.ndarray:
        return self.weights if self._ahead is None else self._ahead

    def _move_start(self, move: Callable[[np.ndarray], np.ndarray]) -> None:
        super()._move_start(move)
        self._ahead = None if self._ahead is None else move(self._ahead)

    def _end_window(self, weights: np.ndarray, rows: list[int]) -> None:
        start = self._start()
        progress = weights - start
        self._take_in()
        mean = partial(self._sum, progress * (rows[self.rank] / sum(rows)))
        if self._scheme.overlap:
            self._unsent = mean
            if not self.owned.specs:
                self._send()
            self._ahead = aligned_copy(self._foreseen(progress, start - self.weights))
        else:
            self._arrived = mean()
            self._take_in()
        self.lap("communication")

    def _fetch(self, steps: Sequence[Sequence[LookUp]]) -> None:
        """Exchanges cannot run at the same time, so a window's first rows go before the last window's mean."""
        if self._pending:
            self._await()
        super()._fetch(steps)
        self._send()

    def _send(self) -> None:
        if self._unsent:
            self._pending, self._unsent = self.environment.start(self._unsent), None

    def _foreseen(self, progress: np.ndarray, miss: np.ndarray) -> np.ndarray:
        """Guess the next centre, as if every worker had made this one's progress, plus a part of the last guess's miss.

        A window corrects the miss that it began with. Without that part, each guess would overshoot the other way.
        """
        momentum = self._scheme.outer.momentum if self._scheme.outer else 0.0
        return self._moved(progress)[0] + (1 + momentum) / 2 * miss

    def _sum(self, part: np.ndarray) -> np.ndarray:
        if self.compressed:
            return self.compressed.summed(part)
        total = np.empty_like(part)
        self.exchange.all_gather_into(self.exchange.reduce_scatter(part), total)
        return total

    def _await(self) -> None:
        self._send()
        if self._pending:
            self._arrived, self._pending = self._pending.result(), None
            self.lap("communication")

    def _take_in(self) -> None:
        self._await()
        if self._arrived is not None:
            centre, self._velocity = self._moved(self._arrived)
            self.weights, self._arrived, self._ahead = aligned_copy(centre), None, None

    def _moved(self, progress: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        if self._scheme.outer is None:
            return self.weights + progress, None
        velocity = np.zeros_like(progress) if self._velocity is None else self._velocity
        return self._scheme.outer.step(self.weights, progress, velocity)
