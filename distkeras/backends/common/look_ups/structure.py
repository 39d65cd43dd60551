"""Reads from the graph of a Functional or Sequential model which feeds its tables are given as they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras

from distkeras.data.binding import Binding
from distkeras.model import internals
from distkeras.model.inspection import is_from_keras, overrides
from distkeras.model.keyed import KeyedLayer

Feeds = tuple[int, ...] | None  # those whose values a tensor has, each once. None if it is computed
_MOVING = {"Concatenate", "ExpandDims", "Flatten", "Identity", "Reshape", "Squeeze", "Stack", "Transpose"}
_STEP_METHODS = "train_step", "test_step", "predict_step", "compute_loss", "compute_metrics"


@dataclass(frozen=True)
class Routes:
    feeds: list[list[int]]  # for each table, those that it is given, once for each time
    computed: set[int]  # the feeds that the model also does something else with


def routes(model: keras.Model, layers: Sequence[keras.Layer], binding: Binding) -> Routes | None:
    """None unless the graph gives those layers nothing but whole feeds. Code of the user's own may yet call them."""
    if binding.as_ragged or not _has_graph(model, binding.x) or any(overrides(model, each) for each in _STEP_METHODS):
        return None
    walk = _Walk(layers, binding)
    walk.compute_on(walk.through(model, [(feed,) for feed in keras.tree.flatten(binding.x)]))
    return walk.routes if walk.is_complete else None


def has_own_code(model: keras.Model) -> bool:
    """Whether a step may run code of the user's, of which a graph shows nothing."""
    layers = [layer for layer in internals.all_layers(model) if not isinstance(layer, KeyedLayer)]
    parts = [*layers, *(getattr(layer, name, None) for layer in layers for name in ("activation", "function"))]
    if model.compiled:
        parts += [*keras.tree.flatten(model.loss), *internals.all_metrics(model)]
    code = [getattr(each, "fn", each) for each in parts if callable(each)]
    return not all(map(is_from_keras, code))


class _Walk:
    def __init__(self, layers: Sequence[keras.Layer], binding: Binding) -> None:
        self._numbers, self._binding = {id(layer): number for number, layer in enumerate(layers)}, binding
        self._weights = {id(layer.embeddings) for layer in layers}
        self.routes, self.is_complete = Routes([[] for _ in layers], set()), True

    def through(self, model: keras.Model, given: Sequence[Feeds]) -> list[Feeds]:
        """Follow the feeds from a graph's inputs to its outputs."""
        known: dict[int, Feeds] = {}
        for tensor, feeds in zip(keras.tree.flatten(internals.input_structure(model)), given, strict=True):
            if all(tensor.dtype in (dtype, "int64" if dtype == "int32" else dtype) for dtype in self._dtypes(feeds)):
                known[id(tensor)] = feeds
            else:
                self.compute_on([feeds])
        for node in internals.calls_in(model):
            first = [known.get(id(each)) for each in keras.tree.flatten(node.args[:1])]
            rest = [known.get(id(each)) for each in keras.tree.flatten([node.args[1:], node.kwargs])]
            self.compute_on(rest)
            known.update(zip(map(id, node.outputs), self._outputs(node, first), strict=False))
        return [known.get(id(tensor)) for tensor in keras.tree.flatten(internals.output_structure(model))]

    def compute_on(self, tensors: Sequence[Feeds]) -> None:
        self.routes.computed.update(feed for feeds in tensors for feed in feeds or ())

    def _outputs(self, node: internals.GraphCall, given: list[Feeds]) -> list[Feeds]:
        operation, name = node.operation, type(node.operation).__name__
        joined = tuple(feed for feeds in given for feed in feeds or ()) if given and all(given) else None
        self.is_complete &= self._weights.isdisjoint(map(id, keras.tree.flatten([node.args, node.kwargs])))
        if (number := self._numbers.get(id(operation))) is not None:
            self.is_complete &= joined is not None
            self.routes.feeds[number] += joined or ()
            if not isinstance(operation, KeyedLayer):
                self.compute_on(given)
            return []
        if node.args and _has_graph(operation, node.args[0]):
            return self.through(operation, given)
        if isinstance(operation, keras.Layer):
            self.is_complete &= self._numbers.keys().isdisjoint(map(id, internals.all_layers(operation)))
        dtypes = self._dtypes(joined)  # a layer may cast floats to half precision
        if name in _MOVING and is_from_keras(type(operation)) and len(dtypes) == 1 and "float" not in min(dtypes):
            return [joined]
        if not (name == "IsNotEmpty" or (name == "NotEqual" and all(isinstance(each, int) for each in node.args[1:]))):
            self.compute_on(given)  # those two make masks
        return []

    def _dtypes(self, feeds: Feeds) -> set[str]:
        return {self._binding.feeds[feed].dtype for feed in feeds or ()}


def _has_graph(model: Any, given: Any) -> bool:
    """Whether all that it does is to run a graph, whose inputs are nested like `given`."""
    if not isinstance(model, keras.Model) or overrides(type(model), "call"):
        return False
    inputs = internals.input_structure(model)
    return inputs is not None and _paths(inputs) == _paths(given)


def _paths(nested: Any) -> list[Any]:
    paths = [path for path, _ in keras.tree.flatten_with_path(nested)]
    return [()] if paths == [(0,)] else paths
