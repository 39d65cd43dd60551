"""Reads pickles that name our classes by the modules in which an earlier release had them."""

from __future__ import annotations

import io
import pickle
from typing import Any

_MODULES = {
    "distkeras.analysis.history": "distkeras.history.history",
    "distkeras.analysis.commit_log": "distkeras.history.commit_log",
    "distkeras.analysis.simulator.cluster": "distkeras.simulation.cluster",
    "distkeras.scoring": "distkeras.inference.scorer",
    "distkeras.trainers.named": "distkeras.trainers",
}
_CLASSES = {("distkeras.trainers.legacy", "LastRun"): ("distkeras.history.steps", "RecordedSteps")}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*_CLASSES.get((module, name), (_MODULES.get(module, module), name)))


def unpickled(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
