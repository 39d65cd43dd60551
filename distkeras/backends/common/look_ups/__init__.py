"""Says which ids a step will look up in each table, before the step is taken."""

from distkeras.backends.common.look_ups.look_ups import LookUps
from distkeras.embeddings.steps import ids_as_read

__all__ = ["LookUps", "ids_as_read"]
