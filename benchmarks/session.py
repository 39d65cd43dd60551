"""The Spark session of the benchmarks, and how they time a trainer's steps."""

from __future__ import annotations

import argparse
import math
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


def step_seconds(trainer: Any, warm_up: float = 0.1) -> float:
    """Of the last run, as its workers' own clocks saw it. NaN if the run had too few compiled calls to tell.

    It leaves out the first call, the part `warm_up` of the steps, and the last tenth, in which some workers have ended.
    """
    times = []
    for log in trainer._steps.workers:
        first, last = np.searchsorted(log.step, np.round(log.step[-1] * np.array([warm_up, 0.9])))
        if (last := max(last, first + 1)) == len(log.step):
            return math.nan
        times.append((log.seconds[last] - log.seconds[first]) / (log.step[last] - log.step[first]))
    return float(np.mean(times))


def at_least(least: int) -> Callable[[str], int]:
    """The type of an option that counts."""

    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return count
