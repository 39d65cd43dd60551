"""The rule for the rows of an embedding, where a commit reaches only those that its window has looked up."""

from __future__ import annotations

from distkeras.staleness.adag import Adag, Agn
from distkeras.staleness.downpour import Downpour, DownpourAdagrad
from distkeras.staleness.dynsgd import DynSgd
from distkeras.staleness.forecast import Forecast, LazyForecast
from distkeras.staleness.rule import Rule

_STILL_WITHOUT_PROGRESS = (Downpour, DownpourAdagrad, Agn, Adag, DynSgd)


def rule_for_rows(rule: Rule, *, lazy: bool) -> Rule | None:
    """Returns None if every commit must reach every row. With `lazy`, the result may be another algorithm."""
    if type(rule) in _STILL_WITHOUT_PROGRESS:
        return rule
    return LazyForecast() if lazy and type(rule) is Forecast else None
