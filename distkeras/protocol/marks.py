"""The points of a run at which the driver looks at the model, in rows trained on since its start."""

from __future__ import annotations

from distkeras.protocol.codec import Record


class Marks(Record, frozen=True):
    epoch_rows: int
    validation_every: int | None  # counted from the start of the run
    hooks_every: int | None  # counted from the start of each epoch

    @property
    def spacing(self) -> int:
        """No two marks in a row are further apart."""
        return min(self.epoch_rows, self.validation_every or self.epoch_rows, self.hooks_every or self.epoch_rows)

    def next_after(self, rows: int) -> int:
        marks = [_next_multiple(rows, self.epoch_rows), self._next_hook(rows)]
        if self.validation_every:
            marks.append(_next_multiple(rows, self.validation_every))
        return min(marks)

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
