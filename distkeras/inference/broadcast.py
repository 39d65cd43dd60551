"""Models on their way to the tasks that predict and evaluate, and the few that a Python worker keeps loaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from distkeras.replication.modules import adoption
from distkeras.replication.tables import SentTable, received_tables, sent_tables
from distkeras.spark.job.gpus import configure_backend
from distkeras.spark.session.base import Cluster, Fetch

if TYPE_CHECKING:
    from distkeras.replication.clone import SentModel

T = TypeVar("T")
_KEPT = 3  # a pipeline may hold several models
_loaded: dict[tuple[Any, ...], tuple[Any, adoption.Adoption, Any]] = {}  # the latest last


@dataclass(frozen=True)
class BroadcastModels:
    digest: bytes  # of the parts
    parts: Fetch  # each model's archive, and then the blocks of the tables
    recipes: tuple[bytes, ...]
    tables: tuple[SentTable, ...]

    @classmethod
    def of(cls, cluster: Cluster, models: Sequence[SentModel], holders: Any) -> BroadcastModels:
        """The `holders` are the models themselves, and all else that goes to the tasks and may hold a table."""
        tables, blocks = sent_tables(holders)
        archives = [bytes(each.archive) for each in models]  # a spilled one cannot be pickled
        shared = cluster.share([*archives, *blocks])
        return cls(*shared, tuple(each.recipe for each in models), tables)

    def load(self, use: Any, make: Callable[[list[Any]], T]) -> T:
        """Call `make` with each model and its `StepParts`. The result is kept in this process, for each `use`."""
        configure_backend()
        from distkeras.replication.clone import SentModel, receive

        key = self.digest, self.recipes, self.tables, use
        if key not in _loaded:
            parts = self.parts()
            versions = received_tables(self.tables, parts[len(self.recipes) :])
            with adoption.paused(), adoption.Adoption() as of_modules:
                found = make([receive(SentModel(*each)) for each in zip(parts, self.recipes, strict=False)])
            _loaded[key] = found, of_modules, versions
        found, of_modules, _ = _loaded[key] = _loaded.pop(key)
        if task := adoption.current():
            task.include(of_modules)
        while len(_loaded) > _KEPT:
            del _loaded[next(iter(_loaded))]
        return found
