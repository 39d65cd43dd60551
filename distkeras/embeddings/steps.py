"""A model's step with stand-ins for its tables' rows, which shows the ids that it looks up."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import keras
from keras import ops

from distkeras.data.binding import Batch, Binding
from distkeras.model import internals
from distkeras.model.inspection import patched
from distkeras.model.keyed import KeyedLayer
from distkeras.model.optimizers.traits import intercepted
from distkeras.model.variables import dtype_of

Given = list[list[Any]]  # for each table, what each call of its layer was given
AS_A_WHOLE = "the model also uses its weights as a whole"
NOT_KNOWN = "which rows it looks up depends on weights, on chance, or on a branch or loop"


def ids_as_read(layer: keras.Layer, inputs: Any) -> Any:
    """The ids as the layer reads them. Floats become integers, and a plain `Embedding` counts from its end."""
    ids = inputs if ops.is_tensor(inputs) else ops.convert_to_tensor(inputs)
    if isinstance(layer, KeyedLayer):
        is_narrow = keras.config.backend() == "jax" and dtype_of(ids) not in ("float64", "uint64")
        return (
            ids if dtype_of(ids) in ("int32", "int64", "string") else ops.cast(ids, "int32" if is_narrow else "int64")
        )
    ids = ids if dtype_of(ids) in ("int32", "int64") else ops.cast(ids, "int32")
    return ops.where(ids < 0, ids + layer.input_dim, ids)


@dataclass(frozen=True)
class TableStep:
    """One kind of step of a model, and the layers whose ids are wanted."""

    model: keras.Model
    method: str
    binding: Binding
    layers: Sequence[keras.Layer]
    optimizers: Sequence[keras.Optimizer]  # they apply nothing
    cut: Collection[int] = ()  # the layers whose stand-in rows leave their weight alone, so that another use shows
    variables: Sequence[Any] = ()  # those that are not the model's, but that its code may read

    @contextmanager
    def noting(self, rows: Callable[[keras.Layer, Any], Any], on_apply: Callable[[], Any] = tuple) -> Iterator[Given]:
        """Inside, each layer notes what it is given, and returns `rows(layer, that)`."""
        given: Given = [[] for _ in self.layers]

        def call(number: int, inputs: Any) -> Any:
            layer = self.layers[number]
            if isinstance(layer, KeyedLayer) and hasattr(inputs, "flat_values"):  # one of TensorFlow's ragged tensors
                return inputs.with_flat_values(call(number, inputs.flat_values))
            given[number].append(inputs if ops.is_tensor(inputs) else ops.convert_to_tensor(inputs))
            values = rows(layer, given[number][-1])
            if number not in self.cut:  # the step may need a gradient for the weight
                values = values + 0 * ops.cast(ops.take(layer.embeddings, [0], axis=0)[0], layer.compute_dtype)
            return values

        def apply(*_: Any) -> None:
            on_apply()

        with ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(intercepted(optimizer, self.model.trainable_weights, apply))
            for number, layer in enumerate(self.layers):
                stack.enter_context(patched(layer, "call", partial(call, number)))
            yield given


class IdFinder(Protocol):
    def __call__(self, batch: Batch) -> Given:
        """What the step on a batch, as the backend takes it, will give the layers. It has no lasting effect."""

    def obstacles(self, batch: Batch) -> list[str | None]:
        """For each layer, why its rows are not all that the step touches of it, or cannot be known before the step.

        It may spoil the model.
        """


@contextmanager
def keeping_counts(model: keras.Model) -> Iterator[None]:
    """Undo what eager code counts in attributes of the model and of its built layers, such as its steps."""
    layers = [layer for layer in internals.all_layers(model) if layer.built or layer is model]
    before = [{name: value for name, value in vars(layer).items() if type(value) in (int, float)} for layer in layers]
    try:
        yield
    finally:
        for layer, numbers in zip(layers, before, strict=True):
            vars(layer).update(numbers)
