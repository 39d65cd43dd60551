"""A column of a batch as it goes from one worker to another: its bytes, and the length of each row.

Rows go as they are stored, so `preprocess` and `augment` are the borrower's work. Objects go as Arrow.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from distkeras.arrays import aligned_copy
from distkeras.data import raw
from distkeras.data.packed import Packed, expanded

Lent = tuple[np.ndarray, np.ndarray]


def lend(rows: Packed) -> Lent:
    if isinstance(rows.expand, raw.Objects):
        data = pa.record_batch([rows.expand.column(rows)], names=["lent"]).serialize()
        return np.frombuffer(data, np.uint8), rows.lengths
    return rows.items.view(np.uint8), rows.lengths


def take_in(lent: Lent, like: Packed) -> np.ndarray:
    """`like`: any of the borrower's own rows of that column."""
    data, lengths = lent
    if isinstance(like.expand, raw.Objects):
        batch = pa.ipc.read_record_batch(pa.py_buffer(data.copy()), pa.schema({"lent": like.expand.kind}))
        return expanded(raw.pack(batch.column(0)))
    return expanded(Packed(aligned_copy(data).view(like.items.dtype), lengths, like.expand))
