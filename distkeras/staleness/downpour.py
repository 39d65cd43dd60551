"""DOWNPOUR: Dean et al., "Large Scale Distributed Deep Networks", 2012."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distkeras.staleness.rule import Commit, Rule, Update


class Downpour(Rule):
    """c += d"""

    def apply(self, commit: Commit) -> Update:
        centre = commit.delta
        centre += commit.centre
        return Update(centre)


@dataclass
class DownpourAdagrad(Rule):
    """G += d**2;  c += rate * d / (sqrt(G) + epsilon)"""

    rate: float
    epsilon: float = 1e-7
    centre_state = ("squares",)

    def apply(self, commit: Commit) -> Update:
        centre = commit.delta
        squares = centre**2
        squares += commit.centre_state["squares"]
        divisor = np.sqrt(squares)
        divisor += self.epsilon
        centre *= self.rate
        centre /= divisor
        centre += commit.centre
        return Update(centre, centre_state={"squares": squares})
