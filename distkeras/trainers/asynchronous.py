"""The trainers that share a central variable in Redis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any

from distkeras import checks
from distkeras.centre.redis.connection import address_of
from distkeras.staleness import Rule
from distkeras.staleness.rows import rule_for_rows, why_dense
from distkeras.trainers.base import BaseTrainer, Start, options
from distkeras.workers.asynchronous import AsynchronousScheme
from distkeras.workers.plan import Scheme

if TYPE_CHECKING:
    from distkeras.driver.spec import RunSpec


@options
@dataclass(eq=False, repr=False)
class AsynchronousTrainer(BaseTrainer):
    """What the asynchronous trainers share.

    Args:
        communication_window: Local steps between commits.
        redis_url: A `redis://`, `rediss://`, `unix://` or `redis+sentinel://` URL, or a list to spread the shards over.
            One URL of a Redis Cluster stands for all its primaries. By default a private server is started.
        max_staleness: No worker begins a window while it is more than this many windows ahead of the
            slowest running one. By default there is no bound.
        warmup_steps: Steps that one worker takes alone before the others start.
        staleness_control: When the run collapses, go back to a good state and go on more gently. A healthy run is
            not touched. False gives the rule as it was published.
        share_rows: Fast workers take over windows from slow ones, so that all end together.
        overlap: Commit a window in the background, while the next one runs. That doubles the staleness.
    """

    _: KW_ONLY
    communication_window: int | None = None
    redis_url: str | Sequence[str] | None = None
    max_staleness: int | None = None
    warmup_steps: int = 0
    staleness_control: bool = True
    share_rows: bool = True
    overlap: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("communication_window", self.communication_window, optional=True)
        checks.integer("max_staleness", self.max_staleness, 0, optional=True)
        checks.integer("warmup_steps", self.warmup_steps, 0)
        for name in ("staleness_control", "share_rows", "overlap"):
            checks.choice(name, getattr(self, name), (True, False))
        checks.instance("redis_url", self.redis_url, str | list | tuple, "a URL or a list of them", optional=True)
        if self.redis_url is not None and not self.redis_url:
            raise ValueError("`redis_url` is empty. Give a URL, or None for a private server.")
        for url in self._redis_urls():
            checks.instance("redis_url", url, str, "a URL or a list of them")
            address_of(url)

    def _redis_urls(self) -> list[str]:
        return [self.redis_url] if isinstance(self.redis_url, str) else list(self.redis_url or ())

    def _rule(self, workers: int) -> Rule:
        raise NotImplementedError

    def _default_window(self, workers: int) -> int:
        return 5

    def _ramp(self, workers: int) -> int:
        """See `AsynchronousScheme.ramp`."""
        return 0

    def _adapt_optimizer(self, workers: int) -> Callable[[Any], Any] | None:
        return None

    def _window(self, workers: int) -> int:
        return int(self.communication_window or self._default_window(workers))

    def _scheme(self, workers: int) -> Scheme:
        return AsynchronousScheme(
            self._rule(workers),
            self._window(workers),
            self.max_staleness,
            int(self.warmup_steps),
            self._ramp(workers),
            self._adapt_optimizer(workers),
            bool(self.share_rows),
            bool(self.overlap),
            rule_for_rows(self._rule(workers)),
            why_dense(self._rule(workers), lazy=bool(self.sparse_updates)),
            is_controlled=bool(self.staleness_control),
        )

    def _spec(self, workers: int, shuffle: bool, start: Start) -> RunSpec:
        """A run that is resumed keeps the pace at which its windows grow."""
        spec, found = super()._spec(workers, shuffle, start), start.checkpoints and start.checkpoints.found
        assert isinstance(spec.scheme, AsynchronousScheme)
        ramp = found.geometry.get("ramp") if found and spec.scheme.ramp else None
        return replace(spec, scheme=replace(spec.scheme, ramp=ramp)) if ramp else spec

    def _identity(self, workers: int) -> list[str]:
        rule = self._rule(workers)
        return [*super()._identity(workers), *rule.centre_state, *rule.worker_state]

    def _settings(self, workers: int) -> list[str]:
        window = f"window {'growing from 1 to ' if self._ramp(workers) else ''}{self._window(workers)}"
        return [window, "overlapped"] if self.overlap else [window]


@options
@dataclass(eq=False, repr=False)
class Asynchronous(AsynchronousTrainer):
    """Asynchronous training with a rule of your own. The window is 5 by default.

    Args:
        rule: An instance of a subclass of `distkeras.staleness.Rule`.
    """

    _: KW_ONLY
    rule: Rule

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.instance("rule", self.rule, Rule, "an instance of a subclass of `distkeras.staleness.Rule`")
        for kind in ("centre_state", "worker_state"):
            checks.instance(f"rule.{kind}", getattr(self.rule, kind), tuple | list, "a tuple of names")

    def _rule(self, workers: int) -> Rule:
        return self.rule

    def _identity(self, workers: int) -> list[str]:
        return [*super()._identity(workers), type(self.rule).__name__]
