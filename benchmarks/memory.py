"""Memory with models of 25 and 100 million weights, each in a new process. Fails if a bound is passed."""

from __future__ import annotations

import argparse
import tempfile

from benchmarks.models import BATCH, dense
from benchmarks.ratios import heading, line
from benchmarks.session import WORKERS, in_new_process, local_session, step_seconds
from distkeras import Trainer, datasets
from distkeras.spark.job.environment import peak_memory

BOUNDS = {"a worker": 5.0, "the driver": 6.0}  # in copies of the weights
MODELS = (3200, 3500, 3200), (6700, 7000, 6800)


def many_weights(layers: tuple[int, ...], with_more: bool) -> tuple[int, float, list[float]]:
    """Returns the number of weights, the seconds of a step, and the copies that each of `BOUNDS` has held.

    Memory counts from what the same run takes with a tiny model, before the large one is made.
    """
    rows = datasets.fashion_mnist(local_session())[1].limit(12 * WORKERS * BATCH).cache()
    peaks = []
    for widths in ((8,), layers):
        model = dense(*widths)
        with tempfile.TemporaryDirectory() as folder:
            trainer = Trainer(model, batch_size=BATCH, checkpoint_dir=folder if with_more else None, verbose=0)
            trainer.train(rows, validation=0.25 if with_more else None)
        peaks.append((trainer.history.workers["peak_memory"].max(), peak_memory()))
    copies = [(large - small) / (4 * model.count_params()) for small, large in zip(*peaks, strict=True)]
    return model.count_params(), step_seconds(trainer), copies


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    heading("AllReduce with Adam", "seconds a step", "a worker, in copies of the weights", "the driver")
    misses = []
    for layers, with_more in ((MODELS[0], False), (MODELS[1], False), (MODELS[0], True)):
        weights, seconds, copies = in_new_process(many_weights, layers, with_more)
        name = f"{weights:,} weights{', with validation and checkpoints' if with_more else ''}"
        line(name, f"{seconds:.2f}", *(f"{each:.1f}" for each in copies))
        for (who, bound), held in zip(BOUNDS.items(), copies, strict=True):
            if held > bound:
                misses.append(f"With {name}, {who} held {held:.2f} copies, which is more than {bound:g}.")
    if misses:
        raise SystemExit("\n".join(misses))


if __name__ == "__main__":
    main()
