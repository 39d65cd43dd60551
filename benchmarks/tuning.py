"""How constants were chosen: one change at a time, on rows held out of two tasks' training sets.

python -m benchmarks.tuning dense-validation sgd-validation embedding-validation --workers 64 --seeds 1 --rows REGEX
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from benchmarks import rivals
from benchmarks.convergence import Row, main, rival
from distkeras.model.optimizers.lr_constants import Growth
from distkeras.staleness import Commit, Rule, Update
from distkeras.staleness.rule import Arrays
from distkeras.trainers import AllReduce, AveragingTrainer, DiLoCo, Forecast


@dataclass
class Variant(Rule):
    """Forecast's rule with its constants set free."""

    mu: float = 0.5
    power: float = 0.5  # b = 1 - n**-power
    ahead: float = 1.0  # times the look-ahead
    rate: float = 1.0  # times d
    centre_state = ("velocity",)

    def apply(self, commit: Commit) -> Update:
        n = commit.workers
        b = 1 - n**-self.power
        corrected = self.rate * commit.delta - self.mu * (commit.centre - commit.start)
        velocity = b ** (1 / n) * commit.centre_state["velocity"] + corrected / n
        return Update(commit.centre + (corrected + b * velocity) / n, centre_state={"velocity": velocity})

    def pull(self, centre: np.ndarray, state: Arrays, workers: int) -> np.ndarray:
        return centre + self.ahead * (workers - 1) / workers * state["velocity"]


@dataclass
class Matched(Variant):
    """Each `d` is first limited as gradient energy matching would."""

    kappa: float = 1.0
    worker_state = ("proxy",)

    def apply(self, commit: Commit) -> Update:
        limited = rivals.EnergyMatching(momentum=0.8, kappa=self.kappa, most=1).apply(commit)
        update = super().apply(replace(commit, end=commit.start + limited.centre - commit.centre))
        return replace(update, worker_state=limited.worker_state)


@dataclass(eq=False, repr=False)
class Varied(Forecast):
    _: KW_ONLY
    rule: Variant = field(default_factory=Variant)
    ramp: int = 0

    def _rule(self, workers: int) -> Rule:
        return self.rule

    def _ramp(self, workers: int) -> int:
        return self.ramp


CHANGES = {"mu": (0.25, 1.0), "power": (0.4, 0.6), "ahead": (0.5, 1.5), "rate": (0.7, 1.5)}
ROWS = {
    "AllReduce": Row(AllReduce),
    **{f"window {k}": Row(partial(Varied, communication_window=k)) for k in (5, 3, 2)},
    **{f"{name} {v}": Row(partial(Varied, rule=Variant(**{name: v}))) for name, both in CHANGES.items() for v in both},
    **{f"ramp {commits}": Row(partial(Varied, ramp=commits)) for commits in (4, 8, 16)},
}

_KINDS: dict[str, Any] = {
    "AllReduce": AllReduce,
    "Averaging": partial(AveragingTrainer, communication_window=5),
    "DiLoCo": DiLoCo,
    **{f"Forecast, window {k}": partial(Forecast, communication_window=k) for k in (5, 3, 2)},
}
_FIRST = Growth(adaptive=1 / 2, sgd=1 / 2, embeddings=3 / 4)
_POWERS = (1 / 6, 1 / 3, 1 / 2, 2 / 3, 3 / 4, 5 / 6, 1)
_CURVES = {"adaptive": _POWERS, "sgd": _POWERS, "embeddings": (1 / 2, 1), "cool_down": (0, 0.6), "warm_up": (0.1,)}
ROWS |= {
    f"{name}: {constant} {value:.2f}": Row(kind, growth=replace(_FIRST, **{constant: value}))
    for name, kind in _KINDS.items()
    for constant, values in _CURVES.items()
    for value in values
}

# A rival's search walks through this grid from the rule's defaults, towards whatever does better.
_OWN_CONSTANTS: dict[Any, dict[str, tuple[float, ...]]] = {
    rivals.GapAware: {"rate": (1, 0.25, 0.06, 0.03, 0.015), "momentum": (0, 0.5, 0.9), "reach": (3, 1, 0.3, 0.1, 0.03)},
    rivals.EnergyMatching: {
        "kappa": (2, 1, 0.5, 0.35, 0.25, 0.18, 0.12),
        "momentum": (0.97, 0.95, 0.9, 0.8, 0.7, 0.6),
        "most": (5, 2, 1, 0.5, 0.3, 0.1),
    },
    rivals.DelayedNesterov: {
        "rate": (2, 1.4, 1, 0.7, 0.5, 0.35, 0.25),
        "momentum": (0.9, 0.8, 0.75, 0.7, 0.6, 0.5, 0.4, 0.3),
    },
    rivals.HeLoCo: {
        "rate": (0.7, 0.2, 0.12, 0.1, 0.07, 0.04, 0.025),
        "momentum": (0.5, 0.9, 0.95, 0.98, 0.99, 0.995),
        "turn": (1, 0.3, 0),
    },
}
_RULES = [
    kind(**dict(zip(grid, values, strict=True)))
    for kind, grid in _OWN_CONSTANTS.items()
    for values in product(*grid.values())
]
ROWS |= {
    f"{rule}, power {power:.2f}": rival(rule, power, power)
    for rule, power in product(_RULES, (-1 / 2, 0, *_POWERS[:4]))
}
ROWS |= {
    f"{name}: embeddings {power:.2f}": rival(*tuned, embeddings=power)
    for (name, tuned), power in product(rivals.TUNED.items(), (1 / 2, 3 / 4, 1))
}
ROWS |= {
    f"Forecast with energy matching: kappa {kappa}, mu {mu}, power {power:.2f}": rival(
        Matched(mu=mu, kappa=kappa), power, 1 / 6
    )
    for kappa, mu, power in product((0.5, 1, 2), (0, 0.5), (1 / 3, 1 / 2))
}

if __name__ == "__main__":
    main(ROWS)
