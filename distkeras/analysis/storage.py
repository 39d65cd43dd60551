"""Stores comparisons: the file of `Comparison.save`, and the `results_dir` that lets one be resumed.

Version 1 of the file is one JSON object: `format`, `version`, `metric`, `target` (null for the default), `conditions`,
and `runs`, a list for each trainer's name. A run has `divergence`, `options`, and a `history` as in `history.file`.

In a `results_dir`, `first.json` has a version, a digest of the data, and the shapes of the weights in `first.npz`,
which all runs start from. Each run is a comparison's file of its own, named by a digest of all that it was made with.
"""

from __future__ import annotations

import hashlib
import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyspark

from distkeras.errors import DistKerasError
from distkeras.history.file import Format
from distkeras.history.history import History
from distkeras.simulation.cluster import SimulatedCluster
from distkeras.trainers.base import BaseTrainer, batch_of, compiled_with, global_batch_of
from distkeras.version import VERSION

COMPARISON = Format("comparison", 1)
# The history records the options of the first line. The others change no result, or may hold a password.
_UNTOLD = {
    *("keras_model", "worker_optimizer", "num_workers", "batch_size", "num_epoch", "communication_window", "seed"),
    *("verbose", "cluster", "master_port", "redis_url", "checkpoint_dir", "resume", "max_failures", "custom_objects"),
}
_START = Format("comparison-start", 1)


@dataclass(frozen=True)
class Run:
    history: History
    divergence: str | None = None  # the error's message, if the loss stopped being finite
    options: Mapping[str, str] = field(default_factory=dict)  # see `options_of`


def to_json(runs: Mapping[str, Sequence[Run]]) -> dict[str, Any]:
    return {name: [vars(run) | {"history": run.history.to_json()} for run in own] for name, own in runs.items()}


def from_json(runs: Mapping[str, Any]) -> dict[str, list[Run]]:
    return {
        name: [Run(History.from_json(run["history"]), run["divergence"], run["options"]) for run in own]
        for name, own in runs.items()
    }


def options_of(trainer: BaseTrainer) -> dict[str, str]:
    """The trainer's options that are not at their defaults, and that the history does not record."""
    told = {each.name: each.default for each in fields(trainer) if each.init and each.name not in _UNTOLD}
    texts = {name: text_of(getattr(trainer, name)) for name in told}
    return {name: text for name, text in texts.items() if told[name] is MISSING or text != text_of(told[name])}


def text_of(value: Any) -> str:
    """Describes a value by a text that is the same in every process. Code is described by its name alone."""
    if isinstance(value, np.generic | np.ndarray):
        return text_of(value.tolist())
    if value is None or isinstance(value, str | Real):
        return repr(value)
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key!r}: {text_of(each)}' for key, each in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(text_of, value))}]"
    if is_dataclass(value) and not isinstance(value, type):
        arguments = (f"{each.name}={text_of(getattr(value, each.name))}" for each in fields(value))
        return f"{type(value).__name__}({', '.join(arguments)})"
    return getattr(getattr(value, "func", value), "__name__", type(value).__name__)


def conditions_of(cluster: SimulatedCluster | None) -> dict[str, str]:
    """What holds for all the runs, as lines for a reader."""
    import keras

    releases = f"Keras {keras.__version__} on {keras.config.backend()}, PySpark {pyspark.__version__}"
    lines = {"Versions": f"distkeras {VERSION}, {releases}, Python {platform.python_version()}"}
    if cluster:
        speeds, starts = (", ".join(f"{x:.3g}" for x in each) for each in (cluster.speeds, cluster.start_times))
        lines["Simulator"] = (
            f"a step takes {cluster.step_seconds * 1e3:.4g} ms with a jitter of {cluster.jitter:.0%}; speeds {speeds}; "
            f"starts at {starts} s; links of {cluster.bandwidth / 1e6:.4g} MB/s and {cluster.latency * 1e3:.3g} ms; "
            f"{cluster.servers} Redis server{'s' * (cluster.servers > 1)}. Starting up, validation and the "
            "processor's time for an exchange cost nothing"
        )
    return lines


class ResultsFolder:
    def __init__(self, path: str | os.PathLike[str], data: str, weights: list[np.ndarray], cluster: Any) -> None:
        """`data` is a digest of the rows. `self.weights` are the first weights of the folder's first run."""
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
        return COMPARISON.read(path, lambda stored: from_json(stored["runs"])["run"][0]) if path.exists() else None

    def keep(self, trainer: BaseTrainer, run: Run) -> None:
        fields = {"metric": "val_loss", "target": None, "conditions": {}, "runs": to_json({"run": [run]})}
        COMPARISON.write(self._file(trainer), fields)

    def _file(self, trainer: BaseTrainer) -> Path:
        from distkeras.model.internals import all_layers

        batch = f"{combined} combined" if (combined := global_batch_of(trainer)) else batch_of(trainer, 1)
        sizes = [trainer.num_workers, batch, trainer.num_epoch]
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
