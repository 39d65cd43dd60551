"""The compiled forward pass of a model or an ensemble, for predictions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np

from distkeras.backends.common.engine import Engine, Touched, batch_specs
from distkeras.backends.common.look_ups.on_demand import OnDemand
from distkeras.backends.protocols import Outputs
from distkeras.data.binding import Batch, Binding
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.inputs.signature import output_names
from distkeras.model.inspection import overrides, patched
from distkeras.model.variables import as_array, is_seed


class Forward:
    """Predicts with some models, and combines their outputs. `seeds` are the states of all their generators.

    What a layer writes to its weights is put back, or a prediction would depend on its process's earlier batches.
    """

    def __init__(
        self, engine: Engine, models: Sequence[keras.Model], binding: Binding, layer: str | None, seeds: Sequence[Any]
    ) -> None:
        self._engine, self._members = engine, len(models)
        self._names: list[str] = []
        touched = Touched(seeds, [each for model in models for each in model.variables if not is_seed(each)])

        self._tables = [OnDemand(engine, model, binding) for model in models]
        self._batches = len(models) if any(each.layers for each in self._tables) else 1  # each may have its own codes
        specs = batch_specs(binding)

        def forward(*tensors: Any) -> list[Any]:
            results = []
            with engine.forgetting(touched.others):
                for member, (model, tables) in enumerate(zip(models, self._tables, strict=True)):
                    batch = tensors[member % self._batches * len(specs) :][: len(specs)]
                    with tables.patched():
                        results.append(named_outputs(engine, model, engine.nested(binding, batch), layer))
            self._names = list(results[0])
            return [keras.ops.convert_to_tensor(each) for members in _by_output(results) for each in members]

        written: dict[int, keras.Variable] = {}
        with internals.noticing_assignments(touched.others, lambda weight: written.setdefault(id(weight), weight)):
            eager = engine.is_eager(models[0])
            self._compiled = engine.compiled(forward, specs * self._batches, touched, xla=False, eager=eager)
        self._written = list(written.values())  # a graph puts back the values that they had when it was traced

    def __call__(self, batch: Batch) -> Outputs:
        padded, count, before = self._engine.padded(batch), self._members, list(map(as_array, self._written))
        with ExitStack() as stack:
            batches = [stack.enter_context(tables.answering(padded)) for tables in self._tables[: self._batches]]
            found = self._compiled(*(array for each in batches for array in each))
            for weight, value in zip(self._written, before, strict=True):
                weight.assign(value)
        found = [each[: len(batch[0])] if each.shape[:1] == padded[0].shape[:1] else each for each in found]
        return {name: _of_ensemble(found[i * count : (i + 1) * count]) for i, name in enumerate(self._names)}


def named_outputs(engine: Engine, model: keras.Model, data: Any, layer: str | None) -> dict[str, Any]:
    """Run `predict_step`. Returns its tensors by name or, if `layer` is given, those of that layer."""
    if layer is not None:
        with _recording(find_layer(model, layer)) as calls:
            engine.step(model, "predict_step", data)
        if len(calls) != 1:
            raise ModelError(
                f"`layer` must name one that is called once in a prediction, but {layer!r} is called {len(calls)} "
                "times. Name another, or have the model return the output that you want."
            )
        return _named(calls[0], [])
    if not overrides(model, "predict_step"):
        return _named(engine.step(model, "predict_step", data), output_names(model) or [])
    with _recording(model) as calls:
        result = engine.step(model, "predict_step", data)
    # In a list, a tensor that the step passes on as the model gave it keeps the name of that output.
    known = {id(each): name for call in calls for name, each in _named(call, output_names(model) or []).items()}
    named = _named(result, [])
    if output_names(model) is None or not isinstance(result, list | tuple) or hasattr(result, "_fields"):
        return named
    return _named(list(named.values()), [known.get(id(each), name) for name, each in named.items()])


def declared_outputs(model: keras.Model) -> dict[str, Any] | None:
    """What `named_outputs` will give, as symbolic tensors, if the model says so."""
    outputs = None if overrides(model, "predict_step") else internals.output_structure(model)
    return None if outputs is None else _named(outputs, output_names(model) or [])


def find_layer(model: keras.Model, name: str) -> keras.Layer:
    """The model's own layer of that name, or else the only one at any depth."""
    inner = internals.all_layers(model)[1:]
    found = [each for each in model.layers if each.name == name] or [each for each in inner if each.name == name]
    if len(found) != 1:
        raise ValueError(
            f"`layer` must be the name of one layer, but the model has {len(found)} named {name!r}. Its layers are "
            f"{[each.name for each in inner]}."
        )
    return found[0]


def _named(outputs: Any, declared: Sequence[str]) -> dict[str, Any]:
    """Name each tensor as `declared`, or else by the keys and positions that lead to it. Equal names get a number."""
    leaves = keras.tree.flatten_with_path(outputs)
    names = declared if len(declared) == len(leaves) else ["_".join(map(str, path)) or "output" for path, _ in leaves]
    counts, named = Counter(names), dict[str, Any]()
    for place, (name, (_, tensor)) in enumerate(zip(names, leaves, strict=True)):
        key = name if counts[name] == 1 else f"{name}_{place}"
        while key in named or (key != name and key in counts):
            key = f"{key}_{place}"
        if tensor is not None:
            named[key] = tensor
    return named


@contextmanager
def _recording(layer: keras.Layer) -> Iterator[list[Any]]:
    """Yields a list that gets the result of each call of the layer."""

    def call(own: Any, *args: Any, **kwargs: Any) -> Any:
        calls.append(result := own(*args, **kwargs))
        return result

    calls: list[Any] = []
    method = "call" if getattr(layer, "quantization_mode", None) is None else "quantized_call"
    with patched(layer, method, partial(call, getattr(layer, method))):
        yield calls


def _by_output(results: Sequence[dict[str, Any]]) -> Iterator[tuple[Any, ...]]:
    """The members' layers may have other names, so their outputs are paired by position."""
    if len(set(map(len, results))) > 1:
        raise ModelError(f"The models of an ensemble must have the same outputs. They have {list(map(list, results))}.")
    return zip(*(each.values() for each in results), strict=True)


def _of_ensemble(members: Sequence[np.ndarray]) -> np.ndarray:
    """Average floats, in at least 32 bits. For other types take the commonest value, or the first among equals."""
    if "float" in members[0].dtype.name:
        floats = [each if each.dtype == np.float64 else each.astype(np.float32, copy=False) for each in members]
        return np.mean(floats, axis=0) if len(floats) > 1 else floats[0]
    if len(members) == 1:
        return members[0]
    values = np.stack(members, -1)
    votes = (values[..., None] == values[..., None, :]).sum(-1)
    return np.take_along_axis(values, votes.argmax(-1)[..., None], -1)[..., 0]
