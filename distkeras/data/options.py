"""Checks the options that say how a table is read, for trainers, the predictor and the evaluator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from distkeras import checks

ColumnNames = str | Sequence[str] | Mapping[str, str | Sequence[str]]
WeightNames = str | Sequence[str] | Mapping[str, str]


def check_reading_options(owner: Any, *, optional_batch: bool = False) -> None:
    check_columns("features_col", owner.features_col)
    checks.integer("batch_size", owner.batch_size, optional=optional_batch)
    checks.instance("preprocess", owner.preprocess, Callable, "a function of a dict of columns", optional=True)
    if (given := owner.preprocess_cols) is not None:
        checks.instance("preprocess_cols", given, str | list | tuple, "a list of columns' names")
        check_columns("preprocess_cols", given)
        if owner.preprocess is None:
            raise ValueError(
                "`preprocess_cols` names the columns that `preprocess` is given, so pass `preprocess` too."
            )
    checks.instance("pad_values", owner.pad_values, Mapping, "a dict from a column to its pad value", optional=True)
    for name, value in (owner.pad_values or {}).items():
        checks.instance("pad_values' keys", name, str, "columns' names")
        checks.instance("pad_values' values", value, Real | str | bytes, "numbers or texts")
    checks.choice("on_invalid", owner.on_invalid, ("error", "skip"))


def check_label_options(owner: Any) -> None:
    if owner.label_col is not None:
        check_columns("label_col", owner.label_col)
    if (given := owner.weight_col) is not None:
        check_columns("weight_col", given)
        if isinstance(given, Mapping) and not all(isinstance(name, str) for name in given.values()):
            raise TypeError(f"`weight_col` must give each output one column's name. Received: {given!r}.")


def check_class_weight(owner: Any) -> None:
    checks.instance("class_weight", owner.class_weight, Mapping, "a dict from class to weight", optional=True)
    for label, weight in (owner.class_weight or {}).items():
        checks.integer("class_weight's keys", label, 0)
        checks.number("class_weight's values", weight, "[0, inf)")
    if owner.class_weight and owner.weight_col:
        raise ValueError("Give `class_weight` or `weight_col`, not both: multiply the two in the column instead.")


def listed(columns: ColumnNames | None) -> tuple[str, ...]:
    if isinstance(columns, Mapping):
        return tuple(name for each in columns.values() for name in listed(each))
    return (columns,) if isinstance(columns, str) else tuple(columns or ())


def check_columns(option: str, given: Any) -> None:
    for names in given.values() if isinstance(given, Mapping) and given else [given]:
        each = names if isinstance(names, list | tuple) else [names]
        if not each or not all(isinstance(name, str) for name in each):
            raise TypeError(f"`{option}` must be a column's name, or a list or dict of names. Received: {given!r}.")
