"""Under `steps_per_epoch`, a resumed run goes on through the rows from where its checkpoint left off."""

from __future__ import annotations

from dataclasses import replace

from distkeras.checkpoints.format import Checkpoint
from distkeras.data.partitioning import RowAssignment
from distkeras.data.sampling import SampledAssignment
from distkeras.protocol.snapshots import AsynchronousSnapshot

_KEY = "row order"  # in a checkpoint's `identity`


def stored(assignment: RowAssignment) -> dict[str, dict[str, int]]:
    """What a checkpoint needs to know of the assignment, for `continued`."""
    if not isinstance(assignment, SampledAssignment):
        return {}
    order = {"first_row": assignment.first_row, "step_rows": assignment.step_rows}
    return {_KEY: order | {"first_used": assignment.digested_rows}}


def continued(assignment: SampledAssignment, found: Checkpoint | None) -> SampledAssignment:
    """With another combined batch, the epochs are shifted so that the next one begins at the same row."""
    if not (found and (order := found.identity.get(_KEY))):
        return assignment
    epochs = found.position.epoch
    if isinstance(found.snapshot, AsynchronousSnapshot) and found.snapshot.whole_epochs is not None:
        epochs = min(epochs, found.snapshot.whole_epochs)  # the run catches up from there
    shift = epochs * found.identity["steps_per_epoch"] * (order["step_rows"] - assignment.step_rows)
    return replace(assignment, first_row=order["first_row"] + shift, first_used=order["first_used"])
