"""Train Keras models on Spark.

Each name is imported when it is first used, so a process that only serves a predictor needs no PySpark.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from distkeras.version import VERSION

if TYPE_CHECKING:
    from distkeras.adapting.adapt import adapt
    from distkeras.analysis.advice import advise
    from distkeras.analysis.compare import compare
    from distkeras.analysis.comparison import Comparison
    from distkeras.analysis.sweep import sweep
    from distkeras.driver.resuming.loading import load_checkpoint
    from distkeras.errors import DistKerasError
    from distkeras.history.history import History
    from distkeras.layers.export import export
    from distkeras.model.gathering import all_gather
    from distkeras.recommending.top_k import top_k
    from distkeras.simulation.cluster import SimulatedCluster
    from distkeras.spark.session.options import ClusterOptions
    from distkeras.trainers import AllReduce as Trainer

# Or a driver would fill a GPU that a worker needs.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

__version__ = VERSION
__all__ = [
    "ClusterOptions",
    "Comparison",
    "DistKerasError",
    "History",
    "SimulatedCluster",
    "Trainer",
    "adapt",
    "advise",
    "all_gather",
    "compare",
    "export",
    "load_checkpoint",
    "sweep",
    "top_k",
]
_HOMES = {
    "ClusterOptions": "spark.session.options:ClusterOptions",
    "Comparison": "analysis.comparison:Comparison",
    "DistKerasError": "errors:DistKerasError",
    "History": "history.history:History",
    "SimulatedCluster": "simulation.cluster:SimulatedCluster",
    "Trainer": "trainers:AllReduce",
    "adapt": "adapting.adapt:adapt",
    "advise": "analysis.advice:advise",
    "all_gather": "model.gathering:all_gather",
    "compare": "analysis.compare:compare",
    "export": "layers.export:export",
    "load_checkpoint": "driver.resuming.loading:load_checkpoint",
    "sweep": "analysis.sweep:sweep",
    "top_k": "recommending.top_k:top_k",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            module, _, attribute = _HOMES[name].partition(":")
            globals()[name] = getattr(import_module(f"{__name__}.{module}"), attribute)
            return globals()[name]
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
