"""Values of the combined batch in the middle of a step, with their gradients: rows, sums and BatchNormalization."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from distkeras.backends.common.engine import Engine, Spec
from distkeras.backends.common.split.host import Host
from distkeras.backends.protocols import Collectives
from distkeras.model import internals
from distkeras.model.variables import dtype_of


@dataclass
class Gatherer:
    """The workers together minimise the sum of their losses, each times its fraction of the rows.

    If the gradients are multiplied by that fraction only after the backward pass, then one that flows to another
    worker must be converted from this worker's fraction to that one's.
    """

    engine: Engine
    host: Host
    scales_after: bool
    stand_ins: int  # the rows that a worker steps on if it has none
    combined: int | None = None  # the rows of the combined batch, if they are known when the step is traced

    def rows(self, structure: Any, *, alike: bool = False) -> Any:
        """Every tensor in the structure for the combined batch, with its mask. Scalars stay as they are.

        If all workers go on `alike`, each knows the whole gradient, and the backward pass needs no exchange.
        """
        leaves = keras.tree.flatten(structure)
        own = {id(each): each for each in (*leaves, *map(internals.mask_of, filter(_has_rows, leaves)))}
        own = {key: each for key, each in own.items() if _has_rows(each)}
        if not own:
            return structure
        sent = list(map(widened, own.values()))
        specs = [((self.combined, *each.shape[1:]), dtype_of(each)) for each in sent]
        arrived = self.host.ask(f"gather {len(sent)}", lambda peers, *arrays: peers.gather(arrays), sent, specs)
        whole = {}
        for (key, tensor), wide, value in zip(own.items(), sent, arrived, strict=True):
            if "float" in dtype_of(wide):
                backward = partial(self._own_gradient, host_spec(wide), alike)
                value = ops.cast(self.engine.with_gradient(wide, value, backward), dtype_of(tensor))
            whole[key] = value
        for leaf in filter(_has_rows, leaves):
            internals.set_mask(whole[id(leaf)], whole.get(id(internals.mask_of(leaf))))
        return keras.tree.pack_sequence_as(structure, [whole.get(id(leaf), leaf) for leaf in leaves])

    def for_metric(self, structure: Any) -> Any:
        """Like `rows`, with the mean over the workers of each scalar, such as a loss."""

        def mean(each: Any) -> Any:
            is_scalar = ops.is_tensor(each) and not each.ndim and "float" in dtype_of(each)
            return ops.cast(self._merged("mean", widened(each)), dtype_of(each)) if is_scalar else each

        return keras.tree.map_structure(mean, self.rows(structure, alike=True))

    def total(self, values: Any) -> Any:
        """The sum over the workers. Every worker's loss depends on that sum, so all their gradients flow back."""
        return self.engine.with_gradient(values, self._merged("sum", values), self._total_gradient)

    def moments(self, inputs: Any, mask: Any, axes: list[int]) -> tuple[Any, Any]:
        """A BatchNormalization's mean and variance, over the rows of all workers."""
        counted = ops.ones_like(inputs) if mask is None else ops.cast(mask[..., None], inputs.dtype) + 0 * inputs

        def own_sum(values: Any) -> Any:
            return ops.sum(values * ops.stop_gradient(counted), axes, keepdims=True)

        sums, counts = ops.unstack(self.total(ops.stack([own_sum(inputs), own_sum(1.0)])), 2)
        counts = ops.maximum(ops.stop_gradient(counts), 1)
        mean = sums / counts
        variance = self.total(own_sum(ops.square(inputs - ops.stop_gradient(mean)))) / counts
        return ops.squeeze(mean, axes), ops.squeeze(variance, axes)

    def _merged(self, how: Any, values: Any, change: Callable[[Collectives], float] = lambda _: 1.0) -> Any:
        def merge(peers: Collectives, array: np.ndarray) -> list[np.ndarray]:
            factor = change(peers)
            merged = peers.merge(how, (array * factor).astype(array.dtype).reshape(-1))
            return [_over(merged, factor).reshape(array.shape)]

        return self.host.ask(how, merge, [values], [(tuple(values.shape), dtype_of(values))])[0]

    def _total_gradient(self, upstream: Any) -> Any:
        return self.engine.with_gradient(upstream, self._merged("sum", upstream, self._to_come), self._total_gradient)

    def _own_gradient(self, spec: Spec, alike: bool, upstream: Any) -> Any:
        def taken(peers: Collectives, array: np.ndarray) -> Sequence[np.ndarray]:
            return [self._or_stand_ins(_over(peers.own_rows(array), fraction_of(peers)))]

        def summed(peers: Collectives, array: np.ndarray) -> Sequence[np.ndarray]:
            factor = self._to_come(peers)
            return [self._or_stand_ins(_over(peers.scatter((array * factor).astype(array.dtype)), factor))]

        return self.host.ask(None if alike else "scatter", taken if alike else summed, [upstream], [spec])[0]

    def _or_stand_ins(self, gradient: np.ndarray) -> np.ndarray:
        return gradient if len(gradient) else np.zeros((self.stand_ins, *gradient.shape[1:]), gradient.dtype)

    def _to_come(self, peers: Collectives) -> float:
        """What this worker's gradients are yet to be multiplied by."""
        return fraction_of(peers) if self.scales_after else 1.0


def fraction_of(peers: Collectives) -> float:
    """This worker's part of the step's rows."""
    return peers.rows[peers.rank] / sum(peers.rows)


def _over(array: np.ndarray, divisor: float) -> np.ndarray:
    return (array / divisor).astype(array.dtype) if divisor else np.zeros_like(array)


def _has_rows(thing: Any) -> bool:
    return ops.is_tensor(thing) and bool(thing.ndim)


def widened(tensor: Any) -> Any:
    """A tensor as it goes to the host. NumPy has no bfloat16, and adds float16 up too coarsely."""
    dtype = host_spec(tensor)[1]
    return tensor if dtype == dtype_of(tensor) else ops.cast(tensor, dtype)


def host_spec(tensor: Any) -> Spec:
    """Its shape and type once it is `widened`."""
    return tuple(tensor.shape), "float32" if dtype_of(tensor) in ("float16", "bfloat16") else dtype_of(tensor)
