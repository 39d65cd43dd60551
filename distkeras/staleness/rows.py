"""The rule for the rows of a table, where a commit reaches only those that its window has looked up."""

from __future__ import annotations

from distkeras.staleness.adag import Adag, Agn
from distkeras.staleness.downpour import Downpour, DownpourAdagrad
from distkeras.staleness.dynsgd import DynSgd
from distkeras.staleness.elastic import Elastic, LazyElastic
from distkeras.staleness.forecast import Forecast, LazyForecast
from distkeras.staleness.rule import Rule

_STILL_WITHOUT_PROGRESS = (Downpour, DownpourAdagrad, Agn, Adag, DynSgd)


def rule_for_rows(rule: Rule) -> Rule:
    """A rule that is not known here is applied as it is, to the rows that were looked up."""
    if type(rule) is Forecast:
        return LazyForecast()
    return LazyElastic() if type(rule) is Elastic else rule


def why_dense(rule: Rule, *, lazy: bool) -> str | None:
    """Why a plain `Embedding` must be committed whole, if it must. With `lazy`, another algorithm will do."""
    if type(rule) in _STILL_WITHOUT_PROGRESS or (lazy and type(rule) is Forecast):
        return None
    remedy = " (`sparse_updates=True` leaves those alone)" if type(rule) is Forecast else ""
    return f"the rule {type(rule).__name__} may also move the rows that were not looked up{remedy}"
