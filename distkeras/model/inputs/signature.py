"""Works out which column feeds which input and output of a model, and in what shape."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import keras
import numpy as np

from distkeras.data.binding import Binding, Columns, Feed, Restricted, Transform, transform
from distkeras.data.columns.decode import LabelRange
from distkeras.data.columns.ragged import PadValue
from distkeras.data.columns.shapes import OpenShape, Shape, fit_shape
from distkeras.data.options import ColumnNames, WeightNames, listed
from distkeras.errors import DataError, ModelError
from distkeras.model import internals
from distkeras.model.inputs.labels import Labels, LossTraits, dropped_class, traits_by_output
from distkeras.model.inputs.nesting import as_tensors
from distkeras.model.inputs.scalars import Spare, Spares, alternatives, best_of
from distkeras.model.inspection import overrides
from distkeras.model.preprocessing.hub import INPUT, LABEL, WEIGHT, Preprocessor, columns_of, preprocessor_of


@dataclass(frozen=True)
class Port:
    """An input, a label or the sample weight, as far as the model describes it."""

    role: str  # as errors name it
    columns: tuple[str, ...]
    is_input: bool
    shape: OpenShape | None  # of one row of the input or, for a label, of its output
    dtype: str | None
    is_stacked: bool = False  # whether a model that declares no inputs was given a list of columns for it


@dataclass(frozen=True)
class Signature:
    """A model, and the options that say what to feed it."""

    model: keras.Model
    features_col: ColumnNames
    label_col: ColumnNames | None = None
    weight_col: WeightNames | None = None
    loss: Any = None
    class_weight: Mapping[int, float] | None = None
    preprocess: Transform | None = None
    augment: Transform | None = None
    preprocess_cols: ColumnNames | None = None
    preprocessor: Any = None  # the model's own
    pad_values: Mapping[str, PadValue] | None = None
    spares: Spares | None = None  # makes copies of the model to try inputs on. A built model needs none
    keeps_label_axis: bool = False  # whether a label gets the last axis of its output, if that has length 1
    takes_ids: bool = False  # whether the model has a DynamicEmbedding, so that no column may be rounded or parsed

    @classmethod
    def of(cls, model: keras.Model, options: Any, loss: Any = None) -> Signature:
        """`options` is a trainer, a predictor or an evaluator."""
        given = {each.name: getattr(options, each.name) for each in fields(cls) if hasattr(options, each.name)}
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
        labels, _, outputs = self._labels(internals.output_structure(self.model), 0)
        return self._inputs()[0] + labels + self._weights(labels, outputs, 0)[0]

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
            pad_values=self.pad_values,
        )

    def _preprocessor(self) -> Preprocessor | None:
        columns = self.features_col, self.label_col, self.weight_col
        return None if self.preprocessor is None else Preprocessor(self.preprocessor, *columns)

    def _after_preprocessor(self, columns: Columns) -> Signature:
        inputs, features = internals.input_structure(self.model), columns_of(INPUT, columns)
        if isinstance(inputs, Mapping) and isinstance(features, Mapping):
            features = {key: column for key, column in features.items() if key in inputs}
        wanted = self.label_col is not None or self.loss is not None
        label, weight = (columns_of(part, columns) if wanted else None for part in (LABEL, WEIGHT))
        if weight and self.class_weight:
            raise ValueError("`class_weight` cannot be used: the model's preprocessor makes sample weights.")
        return replace(self, features_col=features, label_col=label, weight_col=weight, preprocessor=None)

    def _named(self, has_column: Callable[[str], bool]) -> Signature:
        """Inputs and outputs that are named like columns bind to them."""
        if self.preprocessor is not None:
            return self
        features = _by_name(self.features_col, "features", input_names(self.model), has_column)
        label = self.label_col and _by_name(self.label_col, "label", output_names(self.model) or [], has_column)
        return replace(self, features_col=features, label_col=label)

    def bind_directly(self, columns: Columns, copy: keras.Model) -> Binding:
        dtypes = {copy.compute_dtype, *(weight.dtype for weight in copy.weights)}
        floats = "float64" if "float64" in dtypes else keras.config.floatx()
        with_labels = partial(self._with_labels, columns, floats)
        spares = self.spares or (lambda: nullcontext(Spare(copy)))
        return with_labels(best_of(self._ways_to_feed(columns, floats), columns, spares, with_labels), copy)

    def _ways_to_feed(self, columns: Columns, floats: str) -> list[Binding]:
        """List the bindings of the inputs that neither the model's inputs nor the shapes it was built for rule out."""
        is_declared = internals.input_structure(self.model) is not None
        built_for = {} if is_declared else internals.built_shapes(self.model)
        ways = []
        for ports, x in self._nestings(columns, built_for):
            keys = [None] if isinstance(x, int) else list(x) if isinstance(x, Mapping) else range(len(ports))
            key_of = {} if is_declared else dict(enumerate(keys))
            feeds, scalars = [], []
            for index, port in enumerate(ports):
                shape = built_for.get(key_of.get(index))
                feeds.append(_input_feed(port, columns, floats, shape))
                if port.shape is None and shape is None and feeds[-1].shape == ():
                    scalars.append(index)
            exact = feeds if is_declared else [_with_exact_ids(feed, columns, self.takes_ids) for feed in feeds]
            for each in dict.fromkeys([tuple(exact), tuple(feeds)]):
                ways += alternatives(Binding(each, _ordered(x)), scalars)
        return ways

    def _nestings(self, columns: Columns, built_for: Mapping[Any, OpenShape]) -> list[tuple[list[Port], Any]]:
        """A model that declares no inputs gets a list of scalar columns stacked if it can, and else as a list."""
        as_given = self._inputs()
        if internals.input_structure(self.model) is not None or not _is_list(self.features_col):
            return [as_given]
        found = [np.asarray(columns[name]) for name in self.features_col if name in columns]
        if len(found) < 2 or (None in built_for and all(map(_can_be_stacked, found))):
            return [as_given]
        ports = [Port(f"input {name!r}", (name,), True, None, None) for name in self.features_col]
        as_list = ports, list(range(len(ports)))
        return [as_given, as_list] if 0 not in built_for and all(map(_can_be_stacked, found)) else [as_list]

    def _with_labels(self, columns: Columns, floats: str, inputs: Binding, copy: keras.Model) -> Binding:
        """Add the feeds of the labels and the sample weights to those of the inputs."""
        outputs = internals.output_structure(self.model)
        if outputs is None and self.label_col is not None:
            outputs = _outputs(copy, inputs, columns)
        feeds = list(inputs.feeds)
        labels, y, outputs = self._labels(outputs, len(feeds))
        by_name = traits_by_output(self.loss, self._output_names(y))
        traits = dict(zip(keras.tree.flatten(y), by_name.values(), strict=False))
        for port in labels:
            feed = _label_feed(port, columns, floats, traits.get(len(feeds), LossTraits()))
            feeds.append(_with_last_axis(feed, port.shape) if self.keeps_label_axis else feed)
        if self.class_weight and not isinstance(y, int):
            raise ValueError("`class_weight` needs a model with one output, and a `label_col`.")
        ports, weight = self._weights(labels, outputs, len(feeds))
        feeds += [_label_feed(port, columns, floats, LossTraits()) for port in ports]
        if self.class_weight:
            positions = len(labels[0].shape) - 1 if labels[0].shape else 0  # the label's axes that have a class each
            weight = len(feeds)
            feeds.append(Feed("the sample weight", (), feeds[-1].shape[:positions], floats))
        return Binding(tuple(feeds), inputs.x, _ordered(y), _ordered(weight), self.class_weight)

    def _inputs(self) -> tuple[list[Port], Any]:
        given, structure = self.features_col, internals.input_structure(self.model)

        def port(name: str, columns: tuple[str, ...], tensor: Any) -> Port:
            is_stacked = structure is None and _is_list(given[name] if isinstance(given, Mapping) else given)
            dtype = getattr(tensor, "dtype", None)
            return Port(f"input {name!r}", columns, True, _row_shape(tensor), dtype, is_stacked)

        return _match("features_col", given, structure, input_names(self.model), port, 0)

    def _labels(self, outputs: Any, first: int) -> tuple[list[Port], Any, Any]:
        """The ports, their nested indices, and the outputs that they belong to, or None if that is not known."""
        if self.label_col is None:
            return [], None, None

        def port(name: str, columns: tuple[str, ...], tensor: Any) -> Port:
            return Port(f"the label of output {name!r}", columns, False, _row_shape(tensor), None)

        given = self.label_col
        if isinstance(outputs, Mapping) and isinstance(given, Mapping) and set(given) < set(outputs):
            outputs = {name: outputs[name] for name in given}  # the others have no loss
        try:
            return *_match("label_col", given, outputs, self._output_names(outputs), port, first), outputs
        except ValueError:
            if not self._has_own_loss:
                raise
            return *_match("label_col", given, None, [], port, first), None  # the user's code knows what they are for

    def _weights(self, labels: Sequence[Port], outputs: Any, first: int) -> tuple[list[Port], Any]:
        """One column weights all the outputs. A list or a dict has a column for each, and is nested like the labels."""
        given = self.weight_col
        if not given:
            return [], None
        if isinstance(given, str):
            return [Port("the sample weight", (given,), False, labels[0].shape if labels else None, None)], first

        def port(name: str, columns: tuple[str, ...], tensor: Any) -> Port:
            return Port(f"the sample weight of output {name!r}", columns, False, _row_shape(tensor), None)

        if outputs is not None:
            try:
                names = self._output_names(outputs)
                return _match("weight_col", given, outputs, names, port, first, stacks=False)
            except ValueError:
                if not self._has_own_loss:
                    raise
        if isinstance(given, Mapping) or len(given) == 1:
            return _match("weight_col", given, None, [], port, first)
        return [port(name, (name,), None) for name in given], list(range(first, first + len(given)))

    @property
    def _has_own_loss(self) -> bool:
        return overrides(self.model, "train_step") or overrides(self.model, "compute_loss")

    def _output_names(self, outputs: Any) -> list[str]:
        count = len(keras.tree.flatten(outputs))
        numbered = [f"output_{i}" if count > 1 else "output" for i in range(count)]
        return _names(outputs, getattr(self.model, "output_names", None) or numbered)


def input_names(model: keras.Model) -> list[str]:
    """The names in the order of `keras.tree.flatten`. There are none if the model does not declare its inputs."""
    inputs = internals.input_structure(model)
    return _names(inputs, [tensor.name for tensor in keras.tree.flatten(inputs) if tensor is not None])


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
    option: str,
    given: ColumnNames,
    structure: Any,
    names: Sequence[str],
    port: Callable[..., Port],
    first: int,
    *,
    stacks: bool = True,
) -> tuple[list[Port], Any]:
    """A port for each tensor of `structure`, and their indices from `first` on, nested as it is.

    If it `stacks`, a list may give several columns to the only tensor.
    """
    if structure is None:  # a subclassed or unbuilt model gets the columns as the user nested them
        if isinstance(given, Mapping):
            ports = [port(name, listed(columns), None) for name, columns in given.items()]
            kind = OrderedDict if isinstance(given, OrderedDict) else dict
            return ports, kind((name, first + index) for index, name in enumerate(given))
        return [port(", ".join(listed(given)), listed(given), None)], first
    tensors = keras.tree.flatten(structure)
    in_order = list(structure) if isinstance(structure, Mapping) else names
    if isinstance(given, Mapping):
        columns = [listed(given[name]) for name in names] if set(given) == set(names) else []
    elif len(tensors) == 1 and stacks:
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


def _ordered(indices: Any) -> Any:
    """On JAX, `fit` and `predict` hand over a dict with its keys sorted. On other backends it keeps its order."""
    if type(indices) is dict and keras.config.backend() == "jax":
        return dict(sorted(indices.items()))
    return indices


def _can_be_stacked(column: np.ndarray) -> bool:
    return column.size == len(column) and column.dtype != object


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
    if found not in ((), (1,)) or (built_for is None and not port.is_stacked):
        return replace(feed, shape=found)
    return replace(feed, shape=() if built_for == () else (1,))


def _with_exact_ids(feed: Feed, columns: Columns, takes_ids: bool) -> Feed:
    """Stacked columns are floats, unless they are integers that a float would round, and that the backend can hold.

    A model that `takes_ids` has a DynamicEmbedding, so any later row may have such an integer.
    """
    parts = [np.asarray(columns[name]) for name in feed.columns]
    if len(parts) == 1 or any(part.dtype.kind not in "iu" for part in parts):
        return feed
    largest = max(np.abs(part).max() for part in parts)
    fits = largest < 2**31 or keras.config.backend() != "jax"
    return replace(feed, dtype="int64") if takes_ids or (largest > 2**24 and fits) else feed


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
    if found == (classes - 1,) and len(output) == 1 and (classes > 2 or "float" in feed.dtype):
        raise DataError(dropped_class(feed.columns, classes))
    if len(shape) == len(output) - 1 or (len(shape) == len(output) and math.prod(found[-1:]) == 1):
        return replace(feed, shape=shape[: len(output) - 1], dtype="int64", labels=indices, one_hot=classes)
    return feed


def _with_last_axis(label: Feed, output: OpenShape | None) -> Feed:
    if output and output[-1] == 1 and len(label.shape) == len(output) - 1:
        return replace(label, shape=(*label.shape, 1))
    return label
