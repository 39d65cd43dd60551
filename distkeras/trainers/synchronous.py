"""The default trainer, and the baseline of one worker."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from distkeras import checks
from distkeras.driver.spec import DEFAULT_BATCH
from distkeras.model.optimizers import lr_constants
from distkeras.trainers.base import BaseTrainer, options
from distkeras.transport.compression import Compression
from distkeras.workers.allreduce import AllReduceScheme
from distkeras.workers.plan import Scheme
from distkeras.workers.synchronous import SingleScheme


@options
@dataclass(eq=False, repr=False)
class SynchronousTrainer(BaseTrainer):
    """What the trainers share whose workers wait for each other.

    Args:
        min_share: Below 1, a slow worker is not waited for: it trains on as many of its rows as it has time
            for, but on at least this part of them. The result then depends on timing.
        compression: "bfloat16" halves the bytes that are exchanged. Trainers with a window also take "int8", which
            quarters them. What rounding leaves out is sent with the next exchange.
    """

    _: KW_ONLY
    min_share: float = 1.0
    compression: Compression | None = None
    _compressions: ClassVar[tuple[str, ...]] = ("bfloat16",)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("min_share", self.min_share, "(0, 1]")
        checks.choice("compression", self.compression, (None, *self._compressions))

    def _settings(self, workers: int) -> list[str]:
        return [f"in {self.compression}"] if self.compression else []


@options
@dataclass(eq=False, repr=False)
class AllReduce(SynchronousTrainer):
    """Synchronous training: every step, the workers' gradients are combined and the optimizer is applied.

    The result is Keras's on the combined batch of all workers, also with a `train_step` of your own,
    except for random draws, and that plain BatchNormalization sees one worker's rows. Needs no Redis.

    Args:
        global_batch_size: Rows in a step over all workers, in place of `batch_size`. The batches are then the same
            for any number of workers. With neither, it is 32 as in `fit`, unless `num_workers` is given: then
            `batch_size` is 32.
    """

    _: KW_ONLY
    batch_size: int | None = None
    global_batch_size: int | None = None
    _growth = lr_constants.COMBINED

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("global_batch_size", self.global_batch_size, optional=True)
        if self.batch_size and self.global_batch_size:
            raise ValueError(
                "Give `batch_size` (rows for each worker) or `global_batch_size` (rows over all workers), not both. "
                f"Received: {self.batch_size} and {self.global_batch_size}."
            )

    def _global_batch(self) -> int | None:
        if self.global_batch_size:
            return int(self.global_batch_size)
        return None if self.batch_size or self.num_workers else DEFAULT_BATCH

    def _scheme(self, workers: int) -> Scheme:
        return AllReduceScheme(self.compression)


@options
@dataclass(eq=False, repr=False)
class SingleTrainer(BaseTrainer):
    """One worker, which trains as `fit` does: the baseline."""

    _: KW_ONLY
    num_workers: int | None = 1
    _growth = lr_constants.COMBINED  # which does nothing with one worker

    def __post_init__(self) -> None:
        super().__post_init__()
        self.num_workers = self.num_workers or 1
        checks.choice("num_workers", self.num_workers, [1])

    def _scheme(self, workers: int) -> Scheme:
        return SingleScheme()
