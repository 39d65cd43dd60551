"""Embedding tables as plain data. Checkpoints and table folders hold these, so a change needs a version there."""

from __future__ import annotations

from typing import Literal

import numpy as np

from distkeras.protocol.codec import Record


class RowFormat(Record, frozen=True):
    """What a table keeps for each id: a vector, and for each name in `state` one more array of that width."""

    width: int
    dtype: str
    has_texts: bool = False  # whether the ids are byte strings, and not 64-bit integers
    state: tuple[str, ...] = ()  # an optimizer's, such as "momentum", and then an update rule's

    @property
    def shape(self) -> tuple[int, int]:
        return 1 + len(self.state), self.width

    @property
    def row_bytes(self) -> int:
        return (1 + len(self.state)) * self.width * np.dtype(self.dtype).itemsize


class FirstValues(Record, frozen=True):
    """How a new row's vector is drawn: uniformly from `centre - spread` to `centre + spread`, or normally."""

    distribution: Literal["uniform", "normal"] = "uniform"
    centre: float = 0.0
    spread: float = 0.05
    seed: int = 0


class TableSpec(Record, frozen=True):
    """An embedding whose rows a run keeps outside the model's flat weights. It does not say where they are."""

    name: str  # the layer's
    layer: int  # its place in `all_layers`
    format: RowFormat
    first_state: tuple[float, ...] = ()  # the value that each array of `format.state` starts from
    size: int | None = None  # the `input_dim` of a plain `Embedding`, all of whose rows exist from the start
    trains: bool = True  # a frozen table is only read: its ids are not counted, and it does not grow
    min_count: int = 1
    first_values: FirstValues = FirstValues()


class Segment(Record, frozen=True):
    """A file that never changes, with some ids of a table in the order of their hashes."""

    folder: str
    name: str
    format: RowFormat
    start: int  # the lowest hash that it may hold
    stop: int  # one more than the highest
    ids: int
    rows: int  # ids that have a row
    nbytes: int
    is_finite: bool = True  # whether all its vectors are


class StoredTable(Record, frozen=True):
    """A table at one moment. Where several segments have an id, the last of them counts."""

    format: RowFormat
    segments: tuple[Segment, ...] = ()
    first_state: tuple[float, ...] = ()  # see `TableSpec`. It is for the rows of segments that lack that state
