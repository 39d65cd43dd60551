"""Reads arrays or a DataFrame, and opens a launcher in virtual time for their rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any

from distkeras.centre.memory import MemoryHost
from distkeras.model.inputs.matching import Tables, fraction
from distkeras.model.inputs.signature import Signature
from distkeras.simulation.cluster import SimulatedCluster
from distkeras.simulation.faults import FaultyCluster, FaultyLauncher
from distkeras.simulation.launcher import SimulatedLauncher
from distkeras.simulation.state import Fabric
from distkeras.spark.frames.collect import LocalData


@contextmanager
def in_simulation(
    signature: Signature, data: Any, validation: Any, workers: int | None, cluster: SimulatedCluster, timeout: float
) -> Iterator[SimulatedLauncher]:
    if workers is None:
        raise ValueError("`simulate` needs to know how many workers to run: give the trainer `num_workers`.")
    data = LocalData.of(data, "data")
    given = {name: getattr(signature, name) for name in ("features_col", "label_col", "weight_col")}
    options = data.column_options(given)
    signature = replace(signature, **options).for_table(data.has_column)
    options, raw = {name: getattr(signature, name) for name in given}, signature.is_raw
    training = data.table(options, signature.columns, "training", raw=raw)
    if validation is None or isinstance(validation, Real):
        validation = fraction(validation)
    else:
        validation = LocalData.of(validation, "validation").table(options, signature.columns, "validation", raw=raw)

    tables, workers = Tables(signature, training, validation), int(workers)
    if isinstance(cluster, FaultyCluster):
        launcher: SimulatedLauncher = FaultyLauncher(cluster, workers, tables, timeout)
    else:
        launcher = SimulatedLauncher(Fabric(cluster, MemoryHost(), workers), tables)
    with closing(launcher.fabric.scheduler):
        yield launcher
