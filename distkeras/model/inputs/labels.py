"""What a loss expects of its labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import pyarrow as pa

from distkeras.data.binding import Feed
from distkeras.data.columns.shapes import SPARSE
from distkeras.errors import DataError
from distkeras.model.inspection import is_from_keras


class Labels(Enum):
    INDICES = auto()
    ONE_HOT = auto()
    BINARY = auto()
    OTHER = auto()


_BY_NAME = {
    **dict.fromkeys(["sparsecategoricalcrossentropy", "scce"], Labels.INDICES),
    **dict.fromkeys(
        ["categoricalcrossentropy", "cce", "categoricalfocalcrossentropy", "categoricalhinge"], Labels.ONE_HOT
    ),
    **dict.fromkeys(["binarycrossentropy", "bce", "binaryfocalcrossentropy"], Labels.BINARY),
}


@dataclass(frozen=True)
class LossTraits:
    labels: Labels = Labels.OTHER
    from_logits: bool = False
    ignored_class: int | None = None


def traits_by_output(loss: Any, names: Sequence[str]) -> dict[str, LossTraits]:
    """`loss` is as `compile` takes it: one for all outputs, a list or a dict."""
    if isinstance(loss, Mapping):
        return {name: _traits(loss.get(name)) for name in names}
    listed = loss if isinstance(loss, list | tuple) and len(loss) == len(names) else [loss] * len(names)
    return dict(zip(names, map(_traits, listed), strict=True))


def dropped_class(columns: Sequence[str], classes: int) -> str:
    """Explain why a label that has one value fewer than there are classes is refused."""
    values = (
        "one value, which could be the index of a class or its opposite" if classes == 2 else f"{classes - 1} values"
    )
    return (
        f"The label in {', '.join(map(repr, columns))} has {values}, but the model has {classes} classes. Spark's "
        "OneHotEncoder leaves out the last class by default. Name a scalar column of class indices as `label_col`, or "
        "set `dropLast=False` and use a loss that takes one-hot labels."
    )


def check_indices(label: Feed, column: pa.Array) -> None:
    """Refuse OneHotEncoder's vector for two classes as their index. No other stage makes sparse vectors that short."""
    is_index = label.shape == (1,) and label.labels is not None and label.labels.whole
    if is_index and pa.types.is_struct(column.type) and SPARSE in column.flatten()[0].to_pylist():
        raise DataError(dropped_class(label.columns, 2))


def _traits(loss: Any) -> LossTraits:
    if not (isinstance(loss, str) or is_from_keras(loss)):
        return LossTraits()
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    config = loss.get_config() if hasattr(loss, "get_config") else {}
    if config.get("axis", -1) != -1:
        return LossTraits()
    labels = _BY_NAME.get(name.lower().replace("_", ""), Labels.OTHER)
    return LossTraits(labels, config.get("from_logits", False), config.get("ignore_class"))
