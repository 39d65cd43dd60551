"""How a backend lets a table's variables hold another number of rows in each call."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops


class Resizer:
    def key_dtype(self) -> str:
        """The widest integer that a tensor can hold."""
        return "int64"

    def room(self, rows: int, usual: int) -> int:
        """How many rows a call is to be given that needs `rows`. Most calls need no more than `usual`."""
        return rows

    def prepare(self, model: keras.Model, variable: keras.Variable) -> None:
        """Called once for each variable of a table, before any call is compiled."""

    def storage(self, layer: keras.Layer, variable: keras.Variable, rows: Any) -> Any:
        """Inside a compiled function: what is to be behind a variable of that layer's table, for it to hold `rows`."""
        return rows

    def search(self, keys: Any, ids: Any) -> Any:
        """For each of the flat `ids`, its place among the ascending `keys` if it is there, or else any place."""
        return ops.searchsorted(keys, ids)

    def take(self, tensor: Any, places: Any) -> Any:
        """Index the first axis. No place is negative, which Keras's `take` spends several operations on."""
        return tensor[places]
