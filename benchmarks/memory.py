"""Memory with models of 25 and 100 million weights, each in a new process. Run nothing beside it."""

from __future__ import annotations

import argparse

from benchmarks.models import BATCH, dense
from benchmarks.ratios import heading, line
from benchmarks.session import WORKERS, in_new_process, local_session, step_seconds
from distkeras import Trainer, datasets
from distkeras.spark.job.environment import peak_memory


def many_weights(layers: tuple[int, ...]) -> list[str]:
    """Memory counts from what the same run takes with a tiny model, before the large one is made."""
    rows = datasets.fashion_mnist(local_session())[1].limit(12 * WORKERS * BATCH).cache()
    peaks = []
    for widths in ((8,), layers):
        model = dense(*widths)
        trainer = Trainer(model, batch_size=BATCH, verbose=0)
        trainer.train(rows)
        peaks.append((trainer.history.workers["peak_memory"].max(), peak_memory()))
    copies = [(large - small) / (4 * model.count_params()) for small, large in zip(*peaks, strict=True)]
    return [f"{model.count_params():,} weights", f"{step_seconds(trainer):.2f}", *(f"{each:.1f}" for each in copies)]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    heading("AllReduce with Adam", "seconds a step", "a worker, in copies of the weights", "the driver")
    for layers in ((3200, 3500, 3200), (6700, 7000, 6800)):
        line(*in_new_process(many_weights, layers))


if __name__ == "__main__":
    main()
