"""Fits a checkpoint to a run in which other `Embedding`s are tables.

The options decide which are, and so does the release: older checkpoints have all rows in its flat weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from distkeras.centre import sharding
from distkeras.checkpoints.format import Checkpoint
from distkeras.driver.resuming import identity
from distkeras.embeddings.files import TableFiles
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.store import Store
from distkeras.model.layout import FlatLayout, ModelLayout
from distkeras.protocol.snapshots import Arrays, AsynchronousSnapshot, Snapshot, WorkerState
from distkeras.protocol.tables import RowFormat, Segment, StoredTable, TableSpec

Write = Callable[[RowFormat, Iterable[Rows]], Segment]


def fitted(found: Checkpoint, layout: ModelLayout, write: Write) -> tuple[Checkpoint, bool]:
    """The checkpoint with the layout's tables, and whether its snapshot still says all that the workers were doing."""
    layers, own = identity.named_layers(layout.model), identity.table_layers(layout)
    had_rows = bool(found.geometry.get("tables"))  # then an open window has only some rows among its weights
    if own == found.table_layers and not had_rows:
        return found, True
    spans = _flat_layout(found, layout).spans
    found = without_tables(found, layout)
    tables, flat = dict(zip(found.table_layers, found.model.tables, strict=True)), _flat_layout(found, layout)
    weights, moved = flat.split(found.model.trainable), []
    optimizer = next((each.optimizer for each in found.snapshot.workers if each and each.optimizer), None)
    for layer, spec in zip(own, layout.parts.tables, strict=True):
        if layer not in tables:
            moved.append(place := _place(layers[layer], flat))
            state = _state_of(place, optimizer or found.model.optimizer)
            tables[layer], weights[place] = _as_table(spec, weights[place], state, write), weights[place][:0]

    def rest(state: Arrays) -> Arrays:
        return {key: value for key, value in state.items() if not key.endswith(tuple(f"/{each}" for each in moved))}

    model = replace(found.model, trainable=layout.trainable.join(weights), optimizer=rest(found.model.optimizer))
    snapshot, is_whole = _refitted(found.snapshot, rest, spans == flat.spans, [spans[place] for place in moved])
    model = replace(model, tables=[tables[layer] for layer in own])
    return replace(found, model=model, snapshot=snapshot, table_layers=own), is_whole


def without_tables(found: Checkpoint, layout: ModelLayout) -> Checkpoint:
    """Put those of the checkpoint's tables that the layout does not have into the flat weights, with their state."""
    layers, own = identity.named_layers(layout.model), identity.table_layers(layout)
    tables, flat = dict(zip(found.table_layers, found.model.tables, strict=True)), _flat_layout(found, layout)
    if tables.keys() <= set(own):
        return found
    weights, state = flat.split(found.model.trainable), Arrays()
    for layer in tables.keys() - set(own):
        stored, place = tables.pop(layer), _place(layers[layer], flat)
        arrays = [np.zeros(flat.variables[place].shape, stored.format.dtype) for _ in range(stored.format.shape[0])]
        for block in TableFiles(stored).blocks():
            for number, array in enumerate(arrays):
                array[block.ids] = block.values[:, number]
        weights[place] = arrays[0]
        state |= {f"{name}/{place}": array for name, array in zip(stored.format.state, arrays[1:], strict=True)}
    found = replace(found, table_layers=list(tables))
    trainable = _flat_layout(found, layout).join(weights)
    model = replace(
        found.model, trainable=trainable, optimizer=found.model.optimizer | state, tables=[*tables.values()]
    )
    return replace(found, model=model)


def _flat_layout(found: Checkpoint, layout: ModelLayout) -> FlatLayout:
    """That of the checkpoint's flat weights."""
    layers = identity.named_layers(layout.model)
    return FlatLayout(layout.trainable.variables, tables=[layers[layer].embeddings for layer in found.table_layers])


def _place(layer: Any, flat: FlatLayout) -> int:
    return next(place for place, variable in enumerate(flat.variables) if variable is layer.embeddings)


def _state_of(place: int, optimizer: Arrays) -> Arrays:
    """An optimizer's state for that weight, by the names that `RowFormat.state` gives it."""
    return {key.rpartition("/")[0]: value for key, value in optimizer.items() if key.endswith(f"/{place}")}


def _as_table(spec: TableSpec, vectors: np.ndarray, state: Arrays, write: Write) -> StoredTable:
    form = replace(spec.format, state=tuple(name for name in spec.format.state if name in state))
    store, count = Store(replace(spec, format=form)), len(vectors)
    values = np.stack([vectors, *(state[name] for name in form.state)], axis=1)
    store.put(Rows(np.arange(count, dtype=np.int64), np.zeros(count, np.int64), np.ones(count, bool), values))
    return StoredTable(spec.format, (write(form, store.blocks()),), spec.first_state)


def _refitted(
    snapshot: Snapshot, rest: Callable[[Arrays], Arrays], has_no_new_weights: bool, spans: Sequence[slice]
) -> tuple[Snapshot, bool]:
    """`spans` are those of the flat weights that have become tables. What compression had left out is dropped."""
    is_whole = not any(_follows_flat_weights(each) for each in snapshot.workers if each)
    workers = [each and replace(each, optimizer=rest(each.optimizer), carried={}) for each in snapshot.workers]
    if isinstance(snapshot, AsynchronousSnapshot):
        centre = sharding.without_tables(snapshot.centre, spans) if has_no_new_weights else None
        return replace(snapshot, workers=workers, centre=centre or snapshot.centre), is_whole and centre is not None
    return replace(snapshot, workers=workers), is_whole


def _follows_flat_weights(worker: WorkerState) -> bool:
    """Whether it has values for each of the flat weights that training cannot do without."""
    window = worker.window
    has_window = window is not None and (window.weights is not None or window.velocity is not None)
    return has_window or bool(worker.rule) or "mean" in worker.carried
