"""How each column is to be read, going by the model and the first rows."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from distkeras.data.columns import numbers, shapes
from distkeras.data.columns.decode import Format, Kind
from distkeras.data.columns.shapes import OpenShape, Shape, depth, is_binary, is_list, is_text
from distkeras.errors import DataError
from distkeras.model.inputs.signature import Port


class NoUsableRow(DataError):
    """None of the first rows can be read."""


def format_of(name: str, column: pa.Array, port: Port, table: str, *, indirect: bool) -> Format:
    """Axes that the model does not declare open are taken as fixed. An `indirect` column goes to a function first."""
    if is_binary(column.type):
        return Format(kind=Kind.BINARY)
    if is_text(column.type) and (indirect or port.dtype == "string" or _is_free_text(column, port)):
        return Format(kind=Kind.TEXT)
    holds_texts = is_list(column.type) and _holds_texts(shapes.leaves(column), port, indirect)
    if holds_texts and indirect:
        return Format(kind=Kind.TEXTS, axes=(None,) * depth(column.type))
    if holds_texts and port.shape is not None and len(port.shape) == depth(column.type):
        return Format(kind=Kind.TEXTS, axes=port.shape)
    whole = "int" in (port.dtype or "")
    if pa.types.is_decimal((items := shapes.leaves(column)).type) and (indirect or port.dtype is None):
        whole = _are_ids(items, port, indirect)
        if indirect and not whole and not items.type.scale:  # whole numbers beyond 64 bits
            return Format(kind=Kind.TEXTS if is_list(column.type) else Kind.TEXT, axes=(None,) * depth(column.type))
    seen = Counter(shapes.row_shape(column, row) for row in range(len(column)))
    found = [shape for shape, _ in seen.most_common() if shape is not None and 0 not in shape]
    if not found and port.shape == (None,) and depth(column.type) == 1:
        found = [(1,)]  # empty sequences are all padding
    if not found:
        raise NoUsableRow(
            f"Column {name!r} of the {table} data is null or empty in each of its first {len(column)} rows. "
            "Expected numbers. Filter such rows out, or name another column."
        )
    if is_list(column.type) and not holds_texts and _is_sequence(found[0], port, indirect):
        return Format(found[0][1:], Kind.SEQUENCE, whole)
    shape = found[0]
    if port.is_input and port.shape is not None and len(port.columns) == 1 and not indirect:
        fitting = [each for each in found if shapes.fit_shape(each, port.shape) is not None]
        if not fitting:
            raise NoUsableRow(
                f"Column {name!r} has rows of shape {shape}, but {port.role} expects {port.shape}. "
                "Change the column or the model, or pass `preprocess`."
            )
        shape = fitting[0]
    if holds_texts:
        return Format(kind=Kind.TEXTS, axes=shape)
    if pa.types.is_struct(column.type) and pc.mean(pc.list_value_length(column.flatten()[3])).as_py() < shape[0] / 3:
        return Format(shape, Kind.SPARSE)  # an entry takes as much room as three floats
    return Format(shape, Kind.DENSE, whole)


def with_ids_as_text(port: Port, column: pa.Array) -> Port:
    """For a model with a DynamicEmbedding: text stays text where no type is declared. "007" is another id than "7"."""
    is_open = port.is_input and port.dtype is None
    return replace(port, dtype="string") if is_open and is_text(shapes.leaves(column).type) else port


def axes_of(form: Format) -> OpenShape:
    return form.axes or ((None, *form.shape) if form.kind is Kind.SEQUENCE else form.shape)


def with_axes(form: Format, axes: OpenShape) -> Format:
    """The format of a column of arrays, with more of its axes open."""
    if axes == axes_of(form):
        return form
    if form.kind is Kind.TEXTS:
        return Format(kind=Kind.TEXTS, axes=axes)
    if None in axes[1:]:
        return Format(kind=Kind.RAGGED, whole=form.whole, axes=axes)
    return Format(tuple(filter(None, axes[1:])), Kind.SEQUENCE, form.whole)


def _are_ids(decimals: pa.Array, port: Port, indirect: bool) -> bool:
    """Whether to read decimals as integers, where no input's type says so. Databases often keep ids with a scale."""
    values, bad = numbers.from_decimals(decimals, whole=True)
    if bad.any():
        return False
    largest_exact = 2**53 if indirect else 2**24  # in the float that the function or the model would get
    return not decimals.type.scale or "int" in (port.dtype or "") or bool((abs(values) > largest_exact).any())


def _holds_texts(items: pa.Array, port: Port, indirect: bool) -> bool:
    """Whether the innermost items of arrays stay text, and are not read as numbers."""
    if not is_text(items.type):
        return is_binary(items.type)
    if indirect:
        return port.dtype == "string" or not len(items) or _is_no_number(items)
    return port.dtype == "string" or _is_free_text(items, port)


def _is_free_text(texts: pa.Array, port: Port) -> bool:
    """An input that declares no type gets text as text, unless most of it reads as numbers."""
    return port.is_input and port.dtype is None and len(port.columns) == 1 and _is_no_number(texts)


def _is_no_number(texts: pa.Array) -> bool:
    return bool(numbers.parse(texts.drop_null(), whole=False)[1].sum() > len(texts) / 2)


def _is_sequence(found: Shape, port: Port, indirect: bool) -> bool:
    """Whether rows may differ in length: the model leaves the first axis open, and the other axes match."""
    if not port.shape or port.shape[0] is not None or len(port.columns) > 1:
        return False
    step = port.shape[1:]
    return indirect or not port.is_input or None in step or math.prod(found[1:]) == math.prod(n or 1 for n in step)
