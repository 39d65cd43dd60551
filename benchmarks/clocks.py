"""Whether the seconds of `compare` can be trusted, real or simulated. Run nothing beside it.

`same`: three identical trainers. `straggler` and `link`: a simulator that is set to one short run, against real runs of
other trainers. Start `link` with scripts/isolated.sh.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from pyspark.sql import DataFrame

from benchmarks import slow_links, stragglers
from benchmarks.models import BATCH, REFERENCE
from benchmarks.ratios import Repeat, Table, line, record
from benchmarks.session import local_session
from distkeras import SimulatedCluster, compare, datasets
from distkeras.trainers import DOWNPOUR, AllReduce, AveragingTrainer, DiLoCo, Forecast

PREDICTED = {AllReduce: {}, DiLoCo: {"communication_window": 20}, DOWNPOUR: {}, Forecast: {}}
_PROBE_STEPS, _STEPS = 50, 100  # of each worker


def same(repeats: int, seeds: int) -> None:
    """Each comparison has that many `seeds`. The first is the session's first, too."""
    training, test = datasets.fashion_mnist(local_session())
    found: dict[str, list[Repeat]] = {}
    for kind in (AllReduce, Forecast):
        for first in range(0, repeats * seeds, seeds):
            own = range(first, first + seeds)
            trainer = kind(REFERENCE["mlp"](), batch_size=BATCH, num_epoch=2, verbose=0)
            table = compare(dict.fromkeys("abc", trainer), training, validation=test, seeds=own).table
            columns = table[["seconds", "seconds_to_target", "rows_to_target"]]
            spread = (columns.max(skipna=False) / columns.min()).to_dict()
            record("clocks", kind.__name__, table["seconds_to_target"].to_dict())
            found.setdefault(kind.__name__, []).append(spread)
    spreads = Table(found)
    for name in spread:
        spreads.row(f"{name}, the most over the least", lambda repeat, name=name: repeat[name])  # type: ignore[misc]


def predict(make: Callable[..., Any], rows: DataFrame, workers: int, repeats: int) -> None:
    """`make` gives a trainer for the real cluster, from its class, its seed and options."""
    short, long = (rows.limit(steps * workers * BATCH).cache() for steps in (_PROBE_STEPS, _STEPS))
    found: dict[str, list[Repeat]] = {kind.__name__: [] for kind in PREDICTED}
    held_out, ranked = rows.limit(workers * BATCH).cache(), 0
    for seed in range(repeats):
        (probe := make(AveragingTrainer, seed, communication_window=5)).train(short)
        cluster = SimulatedCluster.from_history(probe.history, start_times=[0])  # as in `compare`
        trainers = {kind.__name__: make(kind, seed, **options) for kind, options in PREDICTED.items()}
        real, simulated = (
            compare(trainers, long, validation=held_out, simulate=how, seeds=[seed]).table["seconds"]
            for how in (False, cluster)
        )
        ranked += real.rank().equals(simulated.rank())
        for name, own in found.items():
            own.append(record("clocks", name, {"real": real[name], "simulated": simulated[name]}))
    table = Table(found)
    table.plain("real seconds", "real", ".1f")
    table.ratio("simulated over real", "simulated", "real")
    line("ranked rightly", f"{ranked} of {repeats}")


def straggler(repeats: int) -> None:
    def make(kind: Any, seed: int, **options: Any) -> Any:
        options |= {"num_workers": workers, "batch_size": BATCH, "augment": stragglers.sleep, "verbose": 0}
        return kind(stragglers.seeded_model(seed), seed=seed, **options)

    workers = len(stragglers.SPEEDS)
    predict(make, datasets.fashion_mnist(local_session(workers))[0], workers, repeats)


def link(repeats: int) -> None:
    with slow_links.two_hosts() as (cluster, spark):
        rows = datasets.fashion_mnist(spark)[0]
        predict(partial(slow_links.trainer_on, cluster, 1e8), rows, len(cluster.workers), repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["same", "straggler", "link"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=1, help="in each comparison of `same`")
    options = parser.parse_args()
    if options.part == "same":
        return same(options.repeats, options.seeds)
    (straggler if options.part == "straggler" else link)(options.repeats)


if __name__ == "__main__":
    main()
