"""Models on their way to the tasks that predict and evaluate, and the few that a Python worker keeps loaded."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from distkeras.spark.job.gpus import configure_backend
from distkeras.spark.session.base import Cluster, Fetch

if TYPE_CHECKING:
    from distkeras.replication.clone import SentModel

T = TypeVar("T")
_KEPT = 3  # a pipeline may hold several models
_loaded: dict[tuple[str, Any], Any] = {}


@dataclass(frozen=True)
class BroadcastModels:
    key: str
    archives: Fetch
    recipes: list[bytes]

    @classmethod
    def of(cls, cluster: Cluster, models: Sequence[SentModel]) -> BroadcastModels:
        digest = hashlib.sha256()
        for sent in models:
            digest.update(sent.archive)
            digest.update(sent.recipe)
        return cls(
            digest.hexdigest(), cluster.share([each.archive for each in models]), [each.recipe for each in models]
        )

    def load(self, use: Any, make: Callable[[list[Any]], T]) -> T:
        """`make`, given each model with its `StepParts`, once in this process for each `use`."""
        configure_backend()
        from distkeras.replication.clone import SentModel, receive

        found = _loaded.pop((self.key, use), None)
        if found is None:
            found = make([receive(SentModel(*each)) for each in zip(self.archives(), self.recipes, strict=True)])
        _loaded[self.key, use] = found
        while len(_loaded) > _KEPT:
            del _loaded[next(iter(_loaded))]
        return found
