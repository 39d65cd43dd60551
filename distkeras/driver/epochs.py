"""The driver's loop over epochs: callbacks, validation and history, in the order of Keras's `fit`."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from msgspec.structs import replace

from distkeras.driver.callbacks.hooks import Hooks
from distkeras.driver.callbacks.resumable import ResumableHooks
from distkeras.driver.coordinators.base import Arrival, Coordinator
from distkeras.driver.planning import Prepared, describe_scaling
from distkeras.driver.reporting.checkpointing import Resumed
from distkeras.driver.reporting.diagnostics import skipped_rows, stragglers
from distkeras.driver.reporting.progress import describe_run
from distkeras.driver.reporting.recorder import Recorder
from distkeras.driver.spec import RunResult, RunSpec
from distkeras.history.steps import RecordedSteps
from distkeras.model import internals
from distkeras.model.metrics.tally import InTurn
from distkeras.model.optimizers.internals import step_counter
from distkeras.model.optimizers.traits import leaf_optimizers
from distkeras.model.variables import as_array
from distkeras.protocol.progress import SyncPoints
from distkeras.protocol.reports import Validated

_VALIDATION_BYTES = 2**24  # of recorded updates, that the workers send at once


class EpochLoop:
    def __init__(self, spec: RunSpec, prepared: Prepared, coordinator: Coordinator, recorder: Recorder) -> None:
        self._spec, self._coordinator, self._recorder, self._history = spec, coordinator, recorder, recorder.history
        self._assignment, self._layout, self._model = prepared.plan.assignment, prepared.layout, prepared.layout.model
        self._plan, self._notes, self._scaling = prepared.plan, prepared.notes, prepared.plan.scaling
        self._has_started = False
        self.leaves_model = False  # whether the trainer is to hold the copy, however the run ends
        if recorder.checkpoints:
            self._hooks: Hooks = ResumableHooks(spec, prepared, coordinator.mirror, recorder)
        else:
            self._hooks = Hooks(spec, prepared, coordinator.mirror)

    def run(self) -> RunResult:
        with ExitStack() as stack:
            stack.enter_context(closing(self._hooks))
            try:
                return self._run(stack)
            except BaseException as error:
                self._leave_model(error)
                raise

    def _run(self, stack: ExitStack) -> RunResult:
        spec, model, recorder, interrupts = self._spec, self._model, self._recorder, self._coordinator.interrupts
        self._history.directions = {f"val_{name}": up for name, up in internals.directions(model).items()}
        recorder.progress.say(describe_run(self._history, self._assignment, spec.settings))
        if spec.hint:
            recorder.progress.say(spec.hint)
        if spec.skip_invalid and self._assignment.routed_rows < self._assignment.training_rows:
            self._route_enough_rows()
        resumed = recorder.resume(self._coordinator.group.await_everyone()) if spec.checkpoints else None
        for kind, text in self._notes:
            recorder.event(kind, text)
        model.stop_training = False
        logs = self._hooks.begin_training()
        backed_up = internals.initial_epoch(model)
        recorder.position = recorder.position if resumed else replace(recorder.position, epoch=backed_up)
        epochs = range(0) if resumed and model.stop_training else range(recorder.position.epoch, spec.epochs)
        with closing(recorder.progress):
            for epoch in epochs:
                interrupts.check()
                self._hooks.begin_epoch(epoch)
                if epoch == epochs.start:  # only now, so that the first step has the callbacks' learning rate
                    self._start(resumed)
                    stack.enter_context(interrupts.put_off())
                logs = self._epoch(epoch)
                if model.stop_training:
                    break
        self._coordinator.mirror.load()
        self._coordinator.mirror.check()
        interrupts.check()
        spec.keep(model)
        self.leaves_model = not spec.is_compared
        steps = self._finish(None if epochs else resumed)
        for optimizer, variables in self._layout.parts.optimizers:
            if optimizer is model.optimizer:  # `fit` knows of no others
                optimizer.finalize_variable_values(variables)
        self._hooks.call("on_train_end", logs=logs)
        for table in self._coordinator.mirror.tables:
            table.check()
        model.reset_metrics()
        return RunResult(model, steps)

    def _route_enough_rows(self) -> None:
        """Only the workers can tell which rows are invalid. If too few are left, they start again with more."""
        group, plan = self._coordinator.group, self._plan
        while more := plan.assignment.with_more_rows([report.training.held for report in group.await_everyone()]):
            text = f"Too many of {plan.assignment.routed_rows:,} rows are invalid, so {more.routed_rows:,} are read."
            plan = dataclasses.replace(plan, assignment=more)
            group.relaunch(plan, text)
            self._recorder.start_timing()

    def _leave_model(self, error: BaseException) -> None:
        """Bring the model that the trainer holds as far as it can be had, and say so."""
        if not self._has_started or self._spec.is_compared:
            return
        epochs = self._coordinator.salvage(error) / self._coordinator.sync_points.epoch_rows
        self._model.reset_metrics()
        line = f"`trainer.model` holds the model as it was after {epochs:.4g} epoch{'' if epochs == 1 else 's'}."
        self._recorder.progress.say(line)
        error.add_note(line)

    def _start(self, resumed: Resumed | None) -> None:
        spec, coordinator = self._spec, self._coordinator
        has_state = resumed or any(as_array(step_counter(leaf)) for leaf in leaf_optimizers(*self._layout.optimizers))
        model = self._layout.read(optimizer=bool(has_state))
        model = replace(model, tables=coordinator.mirror.first_tables())
        coordinator.mirror.agree()
        coordinator.pass_on_changes()
        rows, steps = self._assignment.epoch_rows, self._assignment.epoch_steps
        if coordinator.needs_everyone():  # only all of them together know how many rows are usable
            ready = coordinator.group.await_everyone()
            shares = [report.training.held for report in ready]
            rows, steps = self._assignment.rows_for(shares), self._assignment.steps_for(shares)
            if not resumed:
                for detail in skipped_rows(ready):
                    warnings.warn(detail, stacklevel=2)
                    self._history.add("events", {"seconds": 0.0, "kind": "skipped_rows", "detail": detail})
        if self._scaling:
            self._recorder.event("learning_rate", describe_scaling(self._scaling, self._layout, steps))
        hooks_every = coordinator.rows_between_hooks() if self._hooks.has_batch_hooks else None
        coordinator.start(model, SyncPoints(rows, spec.validation_every, hooks_every), resumed)
        coordinator.timer.restart()
        spec.keep(self._model)
        self._has_started, self.leaves_model = True, not spec.is_compared
        if spec.is_compared and not resumed:
            self._validate(0.0)

    def _epoch(self, epoch: int) -> dict[str, Any]:
        recorder, hooks, epoch_rows = self._recorder, self._hooks, self._coordinator.sync_points.epoch_rows
        end = recorder.position.began + epoch_rows
        recorder.progress.begin_epoch(epoch, epoch_rows)
        arrival = self._train_until(end)
        self._coordinator.keep_model()
        logs = recorder.training_logs()
        if self._assignment.validation_rows and arrival.has_model:
            hooks.call("on_test_begin")
            hooks.call_batch("on_test_batch_begin", 0)
            results = self._validate(arrival.seconds)
            last = (self._assignment.validation_rows - 1) // self._assignment.step_rows
            hooks.call_batch("on_test_batch_end", last, results.copy)
            hooks.call("on_test_end", logs=results)
            logs |= {f"val_{name}": value for name, value in results.items()}
        rows = recorder.position.into_epoch
        self._history.add_epoch(epoch + 1, arrival.seconds, rows - recorder.position.dropped, logs)
        recorder.progress.make_room()
        is_whole = recorder.position.rows == end and not self._model.stop_training
        try:
            hooks.end_epoch(epoch, logs)
        finally:
            logged = self._history.amend_epoch(logs, hooks.logged())
            recorder.progress.end_epoch(epoch, rows, recorder.when(arrival.seconds), logged)
        recorder.position = recorder.position.next_epoch(self._layout.tally.empty())
        if self._spec.checkpoints and is_whole:  # a stop from an earlier hook comes again when the run is resumed
            self._coordinator.checkpoint()
        return logs

    def _train_until(self, end: int) -> Arrival:
        """Go from one sync point or batch hook to the next until `end` rows are trained on, or a callback stops."""
        recorder, coordinator, hooks = self._recorder, self._coordinator, self._hooks
        arrival, at_hook = Arrival(recorder.elapsed()), True
        while recorder.position.synced < end and not self._model.stop_training:
            if at_hook:
                hooks.begin_batch(coordinator.next_step())
            coordinator.pass_on_changes()
            coordinator.mirror.expire()
            arrival = coordinator.advance()
            if arrival.step is not None:
                hooks.call_batch("on_train_batch_end", arrival.step, recorder.training_logs)
            at_hook = arrival.step is not None
            is_due = arrival.validates and recorder.position.rows < end
            if is_due and arrival.has_model and not self._model.stop_training:
                coordinator.keep_model()
                self._validate(arrival.seconds, is_shown=True)
        return arrival

    def _validate(self, seconds: float, *, is_shown: bool = False) -> dict[str, Any]:
        self._coordinator.interrupts.check()
        self._coordinator.pass_on_changes()
        began, answers = self._recorder.elapsed(), list[Validated]()
        results = self._layout.results_over(self._validation_states(answers))
        pause = self._coordinator.pause(answers, self._recorder.elapsed() - began)
        seconds = max(seconds, self._coordinator.caught_up_at)
        logs = {f"val_{name}": value for name, value in results.items()}
        self._recorder.validated(seconds, logs, pause, is_shown=is_shown)
        return results

    def _validation_states(self, answers: list[Validated]) -> Iterator[np.ndarray]:
        """Ask for all batches at once, or for some at a time if their updates of metrics travel. Fills `answers`."""
        tally, assignment = self._layout.tally, self._assignment
        batches = -(-assignment.validation_rows // (assignment.batch_rows(training=False) * assignment.workers))
        in_turn = InTurn(tally, assignment.workers)  # which is how the batches were dealt out
        first, count = 0, 1 if tally.replayed else batches
        while first < batches:
            new = self._coordinator.validate(first, first + count if first + count < batches else None)
            answers += [replace(answer, metrics=tally.empty()) for answer in new]
            yield from (in_turn.add(rank, answer.metrics) for rank, answer in enumerate(new))
            size = sum(answer.metrics.nbytes for answer in new)
            first, count = first + count, max(count * _VALIDATION_BYTES // size, 1)
        yield in_turn.rest()

    def _finish(self, already_done: Resumed | None) -> RecordedSteps:
        """Record the workers' last reports. If a resumed run had nothing to train, the checkpoint has their counts."""
        reports = self._coordinator.group.finish()
        for rank, own in enumerate(already_done.snapshot.workers if already_done and already_done.exact else ()):
            if own and rank in reports:
                totals = reports[rank].totals | {"rows": own.rows, "steps": own.steps}
                reports[rank] = replace(reports[rank], totals=totals, exchanges=own.exchanges, step_log=own.step_log)
        for rank, report in reports.items():
            known = {"ready_seconds": self._recorder.ready_seconds[rank], **self._coordinator.worker_totals(rank)}
            self._history.add("workers", {"worker": rank, **report.totals, **known})
        for detail in stragglers(reports):
            self._recorder.event("straggler", detail)
        updates = self._history.num_commits or max((report.exchanges for report in reports.values()), default=0)
        logs = [report.step_log for report in reports.values()]
        return RecordedSteps(updates, logs, self._layout.metric_lister(), self._layout.tally.of_logs)
