"""AGN and ADAG: Hermans, "On Scalable Deep Learning and Parallelizing Gradient Descent", 2017, ch. 3 and 4.

Both divide a last, shorter window by the full `k`, so that it is not amplified.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distkeras.staleness.rule import Commit, Rule, Update


class Agn(Rule):
    """c += d / k"""

    def apply(self, commit: Commit) -> Update:
        centre = commit.delta
        centre /= commit.window
        centre += commit.centre
        return Update(centre)


@dataclass
class Adag(Rule):
    """c += (d / k) / ((c - s)**2 / gamma + 1)

    Each weight has a learning rate of its own, which falls with how far the centre has moved that weight
    since this worker pulled it.
    """

    gamma: float

    def apply(self, commit: Commit) -> Update:
        rate = commit.centre - commit.start
        rate *= rate
        rate += self.gamma
        np.divide(self.gamma / commit.window, rate, out=rate)
        centre = commit.delta
        centre *= rate
        centre += commit.centre
        return Update(centre, scale=commit.window * float(rate.mean()))
