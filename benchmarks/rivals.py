"""Published rules against staleness, to race Forecast with.

Where a paper states its rule for single SGD gradients, a window's `d` takes the gradient step's place.
They are our reading of each method, not checked against the authors' code.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distkeras.staleness import Commit, Rule, Update
from distkeras.staleness.rule import Arrays

_EPSILON = 1e-12


@dataclass
class GapAware(Rule):
    """Barkai, Hakimi and Schuster, 2020: divide by the gap, which is the distance moved in typical updates.

    v = decay * v + (1 - decay) * d**2;  C = reach * sqrt(v / (1 - decay**t))
    m = momentum * m + d / (|c - s| / C + 1);  c += rate * m
    """

    rate: float = 1.0
    momentum: float = 0.0
    reach: float = 1.0
    decay: float = 0.999
    centre_state = ("squares", "velocity")

    def apply(self, commit: Commit) -> Update:
        delta = commit.delta
        squares = self.decay * commit.centre_state["squares"] + (1 - self.decay) * delta**2
        typical = self.reach * np.sqrt(squares / (1 - self.decay ** (commit.number + 1))) + _EPSILON
        scale = typical / (np.abs(commit.centre - commit.start) + typical)
        velocity = self.momentum * commit.centre_state["velocity"] + scale * delta
        state = {"squares": squares, "velocity": velocity}
        return Update(commit.centre + self.rate * velocity, float(scale.mean()), centre_state=state)


@dataclass
class EnergyMatching(Rule):
    """Hermans and Louppe, 2018: move the centre only as far as one worker with momentum would have gone.

    m = momentum * m + d;  pi = clip((kappa * |m| - |c - s|) / |d|, 0, most);  c += pi * d
    """

    momentum: float = 0.9
    kappa: float = 1.0
    most: float = 5.0
    worker_state = ("proxy",)

    def apply(self, commit: Commit) -> Update:
        delta = commit.delta
        proxy = self.momentum * commit.worker_state["proxy"] + delta
        spare = self.kappa * np.abs(proxy) - np.abs(commit.centre - commit.start)
        scale = np.clip(spare / (np.abs(delta) + _EPSILON), 0, self.most)
        return Update(commit.centre + scale * delta, float(scale.mean()), worker_state={"proxy": proxy})


@dataclass
class DelayedNesterov(Rule):
    """Liu et al., 2024: plain steps, and the momentum's step once in every `n` commits.

    B += d;  c += rate * d / n;  every n-th commit: m = momentum * m + B / n;  c += rate * momentum * m;  B = 0
    """

    rate: float = 0.7
    momentum: float = 0.9
    centre_state = ("velocity", "buffer")

    def apply(self, commit: Commit) -> Update:
        n, delta = commit.workers, commit.delta
        centre, buffer = commit.centre + self.rate * delta / n, commit.centre_state["buffer"] + delta
        if (commit.number + 1) % n:
            return Update(centre, centre_state={"buffer": buffer})
        velocity = self.momentum * commit.centre_state["velocity"] + buffer / n
        state = {"velocity": velocity, "buffer": np.zeros_like(buffer)}
        return Update(centre + self.rate * self.momentum * velocity, centre_state=state)


@dataclass
class HeLoCo(Rule):
    """Al Asif et al., 2026: start from a look-ahead, and correct each variable's `d` by its angle to the momentum.

    cos = <d, m> / (|d| |m|);  trust = |d| / (|d| + kappa * |m|)
    cos < 0:          a part min(shrink * -cos * trust, most) of d's component along m is taken out
    0 <= cos < keep:  d is turned towards m by min(turn * (1 - cos) * trust, 1), and keeps its length
    g = d / sqrt(n);  m = momentum * m + (1 - momentum) * g;  c += rate * (g + momentum * m)
    s = c + rate * momentum * m

    We had the cases from a summary of the paper. The outer step and the constants are our own choice.
    """

    rate: float = 0.7
    momentum: float = 0.9
    keep: float = 0.2
    shrink: float = 0.5
    most: float = 0.5
    turn: float = 1.0
    kappa: float = 3.0
    centre_state = ("velocity",)
    whole_variables = True

    def apply(self, commit: Commit) -> Update:
        velocity = commit.centre_state["velocity"]
        step = self._corrected(commit.delta, velocity) / commit.workers**0.5
        velocity = self.momentum * velocity + (1 - self.momentum) * step
        centre = commit.centre + self.rate * (step + self.momentum * velocity)
        return Update(centre, centre_state={"velocity": velocity})

    def pull(self, centre: np.ndarray, state: Arrays, workers: int) -> np.ndarray:
        return centre + self.rate * self.momentum * state["velocity"]

    def _corrected(self, delta: np.ndarray, velocity: np.ndarray) -> np.ndarray:
        length, speed = float(np.linalg.norm(delta)), float(np.linalg.norm(velocity))
        if min(length, speed) < _EPSILON or (cosine := float(delta @ velocity) / (length * speed)) >= self.keep:
            return delta
        trust, along = length / (length + self.kappa * speed), velocity * (length / speed)
        if cosine < 0:
            return delta - min(self.shrink * -cosine * trust, self.most) * cosine * along
        turned = delta + min(self.turn * (1 - cosine) * trust, 1) * (along - delta)
        return turned * (length / float(np.linalg.norm(turned)))


# The best of benchmarks/tuning.py: each rule, and the powers of the number of workers that scale Adam's rate and SGD's.
TUNED: dict[str, tuple[Rule, float, float]] = {
    "Gap-Aware": (GapAware(rate=0.03), 1 / 3, 1 / 3),
    "Gradient energy matching": (EnergyMatching(kappa=0.25, momentum=0.8, most=0.5), 1 / 2, 1 / 3),
    "Delayed Nesterov": (DelayedNesterov(momentum=0.7), 1 / 3, 1 / 6),
    "HeLoCo": (HeLoCo(rate=0.1, momentum=0.98, turn=0), 1 / 3, 1 / 6),
}
