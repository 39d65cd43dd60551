"""Models on their way to the tasks that predict and evaluate, and the few that a Python worker keeps loaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from distkeras.replication.modules import adoption
from distkeras.spark.job.gpus import configure_backend
from distkeras.spark.session.base import Cluster, Fetch

if TYPE_CHECKING:
    from distkeras.replication.clone import SentModel

T = TypeVar("T")
_KEPT = 3  # a pipeline may hold several models
_loaded: dict[tuple[bytes, tuple[bytes, ...], Any], tuple[Any, adoption.Adoption]] = {}  # the latest last


@dataclass(frozen=True)
class BroadcastModels:
    digest: bytes  # of the archives
    archives: Fetch
    recipes: tuple[bytes, ...]

    @classmethod
    def of(cls, cluster: Cluster, models: Sequence[SentModel]) -> BroadcastModels:
        return cls(*cluster.share([each.archive for each in models]), tuple(each.recipe for each in models))

    def load(self, use: Any, make: Callable[[list[Any]], T]) -> T:
        """Call `make` with each model and its `StepParts`. The result is kept in this process, for each `use`."""
        configure_backend()
        from distkeras.replication.clone import SentModel, receive

        key = self.digest, self.recipes, use
        if key not in _loaded:
            with adoption.paused(), adoption.Adoption() as of_modules:
                found = make([receive(SentModel(*each)) for each in zip(self.archives(), self.recipes, strict=True)])
            _loaded[key] = found, of_modules
        found, of_modules = _loaded[key] = _loaded.pop(key)
        if task := adoption.current():
            task.include(of_modules)
        while len(_loaded) > _KEPT:
            del _loaded[next(iter(_loaded))]
        return found
