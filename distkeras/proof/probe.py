"""Watches the training steps of a spare copy of the model, and takes chance out of them."""

from __future__ import annotations

import math
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from distkeras import backends
from distkeras.backends.common.split.losses import Divisor, divisor_of, unreduced
from distkeras.backends.common.split.optimizers import in_pieces
from distkeras.model import gathering, internals
from distkeras.model.inspection import overrides, patched
from distkeras.model.keyed import KeyedLayer
from distkeras.model.layout import ModelLayout
from distkeras.model.step import StepParts
from distkeras.model.variables import as_view, assign, dtype_of
from distkeras.replication.clone import SentModel, receive

_SKETCH, _ROW_SKETCH = 2**13, 2**8  # values that are kept of a gradient, and of a row of a layer's output
_NUDGE = 0.05
_LIBRARIES = {"distkeras", "keras", "tensorflow", "jax", "torch"}


class Rows(NamedTuple):
    """A tensor whose first axis may be the batch's."""

    shape: tuple[int, ...]
    sketch: np.ndarray  # of each row


class Call(NamedTuple):
    """One of the calls that a step makes of a layer, or of its `add_loss`."""

    layer: int
    number: int


@dataclass
class Notes:
    """What one worker has seen in one step. Code in a loop leaves several notes under a key."""

    outputs: dict[Call, list[list[Rows]]] = field(default_factory=dict)
    losses: dict[int, list[Rows]] = field(default_factory=dict)  # of each compiled loss, before it reduces them
    added: dict[Call, list[float]] = field(default_factory=dict)
    gradients: dict[int, list[dict[int, Any]]] = field(default_factory=dict)  # by optimizer, then by variable


@dataclass
class Findings:
    """What the probes of a proof have found. Steps write to `notes`, which whoever runs them replaces."""

    notes: Notes = field(default_factory=Notes)
    assigned: set[int] = field(
        default_factory=set
    )  # variables that are written outside an optimizer, if only in a branch
    early: set[Call] = field(default_factory=set)  # calls of layers that come before any loss or optimizer
    lines: dict[int, str] = field(default_factory=dict)  # where the user's step applies each optimizer
    measures: bool = False  # see `Split`
    calls_all_gather: bool = False
    has_halves: bool = False  # whether anything that was watched has 16 bits
    has_layers_in_loss: bool = False  # whether `compute_loss` runs more of the network than look-ups


class Probe:
    """A copy of the model whose steps can be compared, whatever the size of their batches.

    The layers at the places `per_worker` run as in inference, as they differ between workers by definition. A variable
    that is all zeros gets small values, since it could hide what is multiplied by it. In a step of the user's own,
    `gain` multiplies the weights' gradients, to set off any clipping that the first steps would not. If it `widens`,
    layers in mixed precision compute in the type of their variables, since their rounding would hide a small mismatch.

    The weights at the places `still` have their gradients noted like any other, but the optimizer is not given them.
    """

    def __init__(
        self, sent: SentModel, per_worker: Collection[int], widens: bool, still: Collection[int], findings: Findings
    ) -> None:
        self.model, parts = receive(sent)
        self._engine, self._findings, self._per_worker = backends.load().engine, findings, per_worker
        self._layers, self._losses = internals.all_layers(self.model), internals.compiled_losses(self.model)
        for layer in filter(is_mixed, self._layers if widens else ()):
            layer.dtype_policy = layer.variable_dtype
        writable = ModelLayout(self.model, parts).writable
        for variable in writable:
            _nudge(variable)
        self._writable, self._places = writable, {id(variable): place for place, variable in enumerate(writable)}
        self._gain = keras.Variable("ones", shape=(), dtype="float32", trainable=False, autocast=False)
        parts = holding_still(parts, [writable[place] for place in still])
        self.parts = replace(parts, held=[*parts.held, self._gain], around=self._watching, auto_jit=False)
        if keras.config.backend() != "jax":  # which has no other way to compile
            self.model.jit_compile = False
        for optimizer, _ in parts.optimizers:
            vars(optimizer)["scale_loss"] = lambda loss: loss  # or half precision would overflow in the first steps
        self._calls: Counter[tuple[str, int]] = Counter()
        self._is_early, self._is_in_loss, self._is_applying = True, False, False

    def still_sketches(self) -> list[np.ndarray]:
        return [sketch(as_view(variable)) for variable in self.parts.still]

    def change_still(self, change: Callable[[np.ndarray], np.ndarray]) -> None:
        for variable in self.parts.still:
            assign(variable, self._engine.taken_over(change(as_view(variable))))

    @contextmanager
    def _watching(self) -> Iterator[None]:
        self._calls, self._is_early, model = Counter(), True, self.model
        with ExitStack() as stack:

            def wrap(thing: Any, name: str, wrapper: Callable[..., Any], *first: Any) -> None:
                stack.enter_context(patched(thing, name, partial(wrapper, getattr(thing, name), *first)))

            for place, layer in enumerate(self._layers):
                wrap(layer, "call", self._call, place)
                wrap(layer, "add_loss", self._add_loss, place)
            for index, (optimizer, known) in enumerate(self.parts.optimizers):
                wrap(optimizer, "apply", self._apply, index, known)
                wrap(optimizer, "stateless_apply", self._stateless_apply, index, known)
            wrap(model, "compute_loss", self._compute_loss)
            stack.enter_context(internals.intercepted_losses(model, self._loss))
            stack.enter_context(internals.noticing_assignments(self._writable, self._notice))
            stack.enter_context(gathering.gathering_with(partial(self._all_gather, gathering.current())))
            stack.enter_context(internals.eager_float8(model) if model.run_eagerly else ExitStack())
            yield

    def _next(self, kind: str, place: int) -> Call:
        self._calls[kind, place] += 1
        return Call(place, self._calls[kind, place] - 1)

    def _call(self, call: Callable[..., Any], place: int, /, *args: Any, **kwargs: Any) -> Any:
        layer, findings = self._layers[place], self._findings
        if place in self._per_worker and ("training" in kwargs or len(args) == 1):
            kwargs["training"] = False
        has_weights = bool(internals.own_weights(layer))
        findings.has_layers_in_loss |= (
            self._is_in_loss and has_weights and not isinstance(layer, keras.layers.Embedding | KeyedLayer)
        )
        if has_weights and overrides(self.model, "train_step") and internals.all_layers(layer) == [layer]:
            gain = ops.convert_to_tensor(self._gain)
            args, kwargs = keras.tree.map_structure(partial(_amplified, 1 / gain), (args, kwargs))
            result = keras.tree.map_structure(partial(_amplified, gain), call(*args, **kwargs))
        else:
            result = call(*args, **kwargs)
        key, tensors = self._next("call", place), [each for each in keras.tree.flatten(result) if _is_numeric(each)]
        if self._is_early:
            findings.early.add(key)
        shapes = [tuple(each.shape)[1:] if each.ndim else None for each in tensors]

        def note(notes: Notes, *arrays: np.ndarray) -> None:
            notes.outputs.setdefault(key, []).append(list(map(_rows, arrays, shapes)))

        self._peek(note, [self._shrunk(each, 1, _ROW_SKETCH) for each in tensors])
        return result

    def _add_loss(self, add: Callable[[Any], None], place: int, loss: Any) -> None:
        for term in keras.tree.flatten(loss):
            key = self._next("add_loss", place)
            self._peek(
                lambda notes, each, key=key: notes.added.setdefault(key, []).append(each.sum(dtype=float)), [term]
            )
        add(loss)

    def _compute_loss(self, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._is_early, self._is_in_loss = False, True
        try:
            return compute(*args, **kwargs)
        finally:
            self._is_in_loss = False

    def _loss(self, index: int, loss: Callable[..., Any], *arguments: Any) -> Any:
        self._findings.measures |= divisor_of(self._losses[index], arguments, "float32")[0] is Divisor.MEASURED
        values = unreduced(self._losses[index], *arguments)
        self._peek(lambda notes, array: notes.losses.setdefault(index, []).append(_rows(array)), [values])
        return loss(*arguments)

    def _all_gather(self, gather: Callable[[Any], Any], x: Any) -> Any:
        self._findings.calls_all_gather = True
        return gather(x)

    def _notice(self, variable: keras.Variable) -> None:
        if not self._is_applying:
            self._findings.assigned.add(self._places[id(variable)])

    def _apply(
        self, apply: Callable[..., Any], index: int, known: Any, grads: Any, trainable_variables: Any = None
    ) -> Any:
        grads, variables = list(grads), trainable_variables and list(trainable_variables)
        with self._applying(index, grads, variables or known):
            if self.parts.still and variables:  # `stateless_apply` names none, and has left those out
                grads, variables = _of(known, variables, grads), known
            return apply(grads, variables)

    def _stateless_apply(
        self,
        apply: Callable[..., Any],
        index: int,
        known: Any,
        optimizer_variables: Any,
        grads: Any,
        trainable_variables: Any,
    ) -> Any:
        if self._is_applying or not self.parts.still:
            with self._applying(index, grads, known):
                return apply(optimizer_variables, grads, trainable_variables)
        weights = self.model.trainable_weights
        with self._applying(index, grads, weights):
            own = (_of(known, weights, each) for each in (grads, trainable_variables))
            stepped, state = apply(optimizer_variables, *own)
        return _of(weights, [*weights, *known], [*trainable_variables, *stepped]), state

    @contextmanager
    def _applying(self, index: int, gradients: Sequence[Any], variables: Sequence[Any]) -> Iterator[None]:
        if self._is_applying:
            yield
            return
        self._findings.lines.setdefault(index, _users_line())
        pairs = zip(in_pieces(self._engine, gradients), variables, strict=True)
        given = {self._places.get(id(variable), -1): each for each, variable in pairs if each is not None}
        counts = {place: len(each) if isinstance(each, list) else 0 for place, each in given.items()}

        def note(notes: Notes, *arrays: np.ndarray) -> None:
            rest = iter(arrays)
            found = {
                place: [(np.array(next(rest)), np.array(next(rest), float)) for _ in range(count)] or sketch(next(rest))
                for place, count in counts.items()
            }
            notes.gradients.setdefault(index, []).append(found)

        small = [each if isinstance(each, list) else self._shrunk(each, 0, _SKETCH) for each in given.values()]
        self._peek(note, keras.tree.flatten(small))
        self._is_early, self._is_applying = False, True
        try:
            yield
        finally:
            self._is_applying = False

    def _shrunk(self, tensor: Any, kept: int, length: int) -> Any:
        """Fold all but the first `kept` axes of a large tensor, as `sketch` does, where a callback gets copies."""
        if keras.config.backend() != "jax" or (size := math.prod(tensor.shape[kept:])) <= length:
            return tensor
        self._findings.has_halves |= "float16" in dtype_of(tensor)
        flat = ops.reshape(ops.cast(tensor, keras.backend.result_type(tensor.dtype, "float32")), (-1, size))
        folds = ops.reshape(ops.pad(flat, [(0, 0), (0, -size % length)]), (flat.shape[0], -1, length))
        return ops.sum(folds, axis=1)

    def _peek(self, note: Callable[..., None], tensors: Sequence[Any]) -> None:
        if tensors:
            wide = [ops.cast(each, "float32") if "float16" in dtype_of(each) else each for each in tensors]
            findings = self._findings
            findings.has_halves |= any("float16" in dtype_of(each) for each in tensors)
            self._engine.peek(lambda *arrays: note(findings.notes, *map(np.asarray, arrays)), wide)


def holding_still(parts: StepParts, still: Sequence[keras.Variable]) -> StepParts:
    ids = set(map(id, still))
    optimizers = [(each, [one for one in known if id(one) not in ids]) for each, known in parts.optimizers]
    return replace(parts, optimizers=optimizers, still=list(still)) if still else parts


def _of(wanted: Sequence[Any], variables: Any, values: Sequence[Any]) -> list[Any]:
    """Of the values, which go with the variables, those of the `wanted` ones. The last for a variable counts."""
    found = dict(zip(map(id, variables), values, strict=True))
    return [found[id(each)] for each in wanted]


def is_mixed(layer: keras.Layer) -> bool:
    return layer.dtype_policy.name.startswith("mixed_") and not layer.quantization_mode


def sketch(values: np.ndarray, length: int = _SKETCH) -> np.ndarray:
    """Fold an array into at most `length` sums. That keeps what is linear, and any value can change it."""
    return _folded(values.reshape(1, -1), length)[0]


def _rows(array: np.ndarray, row_shape: tuple[Any, ...] | None = None) -> Rows:
    """`row_shape` is that from before the array was shrunk."""
    rows = len(array) if array.ndim else 1
    shape = array.shape if row_shape is None or None in row_shape else (*array.shape[:1], *row_shape)
    return Rows(shape, _folded(array.reshape(rows, array.size // max(rows, 1)), _ROW_SKETCH))


def _folded(rows: np.ndarray, length: int) -> np.ndarray:
    if rows.shape[1] <= length:
        return rows.astype(float)
    whole = rows.shape[1] // length * length
    with np.errstate(all="ignore"):
        sums = rows[:, :whole].reshape(len(rows), -1, length).sum(axis=1, dtype=float)
        sums[:, : rows.shape[1] - whole] += rows[:, whole:]
    return sums


def _amplified(gain: Any, tensor: Any) -> Any:
    """The same values, with `gain` times the gradient."""
    if not _is_numeric(tensor) or dtype_of(tensor) not in ("bfloat16", "float32", "float64"):
        return tensor
    still = ops.stop_gradient(tensor)
    result = still + ops.cast(gain, dtype_of(tensor)) * (tensor - still)
    internals.set_mask(result, internals.mask_of(tensor))
    return result


def _nudge(variable: Any) -> None:
    if "float" in dtype_of(variable) and not (zeros := as_view(variable)).any():
        values = _NUDGE * (0.5 + np.arange(min(zeros.size, 2**16)) * 0.618 % 1)
        assign(variable, np.resize(values.astype(zeros.dtype), zeros.shape))


def _is_numeric(thing: Any) -> bool:
    """Whether it is a plain tensor of real numbers."""
    is_plain = ops.is_tensor(thing) and not any(hasattr(thing, name) for name in ("ragged_rank", "dense_shape"))
    return (
        is_plain
        and not getattr(thing, "is_sparse", False)
        and any(kind in dtype_of(thing) for kind in ("int", "float"))
    )


def _users_line() -> str:
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in {*_LIBRARIES, "contextlib"}:
            name = Path(frame.f_code.co_filename).name
            return "" if name.startswith("__autograph") else f" (line {line} of {name})"
    return ""
