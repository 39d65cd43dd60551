"""Works out which column feeds which input and output of a model, and in what shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain, repeat
from typing import Any

import keras
import numpy as np

from distkeras.data.binding import Binding, Columns, Feed, Restricted, Transform, transform
from distkeras.data.columns.decode import LabelRange
from distkeras.data.columns.shapes import OpenShape, Shape, fit_shape
from distkeras.data.options import ColumnNames, listed
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.inputs.labels import Labels, LossTraits, traits_by_output
from distkeras.model.inputs.nesting import as_tensors
from distkeras.model.inspection import overrides
from distkeras.model.preprocessing.hub import LABEL, WEIGHT, Preprocessor, input_column, preprocessor_of


@dataclass(frozen=True)
class Port:
    """An input, a label or the sample weight, as far as the model describes it."""

    role: str  # as errors name it
    columns: tuple[str, ...]
    is_input: bool
    shape: OpenShape | None  # of one row of the input or, for a label, of its output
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
    preprocess_cols: ColumnNames | None = None
    preprocessor: Any = None  # the model's own

    @classmethod
    def of(cls, model: keras.Model, options: Any, loss: Any = None) -> Signature:
        """`options` is a trainer, a predictor or an evaluator."""
        given: dict[str, Any] = {each.name: getattr(options, each.name, None) for each in fields(cls)}
        return cls(**given | {"model": model, "loss": loss, "preprocessor": preprocessor_of(model)})

    @property
    def is_raw(self) -> bool:
        """Whether the columns are read as they are, whatever their type."""
        return self.preprocess_cols is not None

    @property
    def is_indirect(self) -> bool:
        """Whether a function stands between the columns and the model, whose shapes then say little about them."""
        return self.preprocess is not None or self.preprocessor is not None

    @property
    def columns(self) -> list[str]:
        if self.is_raw:
            passing = self.preprocess.passing if isinstance(self.preprocess, Restricted) else ()
            return list(dict.fromkeys([*listed(self.preprocess_cols), *passing]))
        return list(dict.fromkeys(name for port in self.ports() for name in port.columns))

    def for_table(self, has_column: Callable[[str], bool]) -> Signature:
        """Settle what depends on the names of a table's columns."""
        if not self.is_raw:
            return self._named(has_column)
        assert self.preprocess is not None
        given, named = listed(self.preprocess_cols), (*listed(self.label_col), *listed(self.weight_col))
        passing = tuple(name for name in named if name not in given and has_column(name))
        return replace(self, preprocess=Restricted(self.preprocess, given, passing))

    def ports(self) -> list[Port]:
        """List the inputs, the labels and the sample weight. Raises if the options do not match the model."""
        if self.preprocessor is not None:
            inputs, others = listed(self.features_col), (*listed(self.label_col), *listed(self.weight_col))
            return [Port("the preprocessor", (name,), name in inputs, None, None) for name in (*inputs, *others)]
        ports = self._inputs(None)[0] + self._labels(internals.output_structure(self.model), 0)[0]
        if self.weight_col:
            output = next((port.shape for port in ports if not port.is_input), None)
            ports.append(Port("the sample weight", (self.weight_col,), False, output, None))
        return ports

    def transformed(self, rows: Columns) -> Columns:
        """The columns that the model is fed."""
        return transform(transform(rows, self.preprocess, "preprocess"), self._preprocessor(), "preprocessor")

    def bind(self, sample: Columns, copy: keras.Model) -> Binding:
        """Take from the data what the model does not declare. If it declares no outputs, its `copy` is called."""
        columns = self.transformed(sample)
        direct = self._named(columns.__contains__) if self.preprocessor is None else self._after_preprocessor(columns)
        return replace(
            direct.bind_directly(columns, copy),
            preprocess=self.preprocess,
            augment=self.augment,
            preprocessor=self._preprocessor(),
            unchecked=self.is_raw,
        )

    def _preprocessor(self) -> Preprocessor | None:
        columns = self.features_col, self.label_col, self.weight_col
        return None if self.preprocessor is None else Preprocessor(self.preprocessor, *columns)

    def _after_preprocessor(self, columns: Columns) -> Signature:
        inputs = internals.input_structure(self.model)
        features = {key: input_column(key) for key in inputs} if isinstance(inputs, Mapping) else input_column()
        wanted = self.label_col is not None or self.loss is not None
        label, weight = (name if wanted and name in columns else None for name in (LABEL, WEIGHT))
        if weight and self.class_weight:
            raise ValueError("`class_weight` cannot be used: the model's preprocessor makes sample weights.")
        return replace(self, features_col=features, label_col=label, weight_col=weight, preprocessor=None)

    def _named(self, has_column: Callable[[str], bool]) -> Signature:
        """Inputs and outputs that are named like columns bind to them."""
        if self.preprocessor is not None:
            return self
        features = _by_name(self.features_col, "features", self._input_names(), has_column)
        label = self.label_col and _by_name(self.label_col, "label", output_names(self.model) or [], has_column)
        return replace(self, features_col=features, label_col=label)

    def bind_directly(self, columns: Columns, copy: keras.Model) -> Binding:
        dtypes = {copy.compute_dtype, *(weight.dtype for weight in copy.weights)}
        floats = "float64" if "float64" in dtypes else keras.config.floatx()
        ports, x = self._inputs(columns)
        built_for = internals.built_shapes(self.model, len(ports))
        feeds = [_input_feed(port, columns, floats, shape) for port, shape in zip(ports, built_for, strict=True)]
        outputs = internals.output_structure(self.model)
        if outputs is None and self.label_col is not None:
            outputs = _outputs(copy, Binding(tuple(feeds), x), columns)

        ports, y = self._labels(outputs, len(feeds))
        traits = chain(traits_by_output(self.loss, self._output_names(y)).values(), repeat(LossTraits()))
        feeds += [_label_feed(port, columns, floats, each) for port, each in zip(ports, traits, strict=False)]
        if self.class_weight and not isinstance(y, int):
            raise ValueError("`class_weight` needs a model with one output, and a `label_col`.")
        if self.weight_col:
            feeds.append(_label_feed(self.ports()[-1], columns, floats, LossTraits()))
        elif self.class_weight:
            positions = len(ports[0].shape) - 1 if ports[0].shape else 0  # the label's axes that have a class each
            feeds.append(Feed("the sample weight", (), feeds[-1].shape[:positions], floats))
        weight = len(feeds) - 1 if self.weight_col or self.class_weight else None
        return Binding(tuple(feeds), x, y, weight, self.class_weight)

    def _inputs(self, sample: Columns | None) -> tuple[list[Port], Any]:
        structure = internals.input_structure(self.model)
        if structure is None and sample and _is_list(self.features_col):  # scalars are stacked, others passed as a list
            found = [np.asarray(sample[name]) for name in self.features_col if name in sample]
            if len(found) > 1 and any(column.size != len(column) or column.dtype == object for column in found):
                ports = [Port(f"input {name!r}", (name,), True, None, None) for name in self.features_col]
                return ports, list(range(len(ports)))

        def port(name: str, columns: tuple[str, ...], tensor: Any) -> Port:
            return Port(f"input {name!r}", columns, True, _row_shape(tensor), getattr(tensor, "dtype", None))

        return _match("features_col", self.features_col, structure, self._input_names(), port, 0)

    def _labels(self, outputs: Any, first: int) -> tuple[list[Port], Any]:
        if self.label_col is None:
            return [], None

        def port(name: str, columns: tuple[str, ...], tensor: Any) -> Port:
            return Port(f"the label of output {name!r}", columns, False, _row_shape(tensor), None)

        given = self.label_col
        if isinstance(outputs, Mapping) and isinstance(given, Mapping) and set(given) < set(outputs):
            outputs = {name: outputs[name] for name in given}  # the others have no loss
        try:
            return _match("label_col", given, outputs, self._output_names(outputs), port, first)
        except ValueError:
            if not (overrides(self.model, "train_step") or overrides(self.model, "compute_loss")):
                raise
            return _match("label_col", given, None, [], port, first)  # the user's code knows what they are for

    def _input_names(self) -> list[str]:
        inputs = internals.input_structure(self.model)
        return _names(inputs, [tensor.name for tensor in keras.tree.flatten(inputs) if tensor is not None])

    def _output_names(self, outputs: Any) -> list[str]:
        count = len(keras.tree.flatten(outputs))
        numbered = [f"output_{i}" if count > 1 else "output" for i in range(count)]
        return _names(outputs, getattr(self.model, "output_names", None) or numbered)


def output_names(model: keras.Model) -> list[str] | None:
    """The names in the order of `keras.tree.flatten`, or None if the model does not declare its outputs."""
    outputs = internals.output_structure(model)
    return None if outputs is None else _names(outputs, getattr(model, "output_names", ["output"]))


def _outputs(model: keras.Model, inputs: Binding, columns: Columns) -> Any:
    data = as_tensors(inputs, [array[:2] for array in inputs.bind(columns, training=False)])
    try:
        return internals.forward(model, keras.utils.unpack_x_y_sample_weight(data)[0], False)
    except Exception as error:  # each backend has errors of its own
        if overrides(model, "train_step"):
            return None  # a GAN, for one, is never called
        raise ModelError(f"The model does not take the data ({inputs}): {error}") from error


def _by_name(given: ColumnNames, default: str, names: Sequence[str], has_column: Callable[[str], bool]) -> ColumnNames:
    """Bind tensors to the columns of their own `names`, if `given` lists just those or was left at its `default`."""
    if _is_list(given):
        are_named = len(names) > 1 and sorted(given) == sorted(names)
    else:
        is_open = given == default and (len(names) > 1 or not has_column(default))
        are_named = is_open and bool(names) and all(map(has_column, names))
    return {name: name for name in names} if are_named else given


def _match(
    option: str, given: ColumnNames, structure: Any, names: Sequence[str], port: Callable[..., Port], first: int
) -> tuple[list[Port], Any]:
    """A port for each tensor of `structure`, and their indices from `first` on, nested as it is."""
    if structure is None:  # a subclassed or unbuilt model gets the columns as the user nested them
        if isinstance(given, Mapping):
            ports = [port(name, listed(columns), None) for name, columns in given.items()]
            return ports, {name: first + index for index, name in enumerate(given)}
        return [port(", ".join(listed(given)), listed(given), None)], first
    tensors = keras.tree.flatten(structure)
    in_order = list(structure) if isinstance(structure, Mapping) else names
    if isinstance(given, Mapping):
        columns = [listed(given[name]) for name in names] if set(given) == set(names) else []
    elif len(tensors) == 1:
        columns = [listed(given)]
    else:
        by_position = len(listed(given)) == len(in_order) == len(tensors)
        columns = [(listed(given)[in_order.index(name)],) for name in names] if by_position else []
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


def _row_shape(tensor: Any) -> OpenShape | None:
    return None if tensor is None else tuple(tensor.shape[1:])


def _as_found(port: Port, columns: Columns, floats: str) -> tuple[Feed, Shape]:
    """A feed of the data's own type, and the shape of its rows."""
    feed = Feed(port.role, port.columns, (), floats)
    values = feed.gather(columns)
    if port.is_input and values.dtype.kind in "OSU":
        feed = replace(feed, dtype="string")
    elif values.dtype.kind in "iu":
        feed = replace(feed, dtype="int64")
    return feed, values.shape[1:]


def _input_feed(port: Port, columns: Columns, floats: str, built_for: OpenShape | None) -> Feed:
    if port.shape is not None and port.dtype is not None:
        return Feed(port.role, port.columns, port.shape, port.dtype)
    feed, found = _as_found(port, columns, floats)
    return replace(feed, shape=() if built_for == () and found in ((), (1,)) else found or (1,))


def _label_feed(port: Port, columns: Columns, floats: str, loss: LossTraits) -> Feed:
    feed, found = _as_found(port, columns, floats)
    output = port.shape
    if not output:
        return replace(feed, shape=found)
    shape: OpenShape = found
    if None in output[: len(found)]:  # open where the output is
        shape = tuple(None if i < len(output) and output[i] is None else n for i, n in enumerate(found))
    elif len(found) == 1 and found != (1,):  # flat: of the output's shape or, as class indices, without its last axis
        shape = fit_shape(found, output) or fit_shape(found, output[:-1]) or found
    feed, classes = replace(feed, shape=shape), output[-1]
    if loss.labels is Labels.BINARY:
        return replace(feed, labels=LabelRange(1, whole=False))
    if classes is None or classes < 2 or loss.labels is Labels.OTHER:
        return feed
    indices = LabelRange(classes - 1, whole=True, ignored=loss.ignored_class)
    if loss.labels is Labels.INDICES:
        return replace(feed, labels=indices)
    if len(shape) == len(output) - 1 or (len(shape) == len(output) and math.prod(found[-1:]) == 1):
        return replace(feed, shape=shape[: len(output) - 1], dtype="int64", labels=indices, one_hot=classes)
    return feed
