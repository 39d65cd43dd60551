"""Writes a run's checkpoints, and decides whether a run may resume from one."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from distkeras.checkpoints.folder import Folder
from distkeras.checkpoints.format import Checkpoint, StoredCallbacks
from distkeras.checkpoints.history import HistoryStore
from distkeras.data.holdout import HeldOut
from distkeras.driver.planning import Prepared
from distkeras.driver.resuming import identity, migrating, row_order
from distkeras.driver.resuming.makeup import MakeupStore
from distkeras.driver.run_folder import RunFolder
from distkeras.driver.spec import RunSpec
from distkeras.embeddings.files import TableFileError
from distkeras.errors import CheckpointError
from distkeras.history.history import History
from distkeras.model.inputs.matching import Tables
from distkeras.model.optimizers import traits
from distkeras.protocol.progress import RunPosition
from distkeras.protocol.reports import Ready
from distkeras.protocol.snapshots import AsynchronousSnapshot, ModelState, Snapshot
from distkeras.replication.clone import write_copy
from distkeras.workers.asynchronous import AsynchronousScheme
from distkeras.workers.plan import Scheme


@dataclass(frozen=True)
class Resumed:
    position: RunPosition
    seconds: float
    snapshot: Snapshot
    exact: bool  # whether `snapshot` has this run's geometry
    same_steps: bool  # whether at least the combined batches are the same, so that the epoch can go on
    detail: str


class Checkpointing:
    def __init__(self, folder: Folder, spec: RunSpec, prepared: Prepared, run_folder: RunFolder, data: Tables) -> None:
        """Refuses another run's checkpoint, as far as that shows before the workers have their rows.

        The model gets the checkpoint's fixed state. If that has `replaced` any, it must be sent again.
        """
        self._folder, self._layout, self._history = folder, prepared.layout, HistoryStore(folder)
        self._run_folder, self._table_layers = run_folder, identity.table_layers(prepared.layout)
        run_folder.take_over()
        assignment, model = prepared.plan.assignment, prepared.layout.model
        self._identity = {
            "trainer": list(spec.identity),
            "model": identity.architecture(prepared.layout),
            "optimizer": identity.optimizer_names(model.optimizer),
            "loss": identity.loss_names(model),
            "seed": assignment.split_seed,
            "number of training rows": assignment.training_rows,
            "steps_per_epoch": spec.steps_per_epoch,
        }
        self._geometry: dict[str, Any] = {
            "batch_size": assignment.batch_size,
            "shuffle": assignment.shuffle,
            "metrics": prepared.layout.tally.description(),
            "window": spec.scheme.window,
            **({"ramp": spec.scheme.ramp} if isinstance(spec.scheme, AsynchronousScheme) else _exchange(spec.scheme)),
        }
        if spec.global_batch_size:
            self._geometry["global_batch_size"] = spec.global_batch_size
        self._assignment, self._has_fixed_steps = assignment, spec.steps_per_epoch is not None
        self._fills_batches = assignment.global_batch_size is not None and not self._has_fixed_steps
        self._shares_rows, self._holdout = spec.scheme.share_rows, spec.holdout
        self._first_rates, self._content = traits.learning_rates(*self._layout.optimizers), 0
        self._details, self._validation = identity.details(prepared.layout, prepared.plan.binding.class_weight), 0
        self._makeup = MakeupStore(folder, prepared.layout, prepared.plan.binding.preprocess)
        self._adapts_optimizer = spec.scheme.adapt_optimizer is not None
        self.callbacks: Callable[[], StoredCallbacks | None] = lambda: None  # the run's hooks replace this
        self.replaced: list[str] = []
        self._fits_tables = True  # whether the snapshot holds with this run's tables
        self._found, folder.found = folder.found, None  # as large as the model, so it is soon let go of
        if found := self._found:
            for name, value in self._identity.items():
                if (stored := found.identity.get(name)) != value:
                    values = "" if name == "model" else f" ({stored}, not {value})"
                    raise self._foreign(f"its {name} differs{values}")
            if found.position.epoch > spec.epochs:
                raise CheckpointError(
                    f"The checkpoint in {folder.name} has {found.position.epoch} epochs behind it, and "
                    f"`num_epoch`, which counts those too, is {spec.epochs}. Raise it."
                )
            if how := identity.difference(found, prepared.layout, self._details) or self._makeup.difference(found):
                raise self._foreign(how)
            self.replaced = self._makeup.restore(found)
            self._found, self._fits_tables = migrating.fitted(found, prepared.layout, run_folder.write)
            run_folder.hold("snapshot", self._found.model.tables)
        self.is_resuming, self.was_in_epoch = bool(found), bool(found and found.position.into_epoch)
        self.has_other_validation = False
        # The workers' digests of a sample change with the table's order, which Spark does not keep from run to run.
        self._table = data.training.content if assignment.digested_rows < assignment.training_rows else None
        self._is_split = isinstance(data.validation, HeldOut)

    @property
    def stored_callbacks(self) -> StoredCallbacks | None:
        return self._found.callbacks if self._found else None

    def load_model(self, *, for_the_last_time: bool = False) -> ModelState:
        """Give the driver's copy the checkpoint's weights, optimizers and learning rates. Returns them, with tables."""
        found = self._found
        assert found is not None
        write_copy(self._layout, found.model)
        if found.first_rates == self._first_rates:  # else the user has asked for others since
            traits.set_learning_rates(self._layout.optimizers, found.rates)
        if for_the_last_time:
            self._found = None
        return found.model

    def resume(self, ready: list[Ready], history: History) -> Resumed | None:
        """Take in the digests of the workers' rows. If there is a checkpoint, load it into `history`."""
        found, self._validation = self._found, sum(report.validation.content for report in ready) % 2**64
        self._content = sum(report.training.content for report in ready) % 2**64
        self._geometry["shares"] = [report.training.placed for report in ready]
        if self._fills_batches and any(report.training.skipped for report in ready):
            self._geometry["filled"] = True  # later rows fill in for skipped ones, which changes the steps
        if found and found.content != self._content and not self._has_same_table(found):
            raise self._foreign("its training rows differ (with a `validation` fraction, their order may count too)")
        self._folder.probe()
        if not found:
            return None
        self.has_other_validation = found.validation not in (None, self._validation)
        self._history.load(found.history, history)
        geometry = dict(found.geometry)
        geometry.pop("scaling", None)  # which older checkpoints have
        geometry.pop("tables", None)
        position, exact = found.position, self._fits_tables and geometry == self._geometry
        exact = exact and (self._shares_rows or not _has_stolen_windows(found.snapshot))
        detail = f"Resumed from {self._folder.name}, {position}."
        same_steps = exact or (self._fits_tables and _have_same_batches(geometry, self._geometry))
        if same_steps and not exact:
            detail += " The workers differ, and take up the same combined batches where those left off."
        elif not exact:
            what = "The workers, their batches or their exchanges" if self._fits_tables else "The tables"
            detail += f" {what} differ, so the workers start afresh"
            detail += ", and that epoch begins again." if position.into_epoch else "."
            position = position.same_epoch_anew(self._layout.tally.empty())
            if self._has_fixed_steps:
                position = position.for_epochs_of(self._assignment.rows_for([each.training.held for each in ready]))
        if found.content != self._content:
            detail += " The table's rows are in another order, so some that have been used may come again."
        detail += self._what_is_new(found)
        return Resumed(position, found.seconds, found.snapshot, exact, same_steps, detail)

    def write(
        self, model: ModelState, snapshot: Snapshot, position: RunPosition, history: History, seconds: float
    ) -> tuple[str, str]:
        """Returns the event's kind and text. A failure only warns: the run is worth more than its checkpoint."""
        of_rows = {"holdout": self._holdout, "table": self._table} | row_order.stored(self._assignment)
        try:
            checkpoint = Checkpoint(
                identity=self._identity | of_rows,
                content=self._content,
                geometry=self._geometry,
                first_rates=self._first_rates,
                rates=traits.learning_rates(*self._layout.optimizers),
                model=model,
                position=position,
                snapshot=snapshot,
                history=self._history.store(history),
                seconds=seconds,
                details=self._details,
                makeup=self._makeup.store(),
                callbacks=self.callbacks(),
                validation=self._validation,
                table_layers=self._table_layers,
            ).with_tables(self._run_folder.for_checkpoint)
            return "checkpoint", f"Wrote {self._folder.write(checkpoint)}, {position}."
        except (CheckpointError, TableFileError) as error:
            warnings.warn(f"{error} Training goes on.", stacklevel=2)
            return "checkpoint_failed", str(error)

    def _has_same_table(self, found: Checkpoint) -> bool:
        """Whether the checkpoint's rows are a sample of this run's, with the same ones held out."""
        holds_out_others = self._is_split and found.validation != self._validation
        return self._table is not None and found.identity.get("table") == self._table and not holds_out_others

    def _what_is_new(self, found: Checkpoint) -> str:
        """Sentences on the values that the checkpoint has replaced, or cannot give."""
        text = ""
        if names := self.replaced:
            more = f" and {len(names) - 3} more" if names[3:] else ""
            text += f" The checkpoint's values replace the script's in {', '.join(names[:3])}{more}."
        if found.makeup is None and self._makeup.has_fixed_state:
            text += " The checkpoint is too old to hold frozen weights and vocabularies, so those are the script's."
        if found.model.optimizer and not self._adapts_optimizer:
            stored, own = map(_kinds, (found.model.optimizer, self._layout.optimizer_variables()))
            text += f" The optimizer's {', '.join(sorted(own - stored))} starts afresh." if own - stored else ""
            text += f" The optimizer no longer has a {', '.join(sorted(stored - own))}." if stored - own else ""
        return text

    def _foreign(self, how: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint in {self._folder.name} is another run's: {how}. It was left as it is. "
            "Use that run's settings, or name another `checkpoint_dir`."
        )


def _have_same_batches(stored: dict[str, Any], geometry: dict[str, Any]) -> bool:
    """Whether two runs with a `global_batch_size` differ only in how the workers share each batch out."""

    def combined(each: dict[str, Any]) -> dict[str, Any]:
        return each | {"batch_size": None, "shares": sum(each["shares"]) % 2**64}

    return "global_batch_size" in stored and combined(stored) == combined(geometry)


def _kinds(keys: Iterable[str]) -> set[str]:
    """The kinds of state, such as "momentum", that an optimizer has for each weight."""
    return {key.partition("/")[0] for key in keys if "/" in key}


def _has_stolen_windows(snapshot: Snapshot) -> bool:
    schedules = snapshot.schedules if isinstance(snapshot, AsynchronousSnapshot) else []
    return any(span.owner != rank for rank, schedule in enumerate(schedules) for span in schedule)


def _exchange(scheme: Scheme) -> dict[str, Any]:
    """The options of the exchange that are switched on. Older checkpoints name neither."""
    options = {"overlap": scheme.overlap, "compression": scheme.compression}
    return {name: value for name, value in options.items() if value}
