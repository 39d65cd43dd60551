"""The Spark session of the benchmarks, and how they time a trainer's steps."""

from __future__ import annotations

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import numpy as np
from pyspark.sql import SparkSession

T = TypeVar("T")
WORKERS = 2


def local_session(slots: int = WORKERS, /, **settings: str) -> SparkSession:
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    quiet: dict[str, Any] = {"spark.ui.showConsoleProgress": "false", "spark.ui.enabled": "false", **settings}
    return SparkSession.builder.master(f"local[{slots}]").config(map=quiet).getOrCreate()


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_errors_as_text, function, *arguments).result()


def _with_errors_as_text(function: Callable[..., T], *arguments: Any) -> T:
    """Spark's errors cannot be pickled."""
    try:
        return function(*arguments)
    except Exception as error:
        raise RuntimeError(str(error)) from error


def timed(call: Callable[[], T]) -> tuple[float, T]:
    began = time.perf_counter()
    result = call()
    return time.perf_counter() - began, result


def step_seconds(trainer: Any) -> float:
    """Of the last run, as its workers' own clocks saw it: without the first tenth, which warms up, or the last."""
    times = []
    for log in trainer._steps.workers:
        first, last = np.searchsorted(log.step, log.step[-1] * np.array([0.1, 0.9]))
        times.append((log.seconds[last] - log.seconds[first]) / (log.step[last] - log.step[first]))
    return float(np.mean(times))
