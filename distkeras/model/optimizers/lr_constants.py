"""The constants of `model.optimizers.lr_scaling`. benchmarks/tuning.py is how they were chosen."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Growth:
    """The powers of the number of workers by which a kind of trainer multiplies the rate."""

    adaptive: float  # for Adam and the others that normalise their steps
    sgd: float
    embeddings: float  # the least power for embeddings. A row is in few batches, so workers add less to its gradient
    warm_up: float = 0.2  # this and `cool_down` are fractions of the run
    cool_down: float = 0.3


COMBINED = Growth(adaptive=3 / 4, sgd=2 / 3, embeddings=3 / 4)  # AllReduce
AVERAGED = Growth(adaptive=2 / 3, sgd=2 / 3, embeddings=1)
WITH_OUTER_MOMENTUM = Growth(adaptive=1 / 3, sgd=1 / 4, embeddings=1)  # which lengthens the steps already
