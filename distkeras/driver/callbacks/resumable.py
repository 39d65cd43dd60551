"""The hooks of a run with checkpoints, which go on from where a checkpoint's callbacks were.

A callback also holds what cannot be stored, such as an open file or a progress bar. So the hooks that had begun the
run, the epoch and the batch are called again, and the stored state and model are then put over what they have done.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import cast

import keras
import numpy as np

from distkeras.checkpoints.format import StoredCallback, StoredCallbacks
from distkeras.driver.callbacks.hooks import Callbacks, Hooks, Logs
from distkeras.driver.callbacks.mirror import Mirror
from distkeras.driver.callbacks.table_mirror import DynamicMirror
from distkeras.driver.planning import Prepared
from distkeras.driver.reporting.recorder import Recorder
from distkeras.driver.resuming.callback_state import CallbackState
from distkeras.driver.spec import RunSpec
from distkeras.embeddings.files import TableFiles
from distkeras.embeddings.versions import Version
from distkeras.errors import CheckpointError
from distkeras.model import internals
from distkeras.model.inspection import patched
from distkeras.model.metrics.plain_data import packed, unpacked
from distkeras.protocol.snapshots import Arrays
from distkeras.protocol.tables import StoredTable

_OF_ONE_CALL = ("distkeras", "mlflow")  # packages whose callbacks log each call of `train` apart
_STOPPED = np.True_  # in `stop_training`, so that it shows when a second callback sets it to True


class ResumableHooks(Hooks):
    def __init__(self, spec: RunSpec, prepared: Prepared, mirror: Mirror, recorder: Recorder) -> None:
        super().__init__(spec, prepared, mirror)
        assert recorder.checkpoints is not None
        self._recorder, self._checkpoints, self._model = recorder, recorder.checkpoints, prepared.layout.model
        self._epochs, self._step_rows = spec.epochs, prepared.plan.assignment.step_rows
        self._own_history = [each for each in self.callbacks if not any(each is given for given in spec.callbacks)]
        of_model = {id(each) for each in (*mirror.variables, *self._model.variables, *spec.model.variables)}
        of_model |= {id(layer) for model in (self._model, spec.model) for layer in internals.all_layers(model)}
        kept = [each for each in spec.callbacks if type(each).__module__.partition(".")[0] not in _OF_ONE_CALL]
        self._states = [CallbackState(callback, of_model) for callback in kept]
        self._before: dict[CallbackState, Arrays] = {}  # see `StoredCallback.before`
        self._logs: Logs = {}
        self._in_epoch = False
        self._not_in_epoch: Callbacks | None = None  # if the others have begun the epoch that comes next
        self._not_in_batch: Callbacks | None = None  # the same for a batch
        self._undo = ExitStack()
        self._tables, self._dynamic = mirror.tables, [each for each in mirror.tables if isinstance(each, DynamicMirror)]
        self._versions: list[Version] = []  # of tables, which arrays that came from the checkpoint name
        self._checkpoints.callbacks = self._stored

    def begin_training(self) -> Logs:
        """Callbacks that the checkpoint knows begin with the script's model, as they did. New ones see its own."""
        if not self._checkpoints.is_resuming:
            self._begin(self.callbacks)
            return {}
        if (stored := self._checkpoints.stored_callbacks) is None:
            stored = self._without_state()
        known = self._matched(stored)
        self._restore_versions(stored)
        old = [state.callback for state in known]
        new = [each for each in self.callbacks if not any(each is one for one in old)]
        self._keep_logs({id(state.callback): each for state, each in known.items()})
        self._begin(old)
        self._load_model()
        self._fill_history()
        self._logs = unpacked(stored.logs.tobytes())
        write = partial(CallbackState.write, has_other_length=stored.epochs != self._epochs)
        lost = [name for state, each in known.items() for name in write(state, each.before)]
        if stored.in_epoch:
            self._reopen_epoch(known)
            lost = [name for state, each in known.items() for name in write(state, each.before | each.since)]
            self._not_in_epoch = self._not_in_batch = new
        elif stopping := [state.callback for state, each in known.items() if each.has_stopped]:
            self._run(stopping, "on_epoch_end", self._recorder.position.epoch - 1, self._logs)
        if lost:
            text = f"{', '.join(lost)} held more than plain data, and is as `on_train_begin` has left it."
            self._recorder.event("callback_state", text)
        self._load_model(for_the_last_time=True)
        self._begin(new)
        return self._logs

    def begin_epoch(self, epoch: int) -> None:
        callbacks, self._not_in_epoch, self._in_epoch = self._not_in_epoch, None, True
        self._before = {state: state.read() for state in self._states} | ({} if callbacks is None else self._before)
        self.call("on_epoch_begin", epoch, of=callbacks)

    def begin_batch(self, batch: int) -> None:
        callbacks, self._not_in_batch = self._not_in_batch, None
        self.call_batch("on_train_batch_begin", batch, of=callbacks)

    def close(self) -> None:
        self._undo.close()
        self._versions.clear()
        super().close()

    def _end_epoch(self, epoch: int, logs: Logs) -> None:
        """Note which callbacks stop the run. They are asked again on resuming, as their settings may have changed."""
        self._before, self._logs, self._in_epoch = {}, logs, False
        for callback in self.callbacks:
            state = next((each for each in self._states if each.callback is callback), None)
            before = state.read() if state else {}
            self._run([callback], "on_epoch_end", epoch, logs)
            if self._model.stop_training and self._model.stop_training is not _STOPPED:
                self._before |= {state: before} if state else {}
                self._model.stop_training = _STOPPED
        self._model.stop_training = bool(self._model.stop_training)

    def _stored(self) -> StoredCallbacks:
        each = []
        for state in self._states:
            now, has_stopped = state.read(), state in self._before and not self._in_epoch and self._model.stop_training
            before = self._before[state] if self._in_epoch or has_stopped else now
            since = {path: data for path, data in now.items() if self._in_epoch and data is not before.get(path)}
            each.append(StoredCallback(state.identity, before, since, has_stopped, _log_of(state.callback)))
        logs = {name: value for name, value in self._logs.items() if isinstance(value, float | int | str | np.ndarray)}
        tables = self._named_tables([data for one in each for data in (*one.before.values(), *one.since.values())])
        return StoredCallbacks(each, self._in_epoch, self._epochs, np.frombuffer(packed(logs), np.uint8), tables)

    def _named_tables(self, state: Sequence[np.ndarray]) -> dict[str, StoredTable]:
        """The earlier tables whose names are in that state, as in the `best_weights` of an EarlyStopping."""
        named = {
            f"{table.spec.layer}/{version.name.hex()}": version
            for table in self._dynamic
            for version in table.versions
            if any(version.name in data.tobytes() for data in state)
        }
        self._versions = [version for version in self._versions if version in named.values()]
        return {key: cast(TableFiles, version.table).stored for key, version in named.items()}

    def _restore_versions(self, stored: StoredCallbacks) -> None:
        tables = {table.spec.layer: table for table in self._dynamic}
        for key, rows in stored.tables.items():
            layer, _, name = key.partition("/")
            self._versions.append(tables[int(layer)].version_of(bytes.fromhex(name), rows))

    def _load_model(self, *, for_the_last_time: bool = False) -> None:
        model = self._checkpoints.load_model(for_the_last_time=for_the_last_time)
        for table, stored in zip(self._tables, model.tables, strict=True):
            table.follow(stored)

    def _begin(self, callbacks: Callbacks) -> None:
        self.call("on_train_begin", of=callbacks)
        for state in self._states:
            if any(state.callback is each for each in callbacks):
                state.note_beginning()

    def _without_state(self) -> StoredCallbacks:
        """Checkpoints before version 5 have no callbacks. Those then begin anew, with the checkpoint's model."""
        self._load_model()
        each = [StoredCallback(state.identity, {}) for state in self._states]
        return StoredCallbacks(each, self._checkpoints.was_in_epoch, self._epochs, np.frombuffer(packed({}), np.uint8))

    def _matched(self, stored: StoredCallbacks) -> dict[CallbackState, StoredCallback]:
        """Pair the callbacks with the stored ones of the same identity, in order."""
        left, known = dict(enumerate(stored.each)), {}
        for state in self._states:
            if places := [place for place, each in left.items() if each.identity == state.identity]:
                known[state] = left.pop(places[0])
        for each in known.values():
            monitors = [name for name in each.identity[1:] if name.startswith("val_")]
            if monitors and each.before and self._checkpoints.has_other_validation:
                raise CheckpointError(
                    f"The checkpoint's {each.identity[0]} has its best `{monitors[0]}` from other validation rows, so "
                    "the two cannot be compared. Validate on the same rows, or go on from `distkeras.load_checkpoint` "
                    "with another `checkpoint_dir`."
                )
        if gone := [each.identity[0] for each in left.values() if each.before or each.since]:
            text = f"The checkpoint has the state of {', '.join(gone)}, but this run has no such callback"
            self._recorder.event("callback_state", f"{text}, or one that monitors something else.")
        return known

    def _reopen_epoch(self, known: dict[CallbackState, StoredCallback]) -> None:
        callbacks, position = [state.callback for state in known], self._recorder.position
        self._before = {state: state.read() for state in known}
        self.call("on_epoch_begin", position.epoch, of=callbacks)
        self.call_batch("on_train_batch_begin", position.into_epoch // self._step_rows, of=callbacks)

    def _keep_logs(self, known: dict[int, StoredCallback]) -> None:
        """A CSVLogger appends to its file, without the rows that it wrote after the checkpoint."""
        for callback in self.callbacks:
            if isinstance(callback, keras.callbacks.CSVLogger):
                for name in ("append", "append_header"):
                    self._undo.enter_context(patched(callback, name, True))
                stored, now = known[id(callback)].log if id(callback) in known else None, _log_of(callback)
                if stored and now and stored[0] == now[0] and _goes_on(*stored, self._recorder.position.epoch):
                    os.truncate(*stored)

    def _fill_history(self) -> None:
        """Give `model.history` the earlier epochs."""
        epochs = self._recorder.history.epochs
        for callback in self._own_history:
            callback.history = epochs.drop(columns=["epoch", "seconds", "rows"]).to_dict("list")


def _goes_on(path: str, size: int, epoch: int) -> bool:
    """Whether what a log has beyond that size is the rows from that epoch on, and not those of another run."""
    with open(path, "rb") as file:
        file.seek(size)
        rest = file.read()
    numbers = [int(number) for number in re.findall(rb"(?m)^\d+", rest)]
    return bool(rest) and numbers == list(range(epoch, epoch + len(numbers)))


def _log_of(callback: keras.callbacks.Callback) -> tuple[str, int] | None:
    """The path and the size of a CSVLogger's file, if that is a local one."""
    if isinstance(callback, keras.callbacks.CSVLogger):
        with suppress(OSError):
            return os.path.abspath(callback.filename), os.path.getsize(callback.filename)
    return None
