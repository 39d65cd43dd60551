"""The task that evaluates: one partition in, the state of the metrics out."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from distkeras import backends
from distkeras.backends.protocols import Replica
from distkeras.data import grouping, invalid_rows
from distkeras.data.binding import Batch, Binding
from distkeras.data.columns.decode import Reader
from distkeras.data.columns.ragged import Values
from distkeras.data.loading.dataset import chunked
from distkeras.errors import report_of
from distkeras.inference.broadcast import BroadcastModels

SCHEMA = "metrics binary, rows long, skipped long, error string"
_ROW_BYTES = 2**22


@dataclass(frozen=True)
class Evaluation:
    broadcast: BroadcastModels
    binding: bytes  # pickled: `preprocess` may need Keras to load
    reader: Reader
    batch_size: int

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yields one row, or several if the state has large updates of replayed metrics."""
        result = _no_result()
        try:
            for batch in batches:
                self._add(result, batch)
                if result["metrics"].nbytes > _ROW_BYTES:
                    yield _row(result)
                    result = _no_result()
        except Exception as error:  # returned, so that the driver raises it as it was, and Spark does not retry
            result["error"] = json.dumps(report_of(error))
        yield _row(result)

    def _add(self, result: dict[str, Any], batch: pa.RecordBatch) -> None:
        replica, binding, weights = self.broadcast.load(self.binding, self._replica)
        columns, good = self.reader.read(batch.columns)
        if self.reader.skip_invalid:
            columns, good = invalid_rows.without_invalid_rows(binding, columns, good, self.batch_size)
        count = int(good.sum())
        parts = (np.arange(start, min(start + self.batch_size, count)) for start in range(0, count, self.batch_size))
        batches = ({name: values[rows] for name, values in columns.items()} for rows in parts)
        bound = self._bound(binding, batches)
        metrics = replica.evaluate(weights, replica.moving(), chunked(bound))
        result["metrics"] = replica.tally.merged([result["metrics"], metrics]) if result["rows"] else metrics
        result["rows"] += count
        result["skipped"] += len(good) - count

    def _bound(self, binding: Binding, batches: Iterable[Mapping[str, Values]]) -> Iterator[Batch]:
        any_row = "a row of the evaluation data"
        if not binding.evaluates_by_shape:
            return (invalid_rows.bound(binding, batch, any_row) for batch in batches)
        groups = (group for batch in batches for group in grouping.bound_groups(binding, batch, any_row))
        return grouping.pooled(groups, self.batch_size)

    def _replica(self, models: list[Any]) -> tuple[Replica, Binding, np.ndarray]:
        from distkeras.backends.common.replica import BaseReplica
        from distkeras.model.layout import FlatLayout
        from distkeras.replication.pickling import loads

        binding, ((model, parts),) = loads(self.binding), models
        replica = BaseReplica(backends.load().engine, model, parts, binding)
        return replica, binding, FlatLayout(model.trainable_weights).read()


def _no_result() -> dict[str, Any]:
    return {"metrics": np.zeros(0), "rows": 0, "skipped": 0, "error": None}


def _row(result: dict[str, Any]) -> pa.RecordBatch:
    schema = pa.schema(zip(result, [pa.binary(), pa.int64(), pa.int64(), pa.string()], strict=True))
    return pa.RecordBatch.from_pylist([result | {"metrics": result["metrics"].astype("<f8").tobytes()}], schema)
