"""Sums dense gradients over the workers a bucket at a time, so that they travel while the backward pass goes on.

Each worker owns a slice of every bucket. A bucket is *sent* to those owners. Later it is *stepped*: each owner waits
for its sum, makes a result of it, and sends that to all. The results are waited for at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from distkeras.arrays import slices
from distkeras.backends.common.engine import HUGE, Engine, Spec
from distkeras.backends.common.split.host import Exchange, Host
from distkeras.backends.protocols import Bucket, Collectives
from distkeras.model.layout import FlatLayout

SMALLEST = 2**18  # values in a bucket. A smaller one would cost more to hand over than it could save
SMALLEST_SLICE = 2**16  # values. With many workers, the count of messages would otherwise cost more than their bytes
_MOST = 32  # buckets, about


class Stage(NamedTuple):
    """What to do as soon as the gradients from place `after` on exist."""

    after: int
    sends: list[int]
    steps: list[int]


def cut(sizes: Sequence[int], workers: int) -> list[list[int]]:
    """The places of the variables in each bucket, in the order in which a backward pass completes the buckets.

    A large variable is a bucket by itself, so its gradient need not be copied next to others.
    """
    enough = max(SMALLEST, SMALLEST_SLICE * workers, sum(sizes) // _MOST)
    if sum(sizes) < 2 * enough:
        return [list(range(len(sizes)))]
    buckets, small = [], list[int]()
    for place in reversed(range(len(sizes))):
        if sizes[place] >= enough:
            buckets.append([place])
            continue
        small.insert(0, place)
        if sum(sizes[each] for each in small) >= enough:
            buckets.append(small)
            small = []
    return sorted(filter(None, [*buckets, small]), reverse=True)


def stages(sizes: Sequence[int], buckets: Sequence[Sequence[int]]) -> list[Stage]:
    """One order of sends and steps for all workers. It depends on the shapes alone.

    A step waits for its bucket, which would hold the backward pass up. So it is put where the bucket would have
    arrived if each gradient took the same time, and the whole exchange took as long as the backward pass.
    """
    travel = [len(sizes) * sum(sizes[place] for place in bucket) / (2 * sum(sizes) or 1) for bucket in buckets]
    found, arrivals, link_free_at = [], dict[int, float](), 0.0
    for now, place in enumerate(reversed(range(len(sizes)))):
        sends = [number for number, bucket in enumerate(buckets) if bucket[0] == place]
        for number in sends:
            arrivals[number] = link_free_at = max(link_free_at, now) + travel[number]
        steps = [number for number, arrival in arrivals.items() if arrival <= now or not place]
        for number in steps:
            link_free_at = max(link_free_at, now) + travel[number]
            del arrivals[number]
        if sends or steps:
            found.append(Stage(place, sends, steps))
    return found


class Buckets:
    """The buckets of some variables. `name` tells them from those of other optimizers."""

    def __init__(self, name: str, variables: Sequence[Any], workers: int, *, is_one: bool) -> None:
        whole = FlatLayout(variables)
        sizes = [span.stop - span.start for span in whole.spans]
        self.name, self.variables = name, whole.variables
        self.places = [list(range(len(sizes)))] if is_one else cut(sizes, workers)
        self.stages = stages(sizes, self.places)
        self.layouts = [FlatLayout([variables[place] for place in each], whole.dtype) for each in self.places]
        self.spans = [slices(layout.size, workers) for layout in self.layouts]  # of each bucket, each worker's

    def slice_spec(self, number: int) -> Spec:
        """A slice is padded to the longest, so that workers in a process can share one graph."""
        return (self.spans[number][0].stop,), self.layouts[number].dtype


class Pipeline:
    """Takes buckets through one step, inside a compiled function. Host calls that follow each other become one.

    `step` makes a bucket's slice of the result from its number and its slice of the sum. Without it, that sum is the
    result. `factor` multiplies the gradients, and the workers meet at `site` before they send anything.
    """

    def __init__(
        self,
        engine: Engine,
        host: Host,
        buckets: Buckets,
        site: str | None,
        factor: Any,
        step: Callable[[int, Any], Any] | None = None,
    ) -> None:
        self._engine, self._host, self._buckets = engine, host, buckets
        self._site, self._factor, self._step = site, factor, step
        self._due: list[tuple[Callable[..., None], list[Any]]] = []  # for the next host call
        self._stages_taken = 0

    def results(self, gradients: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Take the stages that are left, and yield each bucket's number and its flat result."""
        buckets, early = self._buckets, self._engine.early()
        for stage in buckets.stages[self._stages_taken : -1]:
            with early(gradients[stage.after :]):
                self.take_stage(gradients)
        if self._stages_taken < len(buckets.stages):
            self.take_stage(gradients)
        for number, layout in enumerate(buckets.layouts):
            [whole] = self._ask(partial(_whole, self._bucket(number)), [((layout.size,), layout.dtype)])
            yield number, whole
            if layout.size >= HUGE:  # TensorFlow frees the array of the old weights only after its next call
                self._ask(lambda _: [], [])

    def take_stage(self, gradients: Sequence[Any]) -> None:
        """Take the next stage. It needs only the gradients of the buckets that it sends."""
        buckets, stage = self._buckets, self._buckets.stages[self._stages_taken]
        self._stages_taken += 1
        for number in stage.sends:
            flat = self._engine.join(buckets.layouts[number], [gradients[place] for place in buckets.places[number]])
            self._due.append((partial(_send_gradient, self._bucket(number)), [times(flat, self._factor)]))
        for number in stage.steps:
            bucket = self._bucket(number)
            if self._step is None:
                self._due.append((partial(_pass_on, bucket), []))
            else:
                [total] = self._ask(partial(_own_sum, bucket), [buckets.slice_spec(number)])
                self._due.append((partial(_send_slice, bucket), [self._step(number, total)]))
        if self._stages_taken < len(buckets.stages):
            self._ask(lambda _: [], [])

    def _bucket(self, number: int) -> Bucket:
        return Bucket(self._buckets.name, number, self._buckets.layouts[number].size)

    def _ask(self, exchange: Exchange, results: Sequence[Spec]) -> list[Any]:
        due, site, self._due, self._site = self._due, self._site, [], None
        calls = [(call, len(tensors)) for call, tensors in due]

        def after_those_due(peers: Collectives, *arrays: np.ndarray) -> Sequence[np.ndarray]:
            rest = iter(arrays)
            for call, count in calls:
                call(peers, *islice(rest, count))
            return exchange(peers)

        sent = [tensor for _, tensors in due for tensor in tensors]
        return self._host.ask_on_device(site, after_those_due, sent, results)


def times(values: Any, factor: Any) -> Any:
    """None stands for a factor of 1."""
    return values if factor is None else values * ops.cast(factor, values.dtype)


def _send_gradient(bucket: Bucket, peers: Collectives, gradient: np.ndarray) -> None:
    peers.send_gradient(bucket, gradient)


def _own_sum(bucket: Bucket, peers: Collectives) -> list[np.ndarray]:
    return [peers.own_sum(bucket)]


def _send_slice(bucket: Bucket, peers: Collectives, own: np.ndarray) -> None:
    peers.send_slice(bucket, own)


def _pass_on(bucket: Bucket, peers: Collectives) -> None:
    peers.send_slice(bucket, peers.own_sum(bucket))


def _whole(bucket: Bucket, peers: Collectives) -> list[np.ndarray]:
    return [peers.whole(bucket)]
