"""Train Keras models on Spark. Importing this package loads neither Keras nor Matplotlib."""

import os

from distkeras.adapting.adapt import adapt
from distkeras.analysis.advice import advise
from distkeras.analysis.compare import compare
from distkeras.analysis.comparison import Comparison
from distkeras.analysis.sweep import sweep
from distkeras.errors import DistKerasError
from distkeras.history.history import History
from distkeras.model.gathering import all_gather
from distkeras.simulation.cluster import SimulatedCluster
from distkeras.spark.session.options import ClusterOptions
from distkeras.trainers import AllReduce as Trainer
from distkeras.version import VERSION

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
    "sweep",
]
