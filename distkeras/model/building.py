"""Makes the driver's copy of a compiled model, built for a table."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras

from distkeras.data.binding import Binding, Columns
from distkeras.data.reader import Reader
from distkeras.errors import ModelError
from distkeras.model import internals, sampling
from distkeras.model.batches import example_batch
from distkeras.model.layout import ModelLayout
from distkeras.model.metrics import not_additive
from distkeras.model.packing import PackedModel, pack, unpack
from distkeras.model.signature import Signature


@dataclass(frozen=True)
class Built:
    packed: PackedModel
    layout: ModelLayout  # of the copy
    binding: Binding
    reader: Reader


def build(
    signature: Signature,
    arguments: dict[str, Any],
    custom_objects: Mapping[str, Any] | None,
    reader: Reader,
    rows: Columns,
) -> Built:
    """Copy the signature's model, compile it with `arguments`, and check it against a `sampling.sample`."""
    if signature.label_col is None and arguments.get("loss") is not None:
        raise ValueError(
            "`label_col` is None, but the model is compiled with a loss, which needs labels. "
            "For an autoencoder, name the features column as `label_col` too."
        )
    packed = pack(signature.model, arguments, custom_objects)
    model = unpack(packed)
    binding = signature.bind(rows, model)
    reader = sampling.checking_labels(reader, binding)
    _build_for(model, binding)
    if len(model.weights) != len(signature.model.weights):  # it has only now been built
        packed = pack(model, internals.compile_arguments(model), custom_objects)
    layout = ModelLayout(model)
    for metric in not_additive(layout, binding, rows):
        warnings.warn(
            f"The state of metric {metric!r} does not add up over batches, so its values over several workers or "
            "batches will be wrong. Keep only sums and counts in it.",
            stacklevel=2,
        )
    return Built(packed, layout, binding, reader)


def _build_for(model: keras.Model, binding: Binding) -> None:
    try:
        internals.build_for(model, example_batch(binding))
    except (ValueError, RuntimeError, TypeError, KeyError) as error:
        raise ModelError(f"The model, its loss or its metrics do not take the data ({binding}): {error}") from error
