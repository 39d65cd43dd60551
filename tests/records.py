"""Small records of every kind."""

import numpy as np

from distkeras.checkpoints.format import Checkpoint, HistoryPart, StoredHistory
from distkeras.history.commit_log import CommitLog
from distkeras.protocol.progress import RunPosition
from distkeras.protocol.snapshots import ModelState, SynchronousSnapshot

MODEL = ModelState(np.ones((3, 5), "float32"), np.zeros(0), [np.array(7), np.zeros((0, 2), bool)], {})


def checkpoint(number=0):
    history = StoredHistory([], HistoryPart(), CommitLog().totals())
    position, snapshot = RunPosition(np.arange(4.0), rows=12), SynchronousSnapshot([], 0, 0)
    return Checkpoint({}, number, {}, [0.1], [None], MODEL, position, snapshot, history, 1.5)
