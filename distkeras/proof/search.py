"""Tries ways to split a step, until one gives what the model gives on the combined batch."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import keras
import numpy as np

from distkeras import backends
from distkeras.data.partitioning import RowAssignment
from distkeras.errors import DataError, ModelError
from distkeras.model import internals
from distkeras.model.inputs.codes import for_trial
from distkeras.model.inputs.matching import Match
from distkeras.model.inputs.nesting import as_tensors
from distkeras.model.inspection import is_from_keras, overrides
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers.traits import is_element_wise, leaf_optimizers, stock_name
from distkeras.model.step import Split
from distkeras.proof.batches import Batches
from distkeras.proof.judging import Judge, Mismatch
from distkeras.proof.probe import Probe, is_mixed
from distkeras.proof.trials import Trials
from distkeras.replication.clone import receive
from distkeras.replication.trial_step import Subject
from distkeras.replication.verify import Checked

_FEW_VALUES = 16  # a BatchNormalization whose statistics would rest on fewer takes those of the combined batch
_COSTLY_VALUES = 2**26  # outputs of a combined batch from which a loss is gathered only if it has to be
_MOST_TRIALS = 8
_STEPPED_VALUES = 2**20  # see `_Search._still`
_MOST_ROWS, _TRIAL_VALUES = 256, 2**23  # of a trial's batch, and of all its layers' outputs together
# How far the noisy run's weights are off, and the tolerance beside that. A GPU may round products to TF32.
_FINE, _ON_A_GPU, _COARSE = (2**-16, 1e-4), (2**-10, 2e-3), (2**-8, 2e-2)


@dataclass(frozen=True)
class Proof:
    split: Split | None  # None if the step must be taken whole
    warning: str = ""  # which says why
    batch_matters: bool = True  # whether the size of its batches changes what a validation gives


def prove(checked: Checked, match: Match, assignment: RowAssignment | None) -> Proof:
    """Find how to split the step over the `assignment`'s workers, and over groups of rows if those run by shape."""
    search, engine = _Search(checked, match, assignment), backends.load().engine
    with warnings.catch_warnings(action="ignore"), engine.hastily(), engine.fixed_draws():
        found = search.run()
    if match.binding.by_shape and (obstacle := search.obstacle_to_groups(found)):
        raise ModelError(
            "The rows differ in shape, and padding would change their results, so rows of one shape must run by "
            f"themselves. But {obstacle}. Give the model a mask, or name the columns in `pad_values` if padding is "
            "meant."
        )
    if isinstance(found, Split):
        return Proof(found, batch_matters=search.batch_matters(found))
    return Proof(
        None,
        f"AllReduce cannot split this model's step, because {found.cause}. One worker takes each combined batch, which "
        f"gives the result of `fit`, but is no faster with more workers. {found.remedy}".strip(),
    )


class _Search:
    def __init__(self, checked: Checked, match: Match, assignment: RowAssignment | None) -> None:
        self._checked, self._match, self._layout = checked, match, checked.layout
        self._tables = {table.layer for table in checked.layout.parts.tables}
        if self._tables:  # the trials have small embeddings in their place, among the flat weights
            self._layout = ModelLayout(*receive(checked.sent))
        self._model, self._layers = self._layout.model, internals.all_layers(self._layout.model)
        self._assignment, self._may_gather = assignment, not match.binding.by_shape
        self._own_rows = assignment.step_rows // assignment.workers if assignment and self._may_gather else 1
        outputs = checked.row_values.get(0, 0) * (assignment.step_rows if assignment else 1)
        self._prefers_gathering = self._may_gather and outputs < _COSTLY_VALUES
        self._must_step_all = False

    def run(self) -> Split | Mismatch:
        found = self._searched()
        return self._searched() if self._must_step_all else found

    def _searched(self) -> Split | Mismatch:
        normalizing = {
            place: layer
            for place, layer in enumerate(self._layers)
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        }
        synchronized = frozenset(place for place, layer in normalizing.items() if self._needs_all_rows(place, layer))
        binding, dealt = self._match.binding, self._assignment
        if dealt and binding.rows == dealt.step_rows:
            return Mismatch(f"the model takes only batches of {binding.rows} rows", "Use `keras.ops.shape(x)[0]`.")
        if self._layout.parts.has_idle:
            return Mismatch("it has an optimizer that its first steps do not apply, so those cannot check it", "")
        try:
            self._begin_trials(normalizing.keys() - synchronized)
        except DataError:  # such as an id beyond a table, which the workers will name
            return Split(synchronized=synchronized)
        except Exception as error:  # the user's code may raise anything
            if dealt and self._runs_on(dealt.batch_size) and not self._runs_on(dealt.step_rows):
                return Split(synchronized=synchronized)  # `fit` cannot take the combined batch, so it is no oracle
            return Mismatch(f"it cannot be checked: a step on a few rows raised {_short(error)}", "")
        mismatches = []
        for first in self._first_guesses(synchronized):
            found = self._settled(first)
            if isinstance(found, Split) or found.is_final:
                return found
            mismatches.append(found)
        return min(mismatches, key=lambda each: "raised" in each.cause)

    def _begin_trials(self, per_worker: Collection[int]) -> None:
        """Take the steps on the combined batch: in full precision, if the model's code allows it."""
        checked, binding, rows = self._checked, self._match.binding, self._match.example
        if self._match.varied and checked.sent.own_code is not None:  # Keras's own code treats all rows alike
            with suppress(DataError):  # the workers name such a row
                rows = self._match.varied(binding)
        affordable = min(_TRIAL_VALUES // max(int(sum(checked.row_values.values())), 1), _MOST_ROWS)
        self._batches = Batches.of(
            for_trial(binding, rows), binding, min(self._assignment.step_rows, affordable) if self._assignment else 0
        )

        def begin(widens: bool, bounds: tuple[float, float]) -> None:
            probe, self._tolerance = partial(Probe, checked.sent, per_worker, widens), bounds[1]
            if still := self._still():
                with suppress(Exception):  # PyTorch's optimizers, for one, raise if no weight is left to decay
                    self._trials = Trials(self._layout, binding, self._batches, probe, bounds[0], still)
                    if not self._trials.writes_still:
                        return
            self._trials = Trials(self._layout, binding, self._batches, probe, bounds[0])

        narrow = [layer for layer in self._layers if "16" in layer.compute_dtype or layer.quantization_mode]
        fine = _ON_A_GPU if backends.load().gpus() else _FINE
        if not narrow:
            return begin(False, fine)
        if all(map(is_mixed, narrow)):
            with suppress(Exception):  # the user's code may cast to half precision itself
                begin(True, fine)
                if not self._trials.findings.has_halves:
                    return
        begin(False, _COARSE)

    def _still(self) -> list[int]:
        """The largest weights of a large model, where stepping them would show nothing that their gradients do not.

        Keras's own step ends with its optimizer, and one of Keras's makes the same of equal dense gradients. Two
        workers that stepped all the weights in this process would take some twenty times the model's memory.
        """
        layout, model = self._layout, self._model
        if self._must_step_all or overrides(model, "train_step"):
            return []
        leaf, *others = leaf_optimizers(model.optimizer)
        if others or not (stock_name(leaf) and stock_name(model.optimizer)):
            return []
        sizes = {
            place: math.prod(weight.shape)
            for place, weight in enumerate(layout.trainable.variables)
            if place in self._checked.dense - self._checked.written
            and not (weight.constraint or weight.overwrite_with_gradient)
        }
        places = sorted(sizes, key=sizes.__getitem__)
        totals = zip(places, accumulate(map(sizes.__getitem__, places)), strict=True)
        return [place for place, total in totals if total > _STEPPED_VALUES and place != places[0]]

    def obstacle_to_groups(self, found: Split | Mismatch) -> str | None:
        """Groups of rows take a step one after another, so none can wait for what another computes."""
        if isinstance(found, Mismatch):
            return found.cause
        if found.synchronized:
            return f"layer {self._layers[min(found.synchronized)].name!r} needs the statistics of the whole batch"
        if found.gathers:
            return "the model gathers the rows of the whole batch"
        applied = [sum(map(len, taken.notes.gradients.values())) for taken in self._trials.whole]
        if len(self._layout.optimizers) != 1 or set(applied) != {1}:
            return "the `train_step` does not apply one optimizer once"
        if any(how == "mean" and self._is_sequential(place) for place, how in found.merges.items()):
            return "the step writes a variable that would then change once for each shape"
        return None

    def batch_matters(self, split: Split) -> bool:
        reductions = {loss.reduction for loss in internals.compiled_losses(self._model)}
        is_mean = reductions <= {"sum_over_batch_size", "mean", "mean_with_sample_weight"}
        has_powers = split.added_powers or split.metric_powers or split.step_powers
        is_approximate = (split.measures or overrides(self._model, "test_step")) and self._prefers_gathering
        return bool(split.gathers or split.gathered_metrics or has_powers or not is_mean or is_approximate)

    def _runs_on(self, rows: int) -> bool:
        model, parts = receive(self._checked.sent)
        batch = [array.take(range(rows), 0, mode="wrap") for array in self._match.example]
        try:
            Subject(model, parts.optimizers, []).observe(as_tensors(self._match.binding, batch))
        except Exception:  # the user's code may raise anything
            return False
        return True

    def _is_sequential(self, place: int) -> bool:
        return place >= len(self._layout.trainable.variables) or overrides(self._model, "train_step")

    def _needs_all_rows(self, place: int, layer: keras.layers.BatchNormalization) -> bool:
        if place not in self._checked.row_values:  # the check has not seen it called
            return layer.synchronized and self._may_gather
        values = self._checked.row_values[place] / layer.moving_mean.shape[0]
        if not self._may_gather:  # a group may have one row, whose positions must then do
            return values <= 1
        return layer.synchronized or values * self._own_rows < _FEW_VALUES

    def _first_guesses(self, synchronized: frozenset[int]) -> Iterator[Split]:
        """Gathering is right by construction. So it comes first for a loss whose rows cannot be seen one by one."""
        findings, metrics = self._trials.findings, self._layout.step_metrics()
        replayed = {
            n for n, metric in enumerate(metrics) if any(metric is each for each in self._layout.tally.replayed)
        }
        written = findings.assigned | self._checked.written
        first = Split(
            sliced=frozenset(filter(self._can_be_sliced, range(len(self._layout.optimizers)))),
            measures=findings.measures,
            gathered_losses=frozenset(self._opaque_losses() if self._prefers_gathering else ()),
            gathered_metrics=frozenset(replayed if self._may_gather else ()),
            calls_all_gather=findings.calls_all_gather,
            synchronized=synchronized,
            merges={place: "mean" for place in written if place < len(self._layout.trainable.variables)},
        )
        if not (self._may_gather and overrides(self._model, "compute_loss")):
            yield first
            return
        gathering: list[Any] = ["gathered outputs", "gathered rows"]
        guesses = [replace(first, compute_loss_gets=gets, gathered_losses=frozenset()) for gets in gathering]
        yield from (
            [*guesses, first] if self._prefers_gathering and not findings.has_layers_in_loss else [first, *guesses]
        )

    def _opaque_losses(self) -> Iterator[int]:
        """Yield the compiled losses that give no value for each row, or that the trial's rows say too little about."""
        for index, loss in enumerate(internals.compiled_losses(self._model)):
            is_untried = self._batches.has_one_label and not is_from_keras(getattr(loss, "fn", type(loss)))
            seen = [each for taken in self._trials.whole for each in taken.notes.losses.get(index, [])]
            is_by_row = all(each.shape[:1] == self._trials.owners.shape for each in seen)
            if seen and (is_untried or not (is_by_row and any(np.nan_to_num(each.sketch).any() for each in seen))):
                yield index

    def _can_be_sliced(self, index: int) -> bool:
        optimizer, variables = self._layout.parts.optimizers[index]
        if any(variable is self._layers[place].embeddings for place in self._tables for variable in variables):
            return False
        places = {id(variable): place for place, variable in enumerate(self._layout.trainable.variables)}
        own = {places.get(id(variable)) for variable in variables}
        given = [each for taken in self._trials.whole for each in taken.notes.gradients.get(index, [])]
        is_dense = all(set(each) == own and not any(isinstance(one, list) for one in each.values()) for each in given)
        may_idle = backends.load().engine.branches_freely or self._model.run_eagerly
        moves_idle_weights = may_idle and (optimizer.use_ema or optimizer.gradient_accumulation_steps)
        return bool(given) and is_dense and is_element_wise(optimizer, variables) and not moves_idle_weights

    def _settled(self, split: Split) -> Split | Mismatch:
        """Try a way, and mend it for as long as the judge knows how."""
        for _ in range(_MOST_TRIALS):
            try:
                parts = self._trials.split(split)
            except Exception as error:  # the user's code may raise anything
                if not (split.sliced and overrides(self._model, "train_step")):  # which may look into its optimizer
                    return Mismatch(f"a step on a part of a batch raised {_short(error)}", "")
                split = replace(split, sliced=frozenset())
                continue
            judge = Judge(
                self._layout, self._trials, split, parts, self._tolerance, self._checked.written, self._may_gather
            )
            found = judge.verdict()
            if isinstance(found, Mismatch) or replace(found, metric_powers={}) == split:
                self._must_step_all |= isinstance(found, Split) and judge.doubts_still()
                return found
            split = found
        return Mismatch("no way to split it gave the step of the combined batch", "")


def _short(error: Exception) -> str:
    """The error in one line, without the stack and the colours that a backend or Keras puts into its message."""
    lines = [line.strip() for line in re.sub(r"\x1b\[\d+m", "", str(error)).splitlines()]
    lines = [line for line in lines if line and not line.startswith(("File ", "Detected at", "Graph execution"))]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:300].rstrip('.')}"
