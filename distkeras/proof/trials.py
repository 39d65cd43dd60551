"""Takes a few whole steps on a few real rows: on the combined batch, and split over two workers in this process."""

from __future__ import annotations

import contextvars
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet

from distkeras import backends
from distkeras.arrays import aligned_copy
from distkeras.backends.common.factory import ModelReplicas
from distkeras.backends.protocols import Team
from distkeras.data.binding import Batch, Binding
from distkeras.data.loading.dataset import Chunk
from distkeras.errors import ModelError
from distkeras.model.inputs.codes import for_trial
from distkeras.model.inspection import overrides
from distkeras.model.layout import ModelLayout
from distkeras.model.step import Split
from distkeras.proof.batches import Batches
from distkeras.proof.probe import Findings, Notes, Probe, holding_still, sketch
from distkeras.protocol.snapshots import ModelState
from distkeras.replication.trial_step import is_identical
from distkeras.transport.collectives import Exchange
from distkeras.workers.collectives import StepCollectives
from distkeras.workers.shared_replica import ReplicaViews, SharedReplicas

_GAIN = 2.0**12
_LATER = 10**6  # steps that the optimizers skip after the first, to get past any warm-up
_MOST_STEPS = 12  # to wait for an optimizer that is applied only now and then


@dataclass(frozen=True)
class Start:
    """What a step begins with. Each way takes it from the combined batch's run, so that rounding cannot add up."""

    batch: Batch
    weights: np.ndarray
    moving: np.ndarray
    counters: list[np.ndarray]
    number: int


@dataclass(frozen=True)
class Taken:
    """One step, as one worker has taken it."""

    notes: Notes
    metrics: np.ndarray
    changes: dict[int, np.ndarray]  # a sketch of the change of each trainable weight
    before: dict[int, np.ndarray]  # the other variables in `ModelLayout.writable`, and the watched weights
    after: dict[int, np.ndarray]


class Trials:
    """Runs the combined batch at once. `whole` has its steps, and `noisy` the same from weights that are a little off.

    The difference between those two shows how much of a difference rounding can make in this model.

    The trainable weights at the places `still` are not stepped, so all workers share them, and they need no state.
    """

    def __init__(
        self,
        layout: ModelLayout,
        binding: Binding,
        batches: Batches,
        probe: Callable[[Collection[int], Findings], Probe],
        noise: float,
        still: Collection[int] = (),
    ) -> None:
        self._probe, self.still = partial(probe, still), still
        self._layout = ModelLayout(layout.model, holding_still(layout.parts, [layout.writable[at] for at in still]))
        self._binding, self.findings = replace(binding, by_shape=False), Findings()
        self.owners, self.rows = batches.owners, np.bincount(batches.owners).tolist()
        self.watched: set[int] = set()  # the trainable weights of which `Taken` has whole values
        self._starts: list[Start] = []
        self.whole: list[Taken] = []
        self.noisy: list[Taken] = []
        self.writes_still = False  # whether a step writes any of those after all, which makes the trials void
        self._run_whole(batches, noise)

    def split(self, split: Split) -> list[list[Taken]]:
        """Take the same steps in that way. Returns, for each step, what was seen on each part of the batch."""
        shared, mail = SharedReplicas(partial(self._replicas, self._binding, split)), [deque[Any]() for _ in self.rows]
        taken: list[dict[int, Taken]] = [{} for _ in self._starts]

        def work(rank: int) -> None:
            occupant, exchange = _Occupant(self.findings), _Pair(rank, mail)
            replica = ReplicaViews(shared, occupant, 1).split(Team(len(self.rows)))
            peers = StepCollectives(exchange)
            for start in self._starts:
                replica.set_weights(rank, start.weights)
                occupant.begin(replica, start)
                # The workers change parts at each step, which shows a step that keeps gradients for a later one.
                part, owners = (rank + start.number) % 2, (self.owners + start.number) % 2
                peers.begin(np.bincount(owners).tolist(), owners.copy)
                metrics, _ = replica.step([[array[owners == rank] for array in start.batch]], peers)
                weights = replica.weights()
                taken[start.number][part] = self._taken(occupant.notes, metrics, start, weights, replica)

        _in_turns([partial(work, rank) for rank in range(len(self.rows))], mail)
        return [[parts[0], parts[1]] for parts in taken]

    def _replicas(self, binding: Binding, split: Split | None, probe: Probe | None = None) -> ModelReplicas:
        probe = probe or self._probe(self.findings)
        parts = replace(probe.parts, split=split, example=for_trial(binding, probe.parts.example))
        return ModelReplicas(backends.load().engine, probe.model, parts, binding)

    def _run_whole(self, batches: Batches, noise: float) -> None:
        binding = replace(self._binding, rows=self._binding.rows and len(self.owners))
        probe = self._probe(self.findings)
        shared, sketches = SharedReplicas(partial(self._replicas, binding, None, probe)), probe.still_sketches()
        first = ModelLayout(probe.model, probe.parts).read(optimizer=False)
        is_eager = self._run_exact(shared, batches, first)
        has_changed = not all(map(is_identical, sketches, probe.still_sketches()))
        self.writes_still = has_changed or not self.findings.assigned.isdisjoint(self.still)
        if is_eager or backends.load().engine.branches_freely:  # such a model may count its steps in Python
            del probe, shared
            probe = self._probe(self.findings)
            shared = SharedReplicas(partial(self._replicas, binding, None, probe))
        random, occupant = np.random.default_rng(0), _Occupant(self.findings)
        probe.change_still(partial(_a_little_off, noise, np.random.default_rng(1)))
        twin = ReplicaViews(shared, occupant, 1).local()
        for start in self._starts:
            off = replace(start, weights=_a_little_off(noise, random, start.weights))
            self._take(twin, occupant, off, self.noisy)

    def _run_exact(self, shared: SharedReplicas, batches: Batches, first: ModelState) -> bool:
        """Fill `whole`, and note what each of its steps begins with. Returns whether they run eagerly."""
        replica = ReplicaViews(shared, occupant := _Occupant(self.findings), 1).local()
        weights, moving, counters = first.trainable, first.moving, first.counters
        self.rounding = 1e-4 * float(np.sqrt(np.square(weights).sum()))  # a smaller change is hardly stored
        for batch, gain in self._steps(batches.varied, batches.repeated):
            start = Start(batch, weights, moving, [*counters[:-1], np.array(gain, np.float32)], len(self._starts))
            stepped = self._take(replica, occupant, start, self.whole)
            self._starts.append(start)
            if gain == 1 and np.isfinite(stepped).all():
                weights, moving, counters = stepped, replica.moving(), replica.counters()
        return replica.is_eager

    def _take(self, replica: Any, occupant: _Occupant, start: Start, taken: list[Taken]) -> np.ndarray:
        """Take a step on the combined batch, and add it to `taken`. Returns the new weights."""
        occupant.begin(replica, start)
        replica.load_weights(start.weights)
        steps = replica.train(Chunk(start.batch, np.array([0, len(start.batch[0])], np.int32)))
        ended = replica.weights()
        backends.load().engine.await_told()
        self.watched |= self.findings.assigned
        taken.append(self._taken(occupant.notes, steps.metrics, start, ended, replica))
        return ended

    def _steps(self, varied: Batch, repeated: Batch) -> Iterator[tuple[Batch, float]]:
        """Yield the batch and the gain of each step."""
        yield varied, 1.0
        yield repeated, 1.0
        if overrides(self._layout.model, "train_step"):
            wanted = set(range(len(self._layout.optimizers)))
            for gain in (1.0, _GAIN):
                first = 0 if gain == 1 else len(self.whole)
                for _ in range(_MOST_STEPS):
                    if wanted <= {index for each in self.whole[first:] for index in each.notes.gradients}:
                        break
                    yield varied, gain

    def _taken(self, notes: Notes, metrics: np.ndarray, start: Start, weights: np.ndarray, replica: Any) -> Taken:
        layout, spans = self._layout, dict(enumerate(self._layout.trainable.spans))
        with np.errstate(all="ignore"):
            changes = {place: sketch(weights[span] - start.weights[span]) for place, span in spans.items()}

        def state(flat: np.ndarray, moving: np.ndarray, counters: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
            others = enumerate([*layout.moving.split(moving), *counters[:-1]], len(layout.trainable.spans))
            own = {place: flat[span] for place, span in spans.items() if place in self.watched}
            return {place: np.array(value) for place, value in (own | dict(others)).items()}

        before = state(start.weights, start.moving, start.counters)
        after = state(weights, replica.moving(), replica.counters())
        return Taken(notes, np.array(metrics[: layout.metrics.size]), changes, before, after)


def _a_little_off(noise: float, random: np.random.Generator, weights: np.ndarray) -> np.ndarray:
    off, factors = aligned_copy(weights), (1 + noise * random.uniform(-1, 1, 4099)).astype(weights.dtype)
    flat, whole = off.reshape(-1), off.size // len(factors) * len(factors)
    flat[:whole].reshape(-1, len(factors))[:] *= factors
    flat[whole:] *= factors[: len(flat) - whole]
    return off


class _Occupant:
    """Implements `shared_replica.Occupant` for one worker of a trial, and has the probes write to its notes."""

    def __init__(self, findings: Findings) -> None:
        self._findings, self.notes = findings, Notes()

    def begin(self, replica: Any, start: Start) -> None:
        if start.number == 1:
            replica.skip_steps(_LATER)
        replica.set_moving(start.moving)
        replica.set_counters(start.counters)
        self._findings.notes = self.notes = Notes()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        yield
        self._findings.notes = self.notes

    def spend(self, steps: float) -> None:
        pass

    def validates(self) -> None:
        pass


class _Pair(Exchange):
    """The collectives between two greenlets. `mail` has what waits for each."""

    def __init__(self, rank: int, mail: Sequence[deque[np.ndarray]]) -> None:
        super().__init__(rank, len(mail))
        self._mail = mail

    def connect(self, endpoints: Sequence[str], generation: int) -> None:
        pass

    def disconnect(self) -> None:
        pass

    def _all_to_all(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        other, parent = 1 - self.rank, getcurrent().parent
        self._mail[other].append(parts[other].copy())
        while parent is not None and not self._mail[self.rank]:
            parent.switch()
        arrived = self._mail[self.rank].popleft()
        return [parts[0], arrived] if other else [arrived, parts[1]]


def _in_turns(calls: Sequence[Any], mail: Sequence[deque[np.ndarray]]) -> None:
    """Run each call until it waits for mail, by turns. None is left waiting, whatever is raised."""
    workers = list(map(greenlet, calls))
    try:
        for worker in workers:
            worker.gr_context = contextvars.copy_context()
            worker.switch()
        while any(workers):
            ready = [worker for worker, waiting in zip(workers, mail, strict=True) if worker and waiting]
            if not ready:
                raise ModelError("One worker waits for an exchange that the other does not make.")
            ready[0].switch()
    finally:
        for worker in filter(None, workers):
            worker.throw()
