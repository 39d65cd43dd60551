"""The state in which an asynchronous run begins: a checkpoint's, or a new centre made of the model."""

from __future__ import annotations

from msgspec.structs import replace

from distkeras.centre.sharding import cut_to_fit, first_values, shards_for, with_tables
from distkeras.driver.coordinators.base import Coordinator
from distkeras.driver.coordinators.control import State
from distkeras.driver.coordinators.saved_rows import CentreRowSaver
from distkeras.driver.coordinators.supervisor import Kept
from distkeras.driver.reporting.checkpointing import Resumed
from distkeras.errors import DistKerasError
from distkeras.protocol.centre import CentreState, Stored, row_shards
from distkeras.protocol.snapshots import AsynchronousSnapshot, ControlState, ModelState, OptimizerState, StreamState
from distkeras.workers.asynchronous import AsynchronousScheme

_CATCHING_UP = "A slow worker was up to {} epoch{} behind. The next epoch is that much longer, so no row is left out."


class Beginning:
    def __init__(self, run: Coordinator, scheme: AsynchronousScheme, model: ModelState, saver: CentreRowSaver) -> None:
        self._run, self._scheme, self._model, self._saver = run, scheme, model, saver

    def states(self, resumed: Resumed | None, *, is_controlled: bool) -> tuple[Kept, State, ControlState | None]:
        """The first state, the one to go back to if the run collapses, and what a checkpoint knew of its control."""
        recorder, epochs, control = self._run.recorder, self._run.spec.epochs, None
        earlier = resumed.snapshot if resumed and isinstance(resumed.snapshot, AsynchronousSnapshot) else None
        if resumed and resumed.exact and earlier and earlier.epochs[-1] <= epochs and self._has_all(earlier.centre):
            snapshot = replace(earlier, epochs=sorted({*earlier.epochs, epochs}), control=None)
            control = earlier.control
        else:
            snapshot = self._new_snapshot(earlier, self._begin_epoch_again(earlier))
        limit = self._value_limit(snapshot.centre)
        snapshot = replace(snapshot, centre=self._fitted(snapshot.centre, limit))
        rows = self._saver.first(self._model.tables, snapshot.centre, is_resumed=earlier is not None)
        first = Kept(snapshot, rows, recorder.history.commit_log.totals())
        if is_controlled and control and (good := control.good):
            if good.centre.commits >= snapshot.centre.commits or not self._has_all(good.centre):
                return first, State(first, recorder.position, good.optimizer), control
            snapshot = replace(snapshot, centre=self._fitted(good.centre, limit), stream=good.stream)
            rows = self._saver.first(good.tables, snapshot.centre, is_resumed=True)
            return first, State(Kept(snapshot, rows, good.logged), good.position, good.optimizer), control
        own = next(filter(None, snapshot.workers), None)
        optimizer = OptimizerState(own.optimizer, own.steps) if own else OptimizerState(self._model.optimizer, 0)
        return first, State(first, recorder.position, optimizer), control

    def _begin_epoch_again(self, earlier: AsynchronousSnapshot | None) -> int:
        """Move the position back to the epoch that even the slowest rows have reached, and return that."""
        recorder = self._run.recorder
        position = recorder.position.same_epoch_anew(self._run.layout.tally.empty())
        whole = position.epoch if not earlier or earlier.whole_epochs is None else earlier.whole_epochs
        rows = position.began - (owed := max(position.epoch - whole, 0)) * self._run.sync_points.epoch_rows
        recorder.position = replace(position, rows=rows, synced=rows)  # so the next epoch is longer
        if owed:
            recorder.event("catch_up", _CATCHING_UP.format(owed, "s" * (owed > 1)))
        return position.epoch - owed

    def _new_snapshot(self, earlier: AsynchronousSnapshot | None, epoch: int) -> AsynchronousSnapshot:
        """A snapshot whose centre has had no window of this run yet. The rule's state comes from `earlier`."""
        run, scheme, model = self._run, self._scheme, replace(self._model, tables=[])
        rows, commits = run.recorder.position.rows, run.recorder.history.num_commits
        state, spans = scheme.state.read(model), run.layout.trainable.spans
        model, sizes = replace(model, moving=scheme.state.other_moving(model)), (run.group.size, run.launcher.servers)
        shards = shards_for(model, state, spans, scheme.rule, scheme.overlap, run.spec.shard_bytes, *sizes)
        values = first_values(shards, model, state, earlier.centre if earlier and self._fits(earlier.centre) else None)
        return AsynchronousSnapshot(
            workers=[None] * run.group.size,
            centre=CentreState(shards, [Stored(each, commits, rows) for each in values]),
            stream=StreamState(commits, rows),
            epochs=[epoch, run.spec.epochs],
            warmup_steps=0 if earlier else scheme.warmup_steps,
        )

    def _value_limit(self, centre: CentreState) -> int:
        limit = self._run.launcher.value_limit(largest := max(shard.nbytes for shard in centre.shards))
        if self._scheme.rule.whole_variables and limit < largest:
            raise DistKerasError(
                f"The rule takes whole variables, and one needs {largest:,} bytes, but Redis takes values of up to "
                f"{limit:,}. Use a server with a higher `proto-max-bulk-len`, as `redis_url`."
            )
        return limit

    def _fitted(self, centre: CentreState, limit: int) -> CentreState:
        """That centre in shards that suit this run's servers."""
        run = self._run
        return with_tables(cut_to_fit(centre, limit), self._saver.formats, run.group.size, run.launcher.servers)

    def _has_all(self, centre: CentreState) -> bool:
        """Whether a checkpoint's centre holds this run's weights, tables, state and, under `use_ema`, its average."""
        has_state = len(centre.weights("state")) == len(self._scheme.state.read(self._model))
        arrays = {shard.arrays for shard in centre.shards if shard.part == "trainable"}
        return has_state and self._fits(centre) and arrays == {1 + len(self._scheme.rule.centre_state)}

    def _fits(self, centre: CentreState) -> bool:
        """Whether a checkpoint's centre has the same embeddings among its flat weights as this run."""
        size = sum(shard.stop - shard.start for shard in centre.shards if shard.part == "trainable")
        return size == len(self._model.trainable) and bool(row_shards(centre.shards)) == bool(self._run.tables)
