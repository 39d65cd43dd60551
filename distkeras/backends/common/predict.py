"""The compiled forward pass of a model or an ensemble, for predictions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from distkeras.backends.common.engine import Engine, Touched, batch_specs
from distkeras.backends.protocols import Outputs
from distkeras.data.binding import Batch, Binding
from distkeras.model.variables import is_seed


class Forward:
    """Predicts with some models, and combines their outputs.

    What a layer writes to its weights is put back, or a prediction would depend on its process's earlier batches.
    """

    def __init__(self, engine: Engine, models: Sequence[keras.Model], binding: Binding) -> None:
        self._engine, self._members = engine, len(models)
        self._names: dict[str, int] = {}
        variables = [variable for model in models for variable in model.variables]
        touched = Touched(list(filter(is_seed, variables)), [each for each in variables if not is_seed(each)])

        def forward(*batch: Any) -> list[Any]:
            with engine.forgetting(touched.others):
                results = [engine.step(model, "predict_step", engine.nested(binding, batch)) for model in models]
            paths = [path for path, _ in keras.tree.flatten_with_path(results[0])]
            self._names = {path[0]: index for index, path in enumerate(paths) if path and isinstance(path[0], str)}
            by_output = zip(*map(keras.tree.flatten, results), strict=True)
            return [keras.ops.convert_to_tensor(each) for members in by_output for each in members]

        eager = engine.is_eager(models[0])
        self._compiled = engine.compiled(forward, batch_specs(binding), touched, xla=False, eager=eager)

    def __call__(self, batch: Batch) -> Outputs:
        padded, count = self._engine.padded(batch), self._members
        found = [
            each[: len(batch[0])] if each.shape[:1] == padded[0].shape[:1] else each for each in self._compiled(*padded)
        ]
        outputs = [_of_ensemble(found[first : first + count]) for first in range(0, len(found), count)]
        return {**dict(enumerate(outputs)), **{name: outputs[index] for name, index in self._names.items()}}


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
