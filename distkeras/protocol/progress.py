"""A run's position, and the sync points that lie ahead of it."""

from __future__ import annotations

import numpy as np
from msgspec.structs import replace

from distkeras.protocol.codec import Record


class RunPosition(Record, frozen=True, rename={"synced": "marked"}):
    """How far a run has come. Rows count from its start, and include those that a slow worker left out."""

    metrics: np.ndarray  # their state, for the epoch under way
    epoch: int = 0  # the one under way, from 0
    rows: int = 0
    synced: int = 0  # rows at the last sync point
    began: int = 0  # rows at the start of the epoch
    dropped: int = 0  # in the epoch
    dropped_before: int = 0  # in earlier ones

    @property
    def into_epoch(self) -> int:
        """0 for as long as a resumed run makes up for earlier epochs."""
        return max(self.rows - self.began, 0)

    @property
    def trained(self) -> int:
        return self.rows - self.dropped - self.dropped_before

    def __str__(self) -> str:
        if self.into_epoch:
            return f"{self.into_epoch:,} rows into epoch {self.epoch + 1}"
        return "after 1 epoch" if self.epoch == 1 else f"after {self.epoch} epochs"

    def plus(self, rows: int, metrics: np.ndarray, dropped: int = 0) -> RunPosition:
        """`metrics`: their state with those rows in it."""
        return replace(self, metrics=metrics, rows=self.rows + rows + dropped, dropped=self.dropped + dropped)

    def next_epoch(self, empty: np.ndarray) -> RunPosition:
        """`empty`: the metrics' state for no rows."""
        ended = replace(self, epoch=self.epoch + 1, began=self.rows, dropped_before=self.dropped_before + self.dropped)
        return ended.same_epoch_anew(empty)

    def same_epoch_anew(self, empty: np.ndarray) -> RunPosition:
        return replace(self, metrics=empty, rows=self.began, synced=self.began, dropped=0)

    def for_epochs_of(self, rows: int) -> RunPosition:
        """The start of this epoch, as if each earlier one had had that many rows. `trained` stays as it is."""
        began = self.epoch * rows
        dropped_before = self.dropped_before + began - self.began
        return replace(self, rows=began, synced=began, began=began, dropped=0, dropped_before=dropped_before)


class SyncPoints(Record, frozen=True):
    """The points at which the driver looks at the model, in rows trained on since the start of the run."""

    epoch_rows: int
    validation_every: int | None  # counted from the start of the run
    hooks_every: int | None  # counted from the start of each epoch

    @property
    def without_hooks(self) -> SyncPoints:
        """The points at which the workers must agree on a model. A batch hook may not need one."""
        return replace(self, hooks_every=None)

    @property
    def spacing(self) -> int:
        """No two sync points in a row are further apart."""
        return min(self.epoch_rows, self.validation_every or self.epoch_rows, self.hooks_every or self.epoch_rows)

    def next_after(self, rows: int) -> int:
        hook = self._next_hook(rows)  # at the end of the epoch, at the latest
        return min(hook, _next_multiple(rows, self.validation_every)) if self.validation_every else hook

    def validation_between(self, before: int, after: int) -> bool:
        return self.validation_every is not None and _next_multiple(before, self.validation_every) <= after

    def hook_between(self, before: int, after: int) -> bool:
        """Batch hooks also fire at the end of an epoch."""
        return self._next_hook(before) <= after

    def _next_hook(self, rows: int) -> int:
        into = rows % self.epoch_rows
        return rows - into + min(_next_multiple(into, self.hooks_every or self.epoch_rows), self.epoch_rows)


def _next_multiple(rows: int, of: int) -> int:
    return (rows // of + 1) * of
