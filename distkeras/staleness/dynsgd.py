"""DynSGD: after Jiang et al., "Heterogeneity-aware Distributed Parameter Servers", 2017."""

from __future__ import annotations

from distkeras.staleness.rule import Commit, Rule, Update


class DynSgd(Rule):
    """c += d / (tau + 1)"""

    def apply(self, commit: Commit) -> Update:
        scale = 1 / (commit.staleness + 1)
        centre = commit.delta
        centre *= scale
        centre += commit.centre
        return Update(centre, scale=scale)
