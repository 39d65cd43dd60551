"""Makes any rule gentler."""

from __future__ import annotations

import dataclasses

import numpy as np

from distkeras.staleness.rule import Arrays, Commit, Rule, Update
from distkeras.staleness.state import WithAverage


class Gentler(Rule):
    """c += gain * (what `rule` would add)

    Its look-ahead shrinks alike. The gain is not put on `d`, because a rule such as Adagrad would divide it out.
    """

    def __init__(self, rule: Rule, gain: float) -> None:
        self.rule, self._gain = rule, gain
        self.centre_state, self.worker_state = rule.centre_state, rule.worker_state

    def apply(self, commit: Commit) -> Update:
        update = self.rule.apply(commit)
        if not isinstance(update, Update) or np.shape(update.centre) != commit.centre.shape:
            return update  # the committer says what is wrong with it
        centre = self._part_of_the_way(commit.centre, update.centre)
        return dataclasses.replace(update, centre=centre, scale=update.scale * self._gain)

    def pull(self, centre: np.ndarray, state: Arrays, workers: int) -> np.ndarray:
        return self._part_of_the_way(centre, self.rule.pull(centre, state, workers))

    def foresee(self, commit: Commit) -> np.ndarray:
        if type(self.rule).foresee is Rule.foresee:
            return super().foresee(commit)
        return self._part_of_the_way(commit.centre, self.rule.foresee(commit))

    def _part_of_the_way(self, centre: np.ndarray, goal: np.ndarray) -> np.ndarray:
        if goal is centre:
            return centre
        moved = goal - centre
        moved *= self._gain
        moved += centre
        return moved


def with_gain(rule: Rule, gain: float) -> Rule:
    """At a gain of 1 it is the rule itself, so that no bit changes."""
    if gain == 1:
        return rule
    if isinstance(rule, WithAverage):  # the average follows the centre as it really moves
        return WithAverage(Gentler(rule.rule, gain), rule.momentum)
    return Gentler(rule, gain)
