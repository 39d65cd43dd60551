"""Gives the ids that a backend cannot hold codes that are exact within one call. See `model.inputs.codes`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from distkeras.backends.common.engine import Engine
from distkeras.backends.common.look_ups.rehearsal import Rehearsal, alike
from distkeras.backends.common.look_ups.structure import has_own_code, routes
from distkeras.data.binding import Batch
from distkeras.embeddings.steps import TableStep
from distkeras.errors import DataError, ModelError
from distkeras.model.inputs.codes import CODES, FIRST_CODE, are_large, for_trial, needs_codes, text_refusal
from distkeras.model.keyed import KeyedLayer

_ROWS = 7  # of a trial
_STRIDE = 1009  # between a trial's codes, so that they differ as floats too


class Codes:
    """The codes of some arrays of ids, all of one kind. Those of the `known` ids depend on no others."""

    def __init__(self, known: Sequence[np.ndarray], others: Sequence[np.ndarray], *, has_texts: bool) -> None:
        self._has_texts, ids = (
            has_texts,
            np.concatenate([np.array([b""], object) if has_texts else [0], *known, *others]),
        )
        if has_texts:
            codes, self._ids = pd.factorize(ids)
        else:
            large, count = are_large(ids), 1 + sum(map(len, known))
            ordered = np.sort(ids[:count][large[:count]])  # so that codes compare as their ids do
            places, self._ids = pd.factorize(np.concatenate([ordered, ids[large]]))
            codes = ids.copy()
            codes[large] = places[len(ordered) :] + np.where(ids[large] > 0, FIRST_CODE, 1 - FIRST_CODE - CODES)
        if len(self._ids) > CODES:
            raise DataError(f"One step looks up more than {CODES:,} different ids. Use a smaller batch.")
        parts = np.split(
            codes[1:].astype(np.int32 if has_texts else np.int64), np.cumsum([len(each) for each in (*known, *others)])
        )
        self.known, self.others = parts[: len(known)], parts[len(known) : -1]

    def ids_of(self, codes: np.ndarray) -> np.ndarray:
        if self._has_texts:
            return self._ids[codes]
        ids = codes.astype(np.int64)
        large = are_large(ids)
        ids[large] = self._ids[ids[large] - np.where(ids[large] > 0, FIRST_CODE, 1 - FIRST_CODE - CODES)]
        return ids


@dataclass(frozen=True)
class Coded:
    """The feeds of one kind that are given as codes, and the tables that get those."""

    feeds: list[int]
    tables: list[int]
    computed: Sequence[int] = ()  # the other feeds that reach a DynamicEmbedding


def settled(engine: Engine, step: TableStep, batch: Batch, *, texts: bool) -> Coded:
    """Find the feeds of that kind which the model only moves, compares and looks up. Any other text is an error."""
    feeds = [n for n, feed in enumerate(step.binding.feeds) if needs_codes(feed.dtype)]
    feeds = [n for n in feeds if (step.binding.feeds[n].dtype == "string") == texts]
    shown = None if has_own_code(step.model) else routes(step.model, step.layers, step.binding)
    reached, computed = dict[int, set[int]](), set[int]()
    for feed in feeds:
        if shown:
            reached[feed] = {table for table, own in enumerate(shown.feeds) if feed in own}
        if not shown or (feed in shown.computed and (texts or reached[feed])):
            reached[feed], is_computed = _tried(engine, step, batch, feed)
            computed |= {feed} if is_computed else set()
    if texts and computed:
        more = ", and the model does more with it than to look it up in a DynamicEmbedding"
        raise text_refusal(step.binding.feeds[min(computed)], more)
    for _ in feeds:  # a table gets either codes or ids
        plain = {table for feed in computed for table in reached[feed]}
        computed |= {feed for feed in feeds if reached[feed] & plain}
    chosen = [feed for feed in feeds if feed not in computed and (texts or reached[feed])]
    keyed = {table for table, layer in enumerate(step.layers) if isinstance(layer, KeyedLayer)}
    tables = sorted({table for feed in chosen for table in reached[feed]})
    return Coded(chosen, tables, [feed for feed in sorted(computed) if reached[feed] & keyed])


def tables_of_texts(engine: Engine, step: TableStep, batch: Batch) -> set[int]:
    """The layers that are given texts. One that is also given numbers is an error."""
    batch, texts = for_trial(step.binding, batch), set[int]()
    has_codes = needs_codes("string") and any(feed.dtype == "string" for feed in step.binding.feeds)
    coded = settled(engine, step, batch, texts=True) if has_codes else Coded([], [])
    if shown := None if has_own_code(step.model) else routes(step.model, step.layers, step.binding):
        kinds = [{step.binding.feeds[feed].dtype == "string" for feed in own} for own in shown.feeds]
    elif any(feed.dtype == "string" for feed in step.binding.feeds) or not needs_codes("string"):
        kinds = _kinds(engine, step, batch, coded)
    else:
        kinds = []
    for table, own in enumerate(kinds):
        if len(own) > 1:
            raise ModelError(
                f"Layer {step.layers[table].name!r} is given both texts and numbers as ids, but a table has one kind. "
                "Cast the columns to one type, or use a layer for each."
            )
        texts |= {table} if True in own else set()
    return texts


def _kinds(engine: Engine, step: TableStep, batch: Batch, coded: Coded) -> list[set[bool]]:
    """For each layer, whether each of its calls is given texts. Their codes are those that change with the feeds'."""
    kinds: list[set[bool]] = [set() for _ in step.layers]
    shifted = [array + 1 if feed in coded.feeds else array for feed, array in enumerate(batch)]
    for rehearsal in _rehearsals(engine, step, batch):
        first = rehearsal(batch)
        for own, these, those in zip(kinds, first, rehearsal(shifted) if coded.feeds else first, strict=True):
            own |= {a.dtype == object or not np.array_equal(a, b) for a, b in zip(these, those, strict=False) if a.size}
    return kinds


def _tried(engine: Engine, step: TableStep, batch: Batch, feed: int) -> tuple[set[int], bool]:
    """Give one feed two sets of codes. Returns the tables that it reaches, and whether anything else has changed."""
    rows = step.binding.rows or _ROWS
    batch = for_trial(step.binding, [array.take(range(rows), 0, mode="wrap") for array in batch])
    low = CODES + 1 if step.binding.feeds[feed].dtype == "string" else FIRST_CODE
    first = (low + np.arange(batch[feed].size).reshape(batch[feed].shape) * _STRIDE % CODES).astype(batch[feed].dtype)
    mirror = 2 * low + CODES - 1

    def mirrored(values: np.ndarray) -> np.ndarray:
        is_code = np.isin(values, first) if values.dtype.kind in "iu" else np.zeros(values.shape, bool)
        return np.where(is_code, mirror - values.astype(np.int64), values) if is_code.any() else values

    reached, is_computed = set[int](), False
    for rehearsal in _rehearsals(engine, step, batch):
        try:
            (given, results, outputs), (other_given, other_results, other_outputs) = (
                rehearsal.watched([*batch[:feed], codes.astype(first.dtype), *batch[feed + 1 :]])
                for codes in (first, mirrored(first))
            )
        except Exception:  # the user's code may raise anything
            return set(range(len(step.layers))), True
        is_computed |= not (alike(results, other_results) and alike(list(map(mirrored, outputs)), other_outputs))
        for table, (these, those) in enumerate(zip(given, other_given, strict=True)):
            if not alike(these, those):
                reached.add(table)
                is_keyed = isinstance(step.layers[table], KeyedLayer)
                is_computed |= not (is_keyed and alike(list(map(mirrored, these)), those))
    return reached, is_computed


def _rehearsals(engine: Engine, step: TableStep, batch: Batch) -> list[Rehearsal]:
    """One for each kind of step that the model can take on such a batch. Codes must suit them all."""
    found, errors = [], []
    for method in ("train_step", "test_step", "predict_step"):
        try:
            (rehearsal := Rehearsal(engine, replace(step, method=method)))(batch)
            found.append(rehearsal)
        except Exception as error:  # a batch may have no labels, and a model no `call`
            errors.append(error)
    if not found:
        raise errors[0]
    return found
