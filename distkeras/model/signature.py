"""Works out which column feeds which input and output of a model, and in what shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras

from distkeras.data.binding import Binding, Columns, Slot, Transform, transform
from distkeras.data.columns import LabelRange
from distkeras.data.options import ColumnNames
from distkeras.data.shapes import OpenShape, Shape, fit_shape
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.batches import as_tensors
from distkeras.model.labels import Labels, LossTraits, traits_by_output


@dataclass(frozen=True)
class Port:
    """An input, a label or the sample weight, as far as the model describes it."""

    role: str  # as errors name it
    columns: tuple[str, ...]
    is_input: bool
    shape: OpenShape | None  # of a row of the input, or of the label's output
    dtype: str | None


@dataclass(frozen=True)
class Signature:
    """A model, and the options that say what to feed it."""

    model: keras.Model
    features_col: ColumnNames
    label_col: ColumnNames | None = None
    weight_col: str | None = None
    loss: Any = None
    class_weight: Mapping[int, float] | None = None
    preprocess: Transform | None = None
    augment: Transform | None = None

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for port in self.ports() for name in port.columns))

    def ports(self) -> list[Port]:
        """Raises if the options do not match the model."""
        ports = self._inputs(None)[0] + self._labels(internals.output_structure(self.model), 0)[0]
        output = next((port.shape for port in ports if not port.is_input), None)
        return (
            [*ports, Port("the sample weight", (self.weight_col,), False, output, None)] if self.weight_col else ports
        )

    def bind(self, sample: Columns, copy: keras.Model) -> Binding:
        """Take from the data what the model leaves open. A model that declares no outputs has `copy` called."""
        columns = transform(sample, self.preprocess, "preprocess")
        floats = (
            "float64" if "float64" in {copy.compute_dtype, *(w.dtype for w in copy.weights)} else keras.config.floatx()
        )
        ports, x = self._inputs(columns)
        slots = [_input_slot(port, columns, floats) for port in ports]
        outputs = internals.output_structure(self.model)
        if outputs is None and self.label_col is not None:
            outputs = _call(copy, Binding(tuple(slots), x), columns)

        ports, y = self._labels(outputs, len(slots))
        traits = traits_by_output(self.loss, _names(outputs, self._output_names(outputs)))
        slots += [_label_slot(port, columns, floats, each) for port, each in zip(ports, traits.values(), strict=False)]
        if self.class_weight and not isinstance(y, int):
            raise ValueError("`class_weight` needs a model with one output, and a `label_col`.")
        if self.weight_col:
            slots.append(_label_slot(self.ports()[-1], columns, floats, LossTraits()))
        elif self.class_weight:
            slots.append(Slot("the sample weight", (), (), floats))
        weight = len(slots) - 1 if self.weight_col or self.class_weight else None
        return Binding(tuple(slots), x, y, weight, self.class_weight, self.preprocess, self.augment)

    def _inputs(self, sample: Columns | None) -> tuple[list[Port], Any]:
        structure = internals.input_structure(self.model)
        if structure is None and sample and _is_list(self.features_col):  # scalars are stacked, others passed as a list
            listed = [sample[name] for name in self.features_col if name in sample]
            if len(listed) > 1 and any(column.size != len(column) or column.dtype == object for column in listed):
                ports = [Port(f"input {name!r}", (name,), True, None, None) for name in self.features_col]
                return ports, list(range(len(ports)))
        names = [tensor.name for tensor in keras.tree.flatten(structure) if tensor is not None]

        def port(name: str, columns: tuple[str, ...], tensor: Any) -> Port:
            return Port(f"input {name!r}", columns, True, _row_shape(tensor), getattr(tensor, "dtype", None))

        return _match("features_col", self.features_col, structure, names, port, 0)

    def _labels(self, outputs: Any, first: int) -> tuple[list[Port], Any]:
        if self.label_col is None:
            return [], None

        def port(name: str, columns: tuple[str, ...], tensor: Any) -> Port:
            return Port(f"the label of output {name!r}", columns, False, _row_shape(tensor), None)

        return _match("label_col", self.label_col, outputs, self._output_names(outputs), port, first)

    def _output_names(self, outputs: Any) -> list[str]:
        count = len(keras.tree.flatten(outputs))
        return getattr(self.model, "output_names", None) or [
            f"output_{i}" if count > 1 else "output" for i in range(count)
        ]


def output_names(model: keras.Model) -> list[str] | None:
    """In the order of `keras.tree.flatten`; None if the model does not declare its outputs."""
    outputs = internals.output_structure(model)
    return None if outputs is None else _names(outputs, getattr(model, "output_names", ["output"]))


def _call(model: keras.Model, inputs: Binding, columns: Columns) -> Any:
    (x,) = as_tensors(inputs, [array[:2] for array in inputs.bind(columns, training=False)])
    try:
        return internals.forward(model, x, False)
    except Exception as error:  # each backend has errors of its own
        raise ModelError(f"The model does not take the data ({inputs}): {error}") from error


def _match(
    option: str, given: ColumnNames, structure: Any, names: Sequence[str], port: Callable[..., Port], first: int
) -> tuple[list[Port], Any]:
    """A port for each tensor of `structure`, and their indices from `first` on, nested as it is."""
    if structure is None:  # a subclassed or unbuilt model gets the columns as the user nested them
        if isinstance(given, Mapping):
            ports = [port(name, _tuple(columns), None) for name, columns in given.items()]
            return ports, {name: first + index for index, name in enumerate(given)}
        return [port(", ".join(_tuple(given)), _tuple(given), None)], first
    tensors, names = keras.tree.flatten(structure), _names(structure, names)
    in_order = list(structure) if isinstance(structure, Mapping) else names
    if isinstance(given, Mapping):
        columns = [_tuple(given[name]) for name in names] if set(given) == set(names) else []
    elif len(tensors) == 1:
        columns = [_tuple(given)]
    else:
        by_position = len(_tuple(given)) == len(in_order) == len(tensors)
        columns = [(_tuple(given)[in_order.index(name)],) for name in names] if by_position else []
    if not columns:
        raise ValueError(
            f"`{option}` must give a column for each of {in_order}, "
            f"as a list in that order or as a dict with those keys. Received: {given!r}."
        )
    indices = keras.tree.pack_sequence_as(structure, list(range(first, first + len(tensors))))
    return list(map(port, names, columns, tensors)), indices


def _names(structure: Any, default: Sequence[str]) -> list[str]:
    """A flat dict's keys take the place of its tensors' names."""
    if isinstance(structure, Mapping) and len(structure) == len(keras.tree.flatten(structure)):
        return [path[0] for path, _ in keras.tree.flatten_with_path(structure)]
    return list(default)


def _is_list(columns: ColumnNames) -> bool:
    return isinstance(columns, list | tuple)


def _tuple(columns: str | Sequence[str]) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else tuple(columns)


def _row_shape(tensor: Any) -> OpenShape | None:
    return None if tensor is None else tuple(tensor.shape[1:])


def _as_found(port: Port, columns: Columns, floats: str) -> tuple[Slot, Shape]:
    """A slot of the data's own type, and the shape of its rows."""
    slot = Slot(port.role, port.columns, (), floats)
    values = slot.gather(columns)
    if port.is_input and values.dtype.kind in "OSU":
        slot = replace(slot, dtype="string")
    elif values.dtype.kind in "iu":
        slot = replace(slot, dtype="int64")
    return slot, values.shape[1:]


def _input_slot(port: Port, columns: Columns, floats: str) -> Slot:
    if port.shape is not None and port.dtype is not None:
        return Slot(port.role, port.columns, port.shape, port.dtype)
    slot, found = _as_found(port, columns, floats)
    return replace(slot, shape=found or (1,))


def _label_slot(port: Port, columns: Columns, floats: str, loss: LossTraits) -> Slot:
    slot, found = _as_found(port, columns, floats)
    output = port.shape
    if not output:
        return replace(slot, shape=found)
    shape: OpenShape = found
    if found and output[0] is None:  # a sequence
        shape = (None, *found[1:])
    elif len(found) == 1 and found != (1,):  # flat: of the output's shape or, as class indices, without its last axis
        shape = fit_shape(found, output) or fit_shape(found, output[:-1]) or found
    slot, classes = replace(slot, shape=shape), output[-1]
    if loss.labels is Labels.BINARY:
        return replace(slot, labels=LabelRange(1, whole=False))
    if classes is None or classes < 2 or loss.labels is Labels.OTHER:
        return slot
    indices = LabelRange(classes - 1, whole=True, ignored=loss.ignored_class)
    if loss.labels is Labels.INDICES:
        return replace(slot, labels=indices)
    if len(shape) == len(output) - 1 or (len(shape) == len(output) and math.prod(found[-1:]) == 1):
        return replace(slot, shape=shape[: len(output) - 1], dtype="int64", labels=indices, one_hot=classes)
    return slot
