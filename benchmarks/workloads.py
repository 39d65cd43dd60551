"""The five models whose steps are timed, each with its rows and the length of a run."""

from __future__ import annotations

import atexit
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pyarrow as pa
from pyarrow import parquet
from pyspark.sql import DataFrame, SparkSession

from benchmarks import models, tasks
from benchmarks.session import WORKERS


@dataclass(frozen=True)
class Workload:
    """The first epoch compiles and warms up, so no contender is timed in it."""

    name: str
    model: Callable[[], keras.Model]
    data: Callable[[], tuple[Any, Any]]
    batch: int  # rows a step for each of `WORKERS`
    steps: int  # in an epoch
    epochs: int
    suits_xla: bool = False  # whether TensorFlow's `fit` is faster with XLA on a CPU
    convolves: bool = False  # then JAX's `fit` is several times slower with many steps in a call

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows of one epoch."""
        rows = range(self.steps * WORKERS * self.batch)
        x, y = (array.take(rows, 0, mode="wrap") for array in self.data())
        return x, y


def _images() -> tuple[Any, Any]:
    return tasks.fashion()[0]


WORKLOADS = {
    each.name: each
    for each in (
        Workload("mlp", models.REFERENCE["mlp"], _images, models.BATCH, steps=300, epochs=6, suits_xla=True),
        Workload("cnn", models.REFERENCE["cnn"], _images, models.BATCH, steps=50, epochs=4, convolves=True),
        Workload("big", models.REFERENCE["big"], _images, models.BATCH, steps=25, epochs=4, suits_xla=True),
        Workload("resnet", models.resnet18, _images, models.RESNET_BATCH, steps=10, epochs=2, convolves=True),
        Workload("transformer", models.four_blocks, tasks.manual, models.TEXT_BATCH, steps=15, epochs=3),
    )
}


@cache
def frame_of(workload: Workload, spark: SparkSession) -> DataFrame:
    """The rows of one epoch, from a file, which spares each run's tasks from carrying them."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    table = pa.table([list(array) for array in workload.arrays()], ["features", "label"])
    parquet.write_table(table, folder / "rows.parquet", row_group_size=2500, write_statistics=False)
    return spark.read.parquet(folder.as_uri()).cache()
