"""Checks that an executor computes what the driver does, from the same few rows, before its worker trains."""

from __future__ import annotations

import os
import socket
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from distkeras import backends
from distkeras.data.binding import Binding, row_count, taken
from distkeras.data.columns.ragged import Values
from distkeras.errors import ModelError
from distkeras.model import internals
from distkeras.model.inputs.codes import trying
from distkeras.model.inputs.matching import Match
from distkeras.model.inputs.nesting import as_tensors
from distkeras.model.layout import ModelLayout
from distkeras.model.variables import as_array, is_seed
from distkeras.replication.clone import SentModel, receive
from distkeras.replication.pickling import OwnCode, dump, load
from distkeras.replication.trials.written_state import calm_step
from distkeras.seeding import seeded

Results = dict[str, np.ndarray]  # a sample of each value, in the order in which they are computed, by what it is
_LOSS = "the loss"
_ROWS = 4  # for `preprocess`
_SAMPLE = 64  # values of a tensor
_FINE, _COARSE = (2e-3, 1e-4), (5e-2, 1e-2)  # the relative and the absolute rounding
_REPEATS, _REPEAT_SECONDS = 100, 5.0  # to show that a result which differs is not random


@dataclass(frozen=True)
class Expected:
    """What the driver has computed, and what could explain another result."""

    results: Results
    columns: dict[str, Values] | None  # rows for `preprocess`, if there is one
    has_step: bool  # whether the model has code of the user's own
    has_gpu: bool
    sources: dict[str, int]  # a digest of each of the user's modules
    variables: dict[str, int]  # a digest of each environment variable that the code may name, or 0 if it is not set
    unsent: list[str]

    @classmethod
    def of(cls, sent: SentModel, match: Match) -> Expected | None:
        """None if there is only Keras's own code, whose version and settings an executor has from the driver."""
        binding = match.binding
        of_rows = dump(binding.preprocess, with_modules=True).own_code
        if not (codes := [each for each in (sent.own_code, of_rows) if each]):
            return None
        has_step, columns = sent.own_code is not None, None
        if of_rows:
            first = match.first_rows["training"].columns()
            columns = taken(first, np.arange(min(row_count(first), _ROWS)))
        results = _Trial(sent if has_step else None, binding, columns).results(0)
        return cls(results, columns, has_step, _has_gpu(), *_circumstances(codes))

    def check(self, sent: SentModel, binding: Binding) -> None:
        """Raise if this process computes something else. A result that varies from one try to the next is left out."""
        trial = _Trial(sent if self.has_step else None, binding, self.columns)
        found, uses_gpu = trial.results(0), self.has_gpu or _has_gpu()
        tolerance = _COARSE if uses_gpu or trial.is_coarse else _FINE
        different = [name for name, value in self.results.items() if _differ(value, found.get(name, value), tolerance)]
        if tolerance is _COARSE:  # rounding may then flip a choice inside a layer
            different = [name for name in different if not name.startswith("the output")]
        began = time.monotonic()
        for repeat in range(1, _REPEATS):
            if not different or (repeat > 2 and time.monotonic() > began + _REPEAT_SECONDS):
                break
            again = trial.results(repeat if uses_gpu else 0)  # another device draws other numbers from one seed
            different = [name for name in different if not _differ(found[name], again.get(name, np.zeros(0)), _FINE)]
        if different:
            raise self._refusal(different, found)

    def _refusal(self, different: list[str], found: Results) -> ModelError:
        what = f"{different[0]} differs" if different[0] != _LOSS else ""
        if _LOSS in different:
            losses = f"the loss is {found[_LOSS][0]:.6g}, and on the driver {self.results[_LOSS][0]:.6g}"
            what = f"{what}, and {losses}" if what else losses
        causes = list(self._causes()) or [
            "Your code depends on something that differs there, such as a library's version, a file, an environment "
            "variable or a switch of the backend. Make that the same, or pass the value to the model."
        ]
        return ModelError(
            f"The executor on {socket.gethostname()} does not compute what the driver does: on the same rows, {what}. "
            + " ".join(causes)
        )

    def _causes(self) -> Iterator[str]:
        for name, digest in self.sources.items():
            if digest and _source_digest(name) not in (0, digest):
                yield (
                    f"It has another version of the module {name}, from {sys.modules[name].__file__}. Install the "
                    "driver's there, and restart Spark if its Python workers have imported the old one."
                )
        for name, digest in self.variables.items():
            if _variable_digest(name) != digest:
                yield (
                    f"The environment variable {name} has another value there. Set `spark.executorEnv.{name}`, or "
                    "read it once on the driver."
                )
        if self.unsent:
            yield (
                f"It has its own {', '.join(f'`{name}`' for name in self.unsent)}, which cannot be sent. If the driver "
                "has changed that, keep the setting in a plain value instead."
            )


class _Trial:
    """Computes on copies, so that nothing which the run uses is changed."""

    def __init__(self, sent: SentModel | None, binding: Binding, columns: dict[str, Values] | None) -> None:
        self._binding, self._rows = binding, dump((binding.preprocess, columns)) if columns else None
        self._layout = ModelLayout(*receive(sent)) if sent else None
        self._layers = internals.all_layers(self._layout.model) if self._layout else []
        self.is_coarse = any("16" in layer.compute_dtype or layer.quantization_mode for layer in self._layers)

    @trying()
    def results(self, seed: int) -> Results:
        """What raises has no result. The run will meet that error itself, and report it in its own way."""
        results: Results = {}
        if self._rows:
            with suppress(Exception), seeded(seed), internals.as_global_generator(keras.random.SeedGenerator(seed)):
                preprocess, columns = load(self._rows)[0]
                part, *_ = replace(self._binding, preprocess=preprocess).preprocessed(columns)
                for name, values in part.preprocessed.items():
                    results[f"column {name!r} after `preprocess`"] = _sample(values)
        if layout := self._layout:
            with suppress(Exception), internals.as_global_generator(keras.random.SeedGenerator(seed)):
                for state in [*filter(is_seed, layout.model.variables), *layout.parts.seeds]:
                    state.assign(np.array([seed, 0]))
                seen = calm_step(layout, as_tensors(self._binding, layout.parts.example))
                for place, outputs in seen.outputs.items():
                    with suppress(Exception):  # a sparse tensor, say
                        samples = np.concatenate([_sample(as_array(each)) for each in outputs])
                        results[f"the output of layer {self._layers[place].name!r}"] = samples
                results[_LOSS] = _sample(np.mean(as_array(keras.ops.convert_to_tensor(seen.loss)), dtype=np.float64))
        return results


def _sample(values: Any) -> np.ndarray:
    """Some of the numbers in an array, or in a list of rows. A text counts by its digest."""
    if isinstance(values, str | bytes):
        return np.array([zlib.crc32(values.encode() if isinstance(values, str) else values) % 1000], np.float64)
    if isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.dtype.kind in "OSU"):
        rows = list(values.flat if isinstance(values, np.ndarray) else values)[:_SAMPLE]
        return np.concatenate([np.zeros(0), *map(_sample, rows)])
    flat = as_array(values).reshape(-1) if keras.ops.is_tensor(values) else np.ravel(values)
    if flat.dtype.kind in "OSUMmc":
        return np.zeros(0)
    chosen = np.random.RandomState(0).randint(len(flat), size=_SAMPLE) if len(flat) > _SAMPLE else slice(None)
    return np.nan_to_num(flat[chosen].astype(np.float64), posinf=0, neginf=0)


def _differ(this: np.ndarray, that: np.ndarray, tolerance: tuple[float, float]) -> bool:
    if this.shape != that.shape:
        return True
    relative, absolute = tolerance
    return bool(np.abs(this - that).max(initial=0) > relative * np.abs(this).max(initial=0) + absolute)


def _has_gpu() -> bool:
    return backends.load().gpus() > 0


def _circumstances(codes: list[OwnCode]) -> tuple[dict[str, int], dict[str, int], list[str]]:
    sources = {name: _source_digest(name) for code in codes for name in code.modules if name != "__main__"}
    variables = {name: _variable_digest(name) for code in codes for name in code.names if name.isupper()}
    return sources, variables, sorted({name for code in codes for name in code.unsent})


def _source_digest(module: str) -> int:
    """Zero if the module is not loaded, or has no source."""
    with suppress(Exception):
        loader: Any = sys.modules[module].__loader__
        return zlib.crc32(loader.get_source(module).encode())
    return 0


def _variable_digest(name: str) -> int:
    return zlib.crc32(f"={os.environ[name]}".encode(errors="replace")) if name in os.environ else 0
