"""The mlp on two hosts whose links are shaped. Start it with scripts/isolated.sh, and run nothing beside it."""

from __future__ import annotations

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyspark.sql import SparkSession

from benchmarks.models import BATCH, REFERENCE
from benchmarks.ratios import heading, line
from benchmarks.session import WORKERS, step_seconds
from benchmarks.standalone import SECURITY, Standalone
from distkeras import ClusterOptions, datasets
from distkeras.cluster import versions
from distkeras.data.columns import from_numpy
from distkeras.trainers import DOWNPOUR, AllReduce, AveragingTrainer, DiLoCo

LINKS = {"unshaped": None, "1 Gbit/s": 1e9, "0.1 Gbit/s": 1e8}
EPOCHS = {AllReduce: 1, DiLoCo: 3, DOWNPOUR: 3, AveragingTrainer: 8}  # of 50 steps


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with ExitStack() as stack:
        cluster = Standalone(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())), WORKERS)
        settings: dict[str, Any] = {**SECURITY, "spark.ui.showConsoleProgress": "false", "spark.ui.enabled": "false"}
        spark = stack.enter_context(SparkSession.builder.master(cluster.master_url).config(map=settings).getOrCreate())
        x, y = (array[: 50 * WORKERS * BATCH] for array in datasets.fashion_mnist_arrays()[0])
        rows = versions.from_arrow(
            spark, pa.table({"features": from_numpy(x).cast(pa.list_(pa.float32())), "label": y})
        )
        rows.cache().count()
        heading("ms a step", *LINKS)
        for kind, epochs in EPOCHS.items():
            options: dict[str, Any] = {"num_workers": WORKERS, "batch_size": BATCH, "num_epoch": epochs, "verbose": 0}
            options |= {"redis_url": cluster.redis_url} if kind is DOWNPOUR else {}
            trainer, cells = kind(REFERENCE["mlp"](), cluster=ClusterOptions(encrypt=False), **options), []
            for bits in LINKS.values():
                for host in (cluster.redis_host, *cluster.workers):
                    host.limit(bits)
                trainer.train(rows)
                cells.append(f"{1000 * step_seconds(trainer):.1f}")
            line(f"{kind.__name__}, window {trainer._scheme(WORKERS).window}", *cells)


if __name__ == "__main__":
    main()
