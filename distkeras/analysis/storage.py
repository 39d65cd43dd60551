"""The runs of a comparison, what a reader is told of them, and the file of `Comparison.save`.

Version 1 of the file is one JSON object: `format`, `version`, `metric`, `target` (null for the default), `conditions`,
and `runs`, a list for each trainer's name. A run has `divergence`, `options`, and a `history` as in `history.file`.
"""

from __future__ import annotations

import platform
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from numbers import Real
from typing import Any

import numpy as np
import pyspark

from distkeras.history.file import Format
from distkeras.history.history import History
from distkeras.simulation.cluster import SimulatedCluster
from distkeras.trainers.base import BaseTrainer
from distkeras.version import VERSION

COMPARISON = Format("comparison", 1)
# The history records the options of the first line. The others change no result, or may hold a password.
_UNTOLD = {
    *("keras_model", "worker_optimizer", "num_workers", "batch_size", "num_epoch", "communication_window", "seed"),
    *("verbose", "cluster", "master_port", "redis_url", "checkpoint_dir", "resume", "max_failures", "custom_objects"),
    "table_dir",
}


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
    """Describes a value for a reader. Code is described by its name alone."""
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
