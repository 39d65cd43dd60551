"""Keeps a comparison's runs as they end, so that it can be resumed.

`first.json` has a version, a digest of the data, and the shapes of the weights in `first.npz`, which all runs start
from. Each run is a comparison's file of its own, named by a digest of all that it was made with.
"""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from distkeras.analysis import runs
from distkeras.analysis.runs import COMPARISON, Run, options_of, text_of
from distkeras.errors import DistKerasError
from distkeras.history.file import Format
from distkeras.trainers.base import BaseTrainer, compiled_with

_START = Format("comparison-start", 1)


class ResultsFolder:
    def __init__(self, path: str | os.PathLike[str], data: str, weights: list[np.ndarray], cluster: Any) -> None:
        """`data`: a digest. `self.weights` are those that the folder was begun with."""
        self._path, self._cluster, self.weights = Path(path), cluster, weights
        first, arrays = self._path / "first.json", self._path / "first.npz"
        known = {"data": data, "model": [list(np.shape(each)) for each in weights]}
        if not first.exists():
            self._path.mkdir(parents=True, exist_ok=True)
            np.savez(arrays, *(np.frombuffer(np.asarray(each).tobytes(), np.uint8) for each in weights))
            _START.write(first, known)
        begun = _START.read(first, lambda stored: {name: stored[name] for name in known})
        for name, value in begun.items():
            if value != known[name]:
                raise DistKerasError(
                    f"The runs in {path} are another comparison's: their {name} differs. Name another `results_dir`."
                )
        with np.load(arrays) as stored:  # as bytes, since NumPy cannot store bfloat16
            pairs = zip(stored.values(), map(np.asarray, weights), strict=True)
            self.weights = [raw.view(like.dtype).reshape(like.shape) for raw, like in pairs]

    def find(self, trainer: BaseTrainer) -> Run | None:
        path = self._file(trainer)
        return COMPARISON.read(path, lambda stored: runs.from_json(stored["runs"])["run"][0]) if path.exists() else None

    def keep(self, trainer: BaseTrainer, run: Run) -> None:
        fields = {"metric": "val_loss", "target": None, "conditions": {}, "runs": runs.to_json({"run": [run]})}
        COMPARISON.write(self._file(trainer), fields)

    def _file(self, trainer: BaseTrainer) -> Path:
        from distkeras.model.internals import all_layers

        sizes = [getattr(trainer, name, None) for name in ("num_workers", "batch_size", "num_epoch")]
        window, compiled = getattr(trainer, "communication_window", None), _configured(compiled_with(trainer))
        layers = [[type(layer), _plain_attributes(layer)] for layer in all_layers(trainer.keras_model)]
        rule = _plain_attributes(getattr(trainer, "rule", SimpleNamespace()))
        text = text_of([options_of(trainer), sizes, window, compiled, layers, rule, self._cluster])
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        return self._path / f"{type(trainer).__name__}-{digest}-seed-{trainer.seed}.json"


def _plain_attributes(thing: Any) -> dict[str, Any]:
    """Names are left out, as Keras numbers them in each process."""
    known = vars(thing) | {name: getattr(thing, name, None) for name in ("trainable", "activation")}
    return {
        name: value
        for name, value in sorted(known.items())
        if name == "activation" or (isinstance(value, int | float) and name != "built" and not name.startswith("_"))
    }


def _configured(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _configured(each) for key, each in value.items() if key != "name"}
    if isinstance(value, list | tuple):
        return list(map(_configured, value))
    return [type(value), _configured(value.get_config())] if hasattr(value, "get_config") else value
