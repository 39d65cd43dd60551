"""Elastic averaging: Zhang, Choromanska and LeCun, "Deep learning with Elastic Averaging SGD", 2015."""

from __future__ import annotations

from dataclasses import dataclass

from distkeras.staleness.rule import Commit, Rule, Update


@dataclass
class Elastic(Rule):
    """e = alpha * (w - c);  c += e;  the worker goes on from w - e"""

    alpha: float

    def apply(self, commit: Commit) -> Update:
        pull = self.alpha * (commit.end - commit.centre)
        return Update(commit.centre + pull, start=commit.end - pull)


class LazyElastic(Rule):
    """c += d / (n + 1)

    For rows, of which workers keep no copy of their own. `Elastic` conserves the sum of the centre and the n workers,
    and draws them together. So that is what a `d` adds to the centre in the end, and here it is added at once.
    """

    def apply(self, commit: Commit) -> Update:
        return Update(commit.centre + commit.delta / (commit.workers + 1))
