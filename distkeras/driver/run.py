"""One run, from top to bottom."""

from __future__ import annotations

from contextlib import ExitStack, closing

from distkeras.checkpoints.locations import without_secrets
from distkeras.driver.callbacks.access import as_driver
from distkeras.driver.callbacks.original import lock_of
from distkeras.driver.coordinators.asynchronous import AsynchronousCoordinator
from distkeras.driver.coordinators.base import Coordinator
from distkeras.driver.coordinators.synchronous import SynchronousCoordinator
from distkeras.driver.epochs import EpochLoop
from distkeras.driver.interrupts import Interrupts
from distkeras.driver.launcher import Launcher
from distkeras.driver.planning import prepare, sent_again
from distkeras.driver.reporting.checkpointing import Checkpointing
from distkeras.driver.reporting.recorder import Recorder
from distkeras.driver.run_folder import RunFolder
from distkeras.driver.spec import RunResult, RunSpec
from distkeras.history.history import History
from distkeras.workers.asynchronous import AsynchronousScheme


@as_driver()
def run(spec: RunSpec, launcher: Launcher, history: History) -> RunResult:
    """`history` is the caller's, so that it can be read during the run and after an error."""
    with lock_of(spec.model):
        prepared = prepare(spec, launcher.tables, launcher.workers, simulated=launcher.simulated)
    with ExitStack() as removal, ExitStack() as stack:
        folder = removal.enter_context(closing(RunFolder(spec.table_dir, spec.checkpoints)))
        checkpoints = None
        if spec.checkpoints:
            checkpoints = Checkpointing(spec.checkpoints, spec, prepared, folder, launcher.tables)
        if checkpoints and checkpoints.replaced:
            prepared = sent_again(prepared)
        launcher.launch(prepared.plan, prepared.archive)
        recorder = Recorder(spec, prepared, launcher.now, history, checkpoints, folder)
        family = AsynchronousCoordinator if isinstance(spec.scheme, AsynchronousScheme) else SynchronousCoordinator
        coordinator = stack.enter_context(closing(family(spec, prepared, launcher, recorder)))
        loop = EpochLoop(spec, prepared, coordinator, recorder)
        try:
            result = loop.run()
        except BaseException as error:
            if loop.leaves_model:
                _keep_tables(coordinator, removal)
                for line in coordinator.keeper.stranded:
                    error.add_note(line)
            raise
        if loop.leaves_model:
            _keep_tables(coordinator, removal)
            coordinator.keeper.check_kept()
        return result


def _keep_tables(coordinator: Coordinator, removal: ExitStack) -> None:
    """Move the copy's tables out of the run's segments. If that fails, call off the `removal` of those."""
    with Interrupts(coordinator.model_bytes).put_off():
        try:
            with ExitStack() as despite_errors:
                for table in reversed(coordinator.mirror.tables):
                    despite_errors.callback(table.close)
        except BaseException as error:
            removal.pop_all()
            place = without_secrets(coordinator.recorder.folder.location)
            error.add_note(f"`trainer.model` may lack some rows of its tables. The run's own were left in {place}.")
            raise
