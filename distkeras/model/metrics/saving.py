"""Reads and writes all that a metric holds: its variables, and the plain data in its attributes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import keras

from distkeras.model import internals
from distkeras.model.metrics.plain_data import NotPlain, Outline, packed, unpacked
from distkeras.model.variables import as_array, assign, distinct

_WITHOUT_STATE = (keras.Variable, keras.Metric, keras.Layer, keras.Loss, keras.Optimizer, keras.DTypePolicy)


def family(metric: keras.Metric) -> list[keras.Metric]:
    """The metric, and those inside it at any depth."""
    return distinct([metric, *(each for inner in internals.inner_metrics(metric) for each in family(inner))])


def attributes(metric: keras.Metric) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sort the attributes that may hold state into plain data, and other objects. Code and Keras's are in neither."""
    plain, opaque = {}, {}
    for name, value in internals.metric_attributes(metric).items():
        others = Outline.of(value)[0].others
        if not others:
            plain[name] = value
        elif not all(isinstance(each, _WITHOUT_STATE) or _is_code(each) for each in others):
            opaque[name] = value
    return plain, opaque


def saved(metric: keras.Metric) -> bytes:
    """Raises `NotPlain` for the few values that look plain and cannot be stored."""
    return packed([list(map(as_array, metric.variables)), [attributes(each)[0] for each in family(metric)]])


def load(metric: keras.Metric, data: bytes) -> None:
    values, plain = unpacked(data)
    for variable, value in zip(metric.variables, values, strict=True):
        variable.assign(value)
    for member, own in zip(family(metric), plain, strict=True):
        for name in attributes(member)[0].keys() - own.keys():
            del vars(member)[name]
        vars(member).update(own)


@contextmanager
def keeping(metrics: Sequence[keras.Metric]) -> Iterator[None]:
    """Afterwards the metrics are as they were, but for what cannot be saved: that is reset."""
    before = []
    for metric in metrics:
        with suppress(NotPlain):
            before.append((metric, saved(metric)))
    try:
        yield
    finally:
        for metric in metrics:
            metric.reset_state()
        for metric, data in before:
            load(metric, data)


@contextmanager
def holding(variables: Sequence[Any], values: Sequence[Any]) -> Iterator[None]:
    """Give the variables those values for a while."""
    before = list(map(as_array, variables))
    try:
        for variable, value in zip(variables, values, strict=True):
            assign(variable, as_array(value))
        yield
    finally:
        for variable, value in zip(variables, before, strict=True):
            assign(variable, value)


def _is_code(value: Any) -> bool:
    return callable(value) or type(value).__name__ == "module"
