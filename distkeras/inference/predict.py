"""The task that predicts: Arrow batches in, a struct of outputs for each row out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from distkeras import backends
from distkeras.arrays import aligned_copy
from distkeras.backends.protocols import Outputs
from distkeras.data import invalid_rows
from distkeras.data.binding import Batch, Binding
from distkeras.data.columns import ragged
from distkeras.data.columns.decode import Reader
from distkeras.data.columns.ragged import Values
from distkeras.data.columns.shapes import extent, length_ranges
from distkeras.errors import DataError, ModelError
from distkeras.inference.broadcast import BroadcastModels
from distkeras.inference.outputs import arrow_type, as_lists
from distkeras.inference.padding import OutputPadding
from distkeras.spark.frames.collect import LocalTable

if TYPE_CHECKING:
    from distkeras.model.inputs.matching import Match
    from distkeras.model.inputs.signature import Signature


@dataclass(frozen=True)
class Prediction:
    broadcast: BroadcastModels
    signature: bytes  # pickled without its model. It may need Keras to load
    outputs: Sequence[int | str]  # to return: positions among the flat outputs, or keys of a dict of them
    dtypes: Sequence[str]  # of those outputs
    expects_outputs: int | None  # if the driver had to assume how many there are
    batch_size: int
    skip_invalid: bool

    def __call__(self, batches: Iterator[pa.StructArray]) -> Iterator[pa.StructArray]:
        forward = self.broadcast.load("predict", _Forward)
        from distkeras.replication.pickling import loads

        signature = replace(loads(self.signature), model=forward.models[0])
        matches: dict[Any, Match | None] = {}  # a lazy plan has no sample on the driver
        for batch in batches:
            arrays = batch.flatten()
            shapes = () if signature.is_raw else tuple(extent(length_ranges(array)) for array in arrays)
            if len(batch) and not matches.get(shapes):
                matches[shapes] = self._match(signature, arrays)
            matched = matches[shapes] if len(batch) else None
            columns = self._predict(forward, matched.readers["input"], matched.binding, arrays) if matched else None
            columns = columns or [pa.nulls(len(batch), arrow_type(dtype)) for dtype in self.dtypes]
            yield pa.StructArray.from_arrays(columns, [f"output{index}" for index in range(len(columns))])

    def _match(self, signature: Signature, arrays: list[pa.Array]) -> Match | None:
        from distkeras.model.inputs.formats import NoUsableRow
        from distkeras.model.inputs.matching import match

        table = LocalTable(pa.table(arrays, signature.columns))
        try:
            as_ragged = backends.load().engine.as_ragged
            return match(signature, signature.model, {"input": table}, self.skip_invalid, table.rows, as_ragged)
        except NoUsableRow:
            if self.skip_invalid:
                return None
            raise

    def _predict(self, forward: _Forward, reader: Reader, binding: Binding, arrays: list[pa.Array]) -> list[pa.Array]:
        columns, good = reader.read(arrays)
        done, results = [], []
        padding = OutputPadding(columns, binding, lambda batch: self._chosen(forward(binding, batch)))
        for rows in self._groups(binding, columns):
            rows, batch = self._bound(binding, columns, rows)
            if len(rows):
                for some, outputs in padding.removed(rows, self._chosen(forward(binding, batch))):
                    done.append(some)
                    results.append(outputs)
        if not done:
            return []
        positions, scored = np.full(len(good), -1), np.flatnonzero(good)[np.concatenate(done)]
        positions[scored] = np.arange(len(scored))
        order, counts = pa.array(positions, mask=positions < 0), list(map(len, done))
        return [as_lists(parts, counts, dtype).take(order) for *parts, dtype in zip(*results, self.dtypes, strict=True)]

    def _bound(self, binding: Binding, columns: dict[str, Values], rows: np.ndarray) -> tuple[np.ndarray, Batch]:
        """The rows that are not skipped, and their batch."""
        batch = {name: _taken(values, rows) for name, values in columns.items()}
        try:
            return rows, invalid_rows.bound(binding, batch, "a row of the input data")
        except DataError:
            batch, kept = invalid_rows.without_invalid_rows(binding, batch, np.ones(len(rows), bool), len(rows))
            if not self.skip_invalid or kept.all():
                raise
        return rows[kept], binding.bind(batch, training=False) if kept.any() else []

    def _groups(self, binding: Binding, columns: dict[str, Values]) -> Iterator[np.ndarray]:
        """Batches of rows that have the same shapes, so that only the columns of `pad_values` are padded."""
        for group in ragged.alike(columns, binding.pad_values):
            yield from (group[i : i + self.batch_size] for i in range(0, len(group), self.batch_size))

    def _chosen(self, outputs: Outputs) -> list[np.ndarray]:
        count = sum(isinstance(key, int) for key in outputs)
        if self.expects_outputs not in (None, count) or not all(key in outputs for key in self.outputs):
            keys = [key for key in outputs if isinstance(key, str)]
            raise ModelError(
                f"The model has {count} outputs{f' named {keys}' if keys else ''}. "
                "Give `output_col` as a list with a column for each, or as a dict by their names."
            )
        return [outputs[key] for key in self.outputs]


class _Forward:
    """Computes the models' output, with a function that is compiled once for each kind of batch."""

    def __init__(self, models: list[Any]) -> None:
        self.models = [model for model, _ in models]
        self._compiled: dict[Any, Callable[[Batch], Outputs] | None] = {}

    def __call__(self, binding: Binding, batch: Batch) -> Outputs:
        from distkeras.backends.common.predict import Forward

        candidates = binding.ever_more_fixed(batch, len(batch[0]))
        for candidate in candidates:
            key = candidate.feeds, candidate.rows, repr(candidate.x)
            if key not in self._compiled:
                try:
                    self._compiled[key] = Forward(backends.load().engine, self.models, candidate)
                except Exception:  # the user's code may raise anything
                    if candidate is candidates[-1]:
                        raise
                    self._compiled[key] = None
            if compiled := self._compiled[key]:
                break
        assert compiled is not None
        return compiled(batch)


def _taken(values: Values, rows: np.ndarray) -> Values:
    """Take the ascending `rows`, aligned so that a backend can read them without a second copy."""
    if isinstance(values, np.ndarray) and rows[-1] - rows[0] == len(rows) - 1:
        return aligned_copy(values[rows[0] : rows[-1] + 1])
    return values[rows]
