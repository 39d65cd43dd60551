"""The task that predicts: Arrow batches in, a struct of outputs for each row out."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from distkeras import backends
from distkeras.arrays import aligned_copy
from distkeras.backends.protocols import Outputs
from distkeras.data.binding import Batch, Binding
from distkeras.data.columns import Kind
from distkeras.data.local import LocalTable
from distkeras.data.packed import Packed, Values
from distkeras.data.reader import Reader
from distkeras.errors import ModelError
from distkeras.inference.broadcast import BroadcastModels


@dataclass(frozen=True)
class Prediction:
    broadcast: BroadcastModels
    options: bytes  # pickled keywords of `Signature`, which may need Keras to load
    outputs: Sequence[int | str]  # to return: positions among the flat outputs, or keys of a dict of them
    expects_outputs: int | None  # if the driver had to assume how many there are
    batch_size: int
    skip_invalid: bool

    def __call__(self, batches: Iterator[pa.StructArray]) -> Iterator[pa.StructArray]:
        forward = self.broadcast.load("predict", _Forward)
        from distkeras.model import sampling
        from distkeras.model.signature import Signature

        signature, matched = Signature(forward.models[0], **pickle.loads(self.options)), None
        for batch in batches:
            arrays = batch.flatten()
            if matched is None and len(batch):  # a lazy plan has no sample on the driver
                try:
                    table = LocalTable(pa.table(arrays, signature.columns))
                    reader, rows = sampling.sample(signature, table, "input", self.skip_invalid)
                    matched = reader, signature.bind(rows, forward.models[0])
                except sampling.NoUsableRow:
                    if not self.skip_invalid:
                        raise
            columns = self._predict(forward, *matched, arrays) if matched and len(batch) else None
            columns = columns or [pa.nulls(len(batch), pa.list_(pa.float32()))] * len(self.outputs)
            yield pa.StructArray.from_arrays(columns, [f"output{index}" for index in range(len(columns))])

    def _predict(self, forward: _Forward, reader: Reader, binding: Binding, arrays: list[pa.Array]) -> list[pa.Array]:
        columns, good = reader.read(arrays)
        groups = list(self._groups(reader, columns, int(good.sum())))
        if not groups:
            return []
        batches = ({name: _taken(values, rows) for name, values in columns.items()} for rows in groups)
        results = [self._chosen(forward(binding, binding.bind(batch, training=False))) for batch in batches]
        positions = np.zeros(len(good), np.int64)
        positions[np.flatnonzero(good)[np.concatenate(groups)]] = np.arange(good.sum())
        return [_lists(parts, groups).take(pa.array(positions, mask=~good)) for parts in zip(*results, strict=True)]

    def _groups(self, reader: Reader, columns: dict[str, Any], rows: int) -> Iterator[np.ndarray]:
        """Batches of rows whose sequences are equally long, so that no prediction depends on padding."""
        sequences: list[Packed] = [columns[n] for n, form in reader.formats.items() if form.kind is Kind.SEQUENCE]
        alike = [np.arange(rows)]
        if sequences and rows:
            kinds = np.unique(np.stack([each.lengths for each in sequences], 1), axis=0, return_inverse=True)[1].ravel()
            alike = np.split(np.argsort(kinds, kind="stable"), np.cumsum(np.bincount(kinds))[:-1])
        for group in alike:
            yield from (group[start : start + self.batch_size] for start in range(0, len(group), self.batch_size))

    def _chosen(self, outputs: Outputs) -> list[np.ndarray]:
        count = sum(isinstance(key, int) for key in outputs)
        if self.expects_outputs not in (None, count) or not all(key in outputs for key in self.outputs):
            keys = [key for key in outputs if isinstance(key, str)]
            raise ModelError(
                f"The model has {count} outputs{f' named {keys}' * bool(keys)}. "
                "Give `output_col` as a list with a column for each, or as a dict by their names."
            )
        return [outputs[key] for key in self.outputs]


class _Forward:
    """The mean output of some models, compiled once for each kind of batch."""

    def __init__(self, models: list[Any]) -> None:
        self.models = models
        self._compiled: dict[Any, Callable[[Batch], Outputs]] = {}

    def __call__(self, binding: Binding, batch: Batch) -> Outputs:
        key = binding.slots, repr(binding.x)
        if key not in self._compiled:
            self._compiled[key] = backends.load().forward(self.models, binding)
        return self._compiled[key](batch)


def _taken(values: Values, rows: np.ndarray) -> Values:
    """Ascending `rows`, where a backend can read them without a second copy."""
    if isinstance(values, np.ndarray) and rows[-1] - rows[0] == len(rows) - 1:
        return aligned_copy(values[rows[0] : rows[-1] + 1])
    return values[rows]


def _lists(parts: Sequence[np.ndarray], groups: Sequence[np.ndarray]) -> pa.ListArray:
    if any(part.shape[:1] != group.shape for part, group in zip(parts, groups, strict=True)):
        raise ModelError(
            f"Each output must have a value for each row, but one has shape {parts[0].shape} for {len(groups[0])} rows."
        )
    lengths = np.repeat([part[0].size for part in parts], [len(part) for part in parts])
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, np.concatenate([part.reshape(-1) for part in parts]))
