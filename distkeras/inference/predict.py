"""From Arrow columns to a model's outputs. Spark's tasks and a process without Spark run this same code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distkeras import backends
from distkeras.arrays import aligned_copy
from distkeras.backends.protocols import Outputs
from distkeras.data import invalid_rows
from distkeras.data.binding import Batch, Binding, taken
from distkeras.data.columns import ragged
from distkeras.data.columns.ragged import Packed, Values
from distkeras.data.columns.shapes import Ranges, extent, length_ranges
from distkeras.data.options import listed
from distkeras.data.partitioning import derive_seed
from distkeras.errors import DataError
from distkeras.inference.absent import ForPrediction, reporting_fatal_errors
from distkeras.inference.outputs import OutputNames, columns_for
from distkeras.inference.padding import OutputPadding
from distkeras.seeding import seeded

if TYPE_CHECKING:
    from distkeras.model.inputs.matching import Match
    from distkeras.model.inputs.signature import Signature

T = TypeVar("T")
_REMEMBERED = 256  # a server may see any number of shapes
_LARGEST_EXACT = 2**24  # integer in a float32


@dataclass(frozen=True)
class Request:
    """What to compute."""

    signature: Signature
    output_col: OutputNames
    layer: str | None  # whose output is recorded while the model runs
    training_cols: tuple[str, ...]
    batch_size: int
    skip_invalid: bool

    def for_table(self, has_column: Callable[[str], bool], missing: Callable[[str], Exception]) -> Request:
        """Settle which of a table's columns are read. `missing` makes the error for one that the table lacks."""
        from distkeras.model.inputs.signature import input_names

        signature = self.signature
        if signature.preprocess is None:
            return replace(self, signature=signature.for_table(has_column))
        if signature.is_raw:
            given = listed(signature.preprocess_cols)
            absent = {name: str(missing(name)) for name in given if not has_column(name)}
            if absent.keys() >= set(given):
                raise missing(given[0])
            signature = replace(signature, preprocess_cols=[name for name in given if name not in absent])
        else:
            features = signature.for_table(has_column).columns
            labels = [name for name in self.training_cols if name not in features]
            absent = {name: f"Column {name!r} is a label or a weight, which a prediction lacks." for name in labels}
        fed = {*listed(signature.features_col), *input_names(signature.model)}
        function = ForPrediction(self.signature.preprocess, absent, absent.keys() & self.training_cols, fed)  # type: ignore[arg-type]
        return replace(self, signature=replace(signature, preprocess=function).for_table(has_column))


@dataclass(frozen=True)
class Scored:
    """The outputs for some rows, in batches."""

    rows: np.ndarray  # the numbers of those that were not skipped, in the order of the batches
    counts: list[int]  # the rows in each batch
    parts: dict[str, list[np.ndarray]]  # by the new column: each batch's output


class Networks:
    """Computes the models' outputs, with a function that is compiled once for each kind of batch."""

    def __init__(self, models: Sequence[Any], layer: str | None) -> None:
        import keras

        from distkeras.model.internals import all_layers
        from distkeras.model.variables import distinct, is_seed
        from distkeras.replication.closures import generators_of

        self.models, self._layer = models, layer
        self._generator = keras.random.SeedGenerator()  # for what draws without a seed
        own = [variable for model in models for variable in model.variables if is_seed(variable)]
        held = [each.state for model in models for each in generators_of(all_layers(model))]
        self._seeds = distinct([*own, *held, self._generator.state])
        self._compiled: dict[Any, Callable[[Batch], Outputs] | None] = {}

    def __call__(self, binding: Binding, batch: Batch) -> Outputs:
        from distkeras.model.internals import as_global_generator

        with as_global_generator(self._generator):
            *first, last = binding.ever_more_fixed(batch, len(batch[0]))
            for candidate in first:
                if compiled := remembered(self._compiled, _key(candidate), partial(self._attempted, candidate)):
                    return compiled(batch)
            self._compiled[_key(last)] = compiled = self._compiled.get(_key(last)) or self._compile(last)
            return compiled(batch)

    def _attempted(self, binding: Binding) -> Callable[[Batch], Outputs] | None:
        try:
            return self._compile(binding)
        except Exception:  # the user's code may compile only for known lengths
            return None

    def _compile(self, binding: Binding) -> Callable[[Batch], Outputs]:
        from distkeras.backends.common.predict import Forward

        return Forward(backends.load().engine, self.models, binding, self._layer, self._seeds)

    @contextmanager
    def drawing_from(self, seed: int) -> Iterator[None]:
        """Inside, what the models and `preprocess` draw depends on `seed` alone."""
        before = [np.array(variable.numpy()) for variable in self._seeds]
        kept: Sequence[Any] = ()
        try:
            for index, variable in enumerate(self._seeds):
                variable.assign(np.array([derive_seed(seed, index), 0]))
            with seeded(seed), backends.load().engine.own_draws(seed) as kept:
                yield
        finally:
            if kept:
                self._compiled.clear()
            for variable, value in zip(self._seeds, before, strict=True):
                variable.assign(value)

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Inside, the first model may be called, and is left as it was. So are the generators."""
        from distkeras.model.inputs.codes import trying

        with trying(), self.drawing_from(0), backends.load().engine.forgetting(self.models[0].weights):
            yield


class Scoring:
    """Reads columns as their first rows suggest, and gives them to the models.

    If it `forgets`, rows that fail are not held to what the rows of an earlier call have suggested.
    """

    def __init__(self, networks: Networks, request: Request, *, forgets: bool = False) -> None:
        from distkeras.model.internals import input_structure

        self._networks, self._request, self._forgets = networks, request, forgets
        self.signature = replace(request.signature, model=networks.models[0])
        self._is_declared = input_structure(networks.models[0]) is not None
        self._matches: dict[Any, Match | None] = {}

    def __call__(self, arrays: Sequence[pa.Array]) -> Scored:
        with reporting_fatal_errors():
            key = tuple(map(self._traits, arrays))
            if len(arrays[0]) and (known := self._matches.get(key)):
                return self._with_known(key, known, arrays)
            return self._scored(self._match_anew(key, arrays), arrays)

    def _with_known(self, key: Any, known: Match, arrays: Sequence[pa.Array]) -> Scored:
        try:
            scored = self._scored(known, arrays)
        except DataError:
            if not self._forgets:
                raise
            return self._scored(self._match_anew(key, arrays), arrays)
        if not self._forgets or len(scored.rows) == len(arrays[0]):
            return scored
        found = self._match_anew(key, arrays)
        is_same = not found or (found.binding.feeds, found.readers) == (known.binding.feeds, known.readers)
        return scored if is_same else self._scored(found, arrays)

    def _traits(self, array: pa.Array) -> Any:
        """Columns that are alike in these can be read in the same way."""
        if self.signature.is_raw:
            return None
        has_ids = not self._is_declared and pa.types.is_integer(array.type) and _largest(array) > _LARGEST_EXACT
        return array.type, extent(length_ranges(array)), has_ids

    def _match_anew(self, key: Any, arrays: Sequence[pa.Array]) -> Match | None:
        """None if there is no row to score."""
        from distkeras.model.inputs.formats import NoUsableRow
        from distkeras.model.inputs.matching import match

        if not (rows := len(arrays[0])):
            return None
        signature, skip, as_ragged = self.signature, self._request.skip_invalid, backends.load().engine.as_ragged

        def matched(columns: Sequence[pa.Array]) -> Match:
            with self._networks.trying():
                return match(signature, signature.model, {"input": _Arrays(columns)}, skip, rows, as_ragged)

        try:
            found = None
            if rows == 1 and signature.is_indirect:  # see `_bind`
                with suppress(DataError):
                    found = matched([array.take([0, 0]) for array in arrays])
            found = found or matched(arrays)
        except NoUsableRow:
            if skip:
                return None
            raise
        self._matches.pop(key, None)
        # Its other parts would keep these rows in memory.
        return remembered(self._matches, key, lambda: replace(found, example=[], first_rows={}, varied=None))

    def _scored(self, matched: Match | None, arrays: Sequence[pa.Array]) -> Scored:
        if matched is None:
            return Scored(np.zeros(0, int), [], {})
        binding, (columns, good) = matched.binding, self._read(matched, arrays)
        names: list[str] = []

        def outputs_of(batch: Batch) -> list[np.ndarray]:
            outputs = self._networks(binding, batch)
            chosen = columns_for(self._request.output_col, outputs)
            names[:] = chosen.values()
            return [outputs[name] for name in chosen]

        done, results, padding = [], [], OutputPadding(columns, binding, outputs_of)
        for rows in self._groups(binding, columns):
            rows, batch = self._bound(binding, columns, rows)
            if len(rows):
                for some, outputs in padding.removed(rows, outputs_of(batch)):
                    done.append(some)
                    results.append(outputs)
        parts = dict(zip(names, map(list, zip(*results, strict=True)), strict=True))
        return Scored(np.flatnonzero(good)[np.concatenate([np.zeros(0, int), *done])], list(map(len, done)), parts)

    def _read(self, matched: Match, arrays: Sequence[pa.Array]) -> tuple[dict[str, Values], np.ndarray]:
        reader = matched.readers["input"]
        if not self.signature.is_raw:
            return reader.read(arrays)
        return dict(zip(reader.formats, map(_raw, arrays), strict=True)), np.ones(len(arrays[0]), bool)

    def _groups(self, binding: Binding, columns: dict[str, Values]) -> Iterator[np.ndarray]:
        """Batches of rows that have the same shapes, so that only the columns of `pad_values` are padded."""
        size = self._request.batch_size
        for group in ragged.alike(columns, binding.pad_values):
            yield from (group[i : i + size] for i in range(0, len(group), size))

    def _bound(self, binding: Binding, columns: dict[str, Values], rows: np.ndarray) -> tuple[np.ndarray, Batch]:
        """The rows that are not skipped, and their batch."""
        try:
            return rows, _bind(binding, columns, rows)
        except DataError:
            if not self._request.skip_invalid:
                raise
            everyone = np.ones(len(rows), bool)
            _, kept = invalid_rows.without_invalid_rows(binding, taken(columns, rows), everyone, len(rows))
            if kept.all():
                raise
        return rows[kept], _bind(binding, columns, rows[kept]) if kept.any() else []


@dataclass(frozen=True)
class _Arrays:
    """Columns as the `Table` that `match` takes."""

    arrays: Sequence[pa.Array]

    def head(self, rows: int) -> list[pa.Array]:
        return [array[:rows] for array in self.arrays]

    def length_ranges(self, columns: Sequence[int]) -> list[Ranges]:
        return [length_ranges(self.arrays[index]) for index in columns]


def remembered(memory: dict[Any, T], key: Any, make: Callable[[], T]) -> T:
    """What `make` has given for that key. Only the latest few are kept."""
    memory[key] = value = memory.pop(key) if key in memory else make()
    if len(memory) > _REMEMBERED:
        del memory[next(iter(memory))]
    return value


def _bind(binding: Binding, columns: dict[str, Values], rows: np.ndarray) -> Batch:
    any_row = "a row of the input data"
    try:
        return invalid_rows.bound(binding, {name: _taken(values, rows) for name, values in columns.items()}, any_row)
    except Exception:
        if len(rows) > 1 or not binding.transforms:
            raise
    # A `squeeze` in the user's function trips over a batch of one.
    return [array[:1] for array in invalid_rows.bound(binding, taken(columns, rows.repeat(2)), any_row)]


def _key(binding: Binding) -> Any:
    return binding.feeds, binding.rows, repr(binding.x)


def _largest(integers: pa.Array) -> int:
    return max(abs(each or 0) for each in pc.min_max(integers).as_py().values())


def _raw(column: pa.Array) -> Packed:
    """Like `pack_raw`. A plain column stays in Arrow until its batch is made, since no worker has to store it."""
    if pa.types.is_nested(column.type) or (pa.types.is_integer(column.type) and column.null_count):
        return ragged.pack_raw(column)

    def expand(rows: Packed) -> np.ndarray:
        return (column if rows.items is numbers else column.take(rows.items)).to_numpy(
            zero_copy_only=False, writable=True
        )

    numbers = np.arange(len(column))
    return Packed(numbers, np.ones(len(column), np.int64), expand)


def _taken(values: Values, rows: np.ndarray) -> Values:
    """Take the ascending `rows`, aligned so that a backend can read them without a second copy."""
    if isinstance(values, Packed) and len(rows) == len(values):
        return values
    if isinstance(values, np.ndarray) and rows[-1] - rows[0] == len(rows) - 1:
        return aligned_copy(values[rows[0] : rows[-1] + 1])
    return values[rows]
