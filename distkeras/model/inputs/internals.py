"""Uses of the graph of a Functional model beyond Keras's public interface."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import keras

from distkeras.model.keras_names import check_keras

check_keras()

from keras.src.models.functional import Functional

from distkeras.model.inspection import patched_class
from distkeras.model.internals import all_layers
from distkeras.model.variables import dtype_of

_CONVERT = "_convert_inputs_to_tensors"
_keras_converted = getattr(Functional, _CONVERT)


class Node(NamedTuple):
    """One call of a layer or an operation. Its symbolic tensors are told apart by identity."""

    operation: Any
    args: Any
    kwargs: Any
    outputs: list[Any]


def nodes_of(model: keras.Model) -> list[Node]:
    """The calls in the graph of a Functional or a built Sequential model, in the order in which they are made."""
    by_depth = _functional(model)._nodes_by_depth
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth] if not node.is_input]
    return [Node(node.operation, node.arguments.args, node.arguments.kwargs, node.outputs) for node in nodes]


def taking_ids() -> AbstractContextManager[None]:
    """Inside, a Functional model takes codes where it declares strings, and strings where it declares integers.

    Keras would raise for both. A Sequential without an `Input` declares integers before it has seen any ids.
    """
    return patched_class(Functional, _CONVERT, _converted)


def take_ids(model: keras.Model) -> None:
    """Like `taking_ids`, for good, and for just this model and those inside it."""
    for graph in map(_functional, all_layers(model)):
        if isinstance(graph, Functional):
            vars(graph)[_CONVERT] = partial(_converted, graph)


def declare_strings(model: keras.Sequential) -> None:
    """Change the type of the model's input, also in its configuration."""
    tensor = model.inputs[0]
    tensor._dtype = tensor._keras_history.operation._dtype = "string"


def _functional(model: Any) -> Any:
    return model._functional if isinstance(model, keras.Sequential) else model


def _converted(graph: Any, given: list[Any]) -> list[Any]:
    def converted(tensor: Any, declared: Any) -> Any:
        types = (dtype_of(tensor) if keras.ops.is_tensor(tensor) else None), declared.dtype
        if types == ("string", "int64") or (types == ("int32", "string") and keras.config.backend() != "tensorflow"):
            return tensor
        return _keras_converted(SimpleNamespace(_inputs=[declared]), [tensor])[0]

    return list(map(converted, given, graph._inputs))
