"""What `on_invalid="skip"` has left out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from distkeras.errors import DataError
from distkeras.protocol.reports import Ready


def skipped_rows(ready: Sequence[Ready]) -> Iterator[str]:
    """A sentence on each table with invalid rows, given every worker's report."""
    for table, shares in (("training", [r.training for r in ready]), ("validation", [r.validation for r in ready])):
        kept, skipped = sum(share.usable for share in shares), sum(share.skipped for share in shares)
        if skipped and not kept:
            raise DataError(f"Every one of the {skipped} {table} rows is invalid. Clean the data first.")
        if skipped:
            yield f"Skipped {skipped} of {kept + skipped} {table} rows as invalid."
