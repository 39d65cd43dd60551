"""Writes a run's checkpoints, and decides whether a run may resume from one."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import keras

from distkeras.checkpoints.folder import Folder
from distkeras.checkpoints.format import Checkpoint
from distkeras.checkpoints.history import HistoryStore
from distkeras.driver.planning import Prepared
from distkeras.driver.spec import RunSpec
from distkeras.errors import CheckpointError
from distkeras.history.history import History
from distkeras.model import internals
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers import traits
from distkeras.protocol.progress import RunPosition
from distkeras.protocol.reports import Ready
from distkeras.protocol.snapshots import AsynchronousSnapshot, ModelState, Snapshot
from distkeras.workers.asynchronous import AsynchronousScheme
from distkeras.workers.plan import Scheme

_WITHOUT_EFFECT = (keras.layers.InputLayer, keras.Model)


@dataclass(frozen=True)
class Resumed:
    position: RunPosition
    seconds: float
    snapshot: Snapshot
    exact: bool  # whether `snapshot` has this run's geometry
    same_steps: bool  # whether at least the combined batches are the same, so that the epoch can go on
    detail: str


class Checkpointing:
    def __init__(self, folder: Folder, spec: RunSpec, prepared: Prepared) -> None:
        """Refuses another run's checkpoint, as far as that shows before the workers have their rows."""
        self._folder, self._layout, self._history = folder, prepared.layout, HistoryStore(folder)
        assignment, model = prepared.plan.assignment, prepared.layout.model
        self._identity = {
            "trainer": list(spec.identity),
            "model": _architecture(prepared.layout),
            "optimizer": [type(leaf).__name__ for leaf in traits.leaf_optimizers(model.optimizer)],
            "loss": list(map(_name, keras.tree.flatten(internals.compile_arguments(model).get("loss")))),
            "seed": assignment.split_seed,
            "number of training rows": assignment.training_rows,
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
        self._fills_batches = assignment.global_batch_size is not None
        self._by_rows = list(prepared.plan.tables) if not spec.scheme.dense_because else []
        self._shares_rows = spec.scheme.share_rows
        self._first_rates, self._content = traits.learning_rates(*self._layout.optimizers), 0
        if found := folder.found:
            for name, value in self._identity.items():
                if (stored := found.identity.get(name)) != value:
                    values = "" if name == "model" else f" ({stored}, not {value})"
                    raise self._foreign(f"its {name} differs{values}")
            if found.position.epoch > spec.epochs:
                raise CheckpointError(
                    f"The checkpoint in {folder.name} has {found.position.epoch} epochs behind it, and "
                    f"`num_epoch`, which counts those too, is {spec.epochs}. Raise it."
                )

    def resume(self, ready: list[Ready], history: History) -> Resumed | None:
        """Take in the digests of the workers' rows. If there is a checkpoint, load it into the model and `history`."""
        found, self._folder.found = self._folder.found, None  # as large as the model, and needed no longer
        self._content = sum(report.training.content for report in ready) % 2**64
        self._geometry["shares"] = [report.training.placed for report in ready]
        if self._fills_batches and any(report.training.skipped for report in ready):
            self._geometry["filled"] = True  # later rows fill in for skipped ones, which changes the steps
        if found and found.content != self._content:
            raise self._foreign("its training rows differ (with a `validation` fraction, their order counts too)")
        self._folder.probe()
        if not found:
            return None
        self._layout.write(found.model)
        if found.first_rates == self._first_rates:  # else the user has asked for others since
            traits.set_learning_rates(self._layout.optimizers, found.rates)
        self._history.load(found.history, history)
        geometry = dict(found.geometry)
        geometry.pop("scaling", None)  # which older checkpoints have
        fits_tables = geometry.pop("tables", []) in ([], self._by_rows)  # workers can always go on with whole ones
        position, exact = found.position, fits_tables and geometry == self._geometry
        exact = exact and (self._shares_rows or not _has_stolen_windows(found.snapshot))
        detail = f"Resumed from {self._folder.name}, {position}."
        same_steps = exact or _have_same_batches(geometry, self._geometry)
        if same_steps and not exact:
            detail += " The workers differ, and take up the same combined batches where those left off."
        elif not exact:
            detail += " The workers, their batches or their exchanges differ, so the workers start afresh"
            detail += ", and that epoch begins again." if position.into_epoch else "."
            position = position.same_epoch_anew(self._layout.tally.empty())
        return Resumed(position, found.seconds, found.snapshot, exact, same_steps, detail)

    def write(
        self, model: ModelState, snapshot: Snapshot, position: RunPosition, history: History, seconds: float
    ) -> tuple[str, str]:
        """Returns the event's kind and text. A failure only warns: the run is worth more than its checkpoint."""
        try:
            checkpoint = Checkpoint(
                identity=self._identity,
                content=self._content,
                geometry=self._geometry | {"tables": self._by_rows},
                first_rates=self._first_rates,
                rates=traits.learning_rates(*self._layout.optimizers),
                model=model,
                position=position,
                snapshot=snapshot,
                history=self._history.store(history),
                seconds=seconds,
            )
            return "checkpoint", f"Wrote {self._folder.write(checkpoint)}, {position}."
        except CheckpointError as error:
            warnings.warn(f"{error} Training goes on.", stacklevel=2)
            return "checkpoint_failed", str(error)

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


def _has_stolen_windows(snapshot: Snapshot) -> bool:
    schedules = snapshot.schedules if isinstance(snapshot, AsynchronousSnapshot) else []
    return any(span.owner != rank for rank, schedule in enumerate(schedules) for span in schedule)


def _exchange(scheme: Scheme) -> dict[str, Any]:
    """The options of the exchange that are switched on. Older checkpoints name neither."""
    options = {"overlap": scheme.overlap, "compression": scheme.compression}
    return {name: value for name, value in options.items() if value}


def _architecture(layout: ModelLayout) -> dict[str, Any]:
    """Identifies a model. Its configuration would not do: names differ between processes, and keys between releases."""
    layers = [layer for layer in internals.all_layers(layout.model) if not isinstance(layer, _WITHOUT_EFFECT)]
    weights = layout.trainable.variables, layout.moving.variables, layout.counters
    return {
        "layers": [[type(layer).__name__, _name(getattr(layer, "activation", None))] for layer in layers],
        "shapes": [[list(weight.shape) for weight in part] for part in weights],
    }


def _name(thing: Any) -> str:
    return thing if isinstance(thing, str) else getattr(thing, "__name__", type(thing).__name__)
