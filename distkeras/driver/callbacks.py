"""Keras callbacks on the driver, and what they do to the driver's copy of the model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import keras
from msgspec.structs import replace

from distkeras.driver.preparation import Prepared
from distkeras.driver.watch import Watch
from distkeras.errors import DistKerasError
from distkeras.model.inspection import is_from_keras
from distkeras.model.optimizers.traits import learning_rates
from distkeras.protocol.commands import Restore, SetHeld, SetRates
from distkeras.protocol.snapshots import ModelState
from distkeras.replication.trial_step import is_identical

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def wants_batches(callback: keras.callbacks.Callback) -> bool:
    """Whether a callback acts between epochs. Those that do make the driver fetch the model that often."""
    if is_from_keras(type(callback)):
        frequency = getattr(callback, "save_freq", None) or getattr(callback, "update_freq", None)
        if frequency == "epoch" or isinstance(callback, keras.callbacks.TerminateOnNaN):
            return False  # workers check the loss of every step themselves
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(keras.callbacks.Callback, hook)
        for hook in _BATCH_HOOKS
    )


class Mirror:
    """The driver's copy of the model. Tells what callbacks have changed since the workers last agreed with it."""

    def __init__(self, prepared: Prepared, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        self._layout, self._watch = prepared.layout, Watch(prepared) if callbacks else None
        self._rates: list[float | None] | None = None
        self._agreed: ModelState | None = None
        self._first_held = len(self._layout.counters)

    def load(self, state: ModelState) -> None:
        self._layout.write(state)
        self.agree()

    def agree(self) -> None:
        if self._watch:
            self._agreed = self._layout.read()

    def unfollowable(self, *, ended: bool = False) -> str | None:
        """What to say of an assignment that cannot reach the workers, if there has been one."""
        return self._watch.complaint(ended) if self._watch else None

    def changes(self) -> Iterator[SetRates | SetHeld | Restore]:
        """A `Restore` has just the changed part of the optimizers' state."""
        if complaint := self.unfollowable():
            raise DistKerasError(complaint)
        rates, self._rates = self._rates, learning_rates(*self._layout.optimizers)
        if self._rates != rates:
            yield SetRates(self._rates)
        if self._agreed is None:
            return
        before, now, first = self._agreed, self._layout.read(), self._first_held
        self._agreed = now
        pairs = enumerate(zip(before.counters[first:], now.counters[first:], strict=True))
        if held := {place: value for place, (old, value) in pairs if not is_identical(old, value)}:
            yield SetHeld(held)
        optimizer = {k: v for k, v in now.optimizer.items() if not is_identical(v, before.optimizer[k])}
        if optimizer or not all(
            map(is_identical, *([s.trainable, s.moving, *s.counters[:first]] for s in (before, now)))
        ):
            yield Restore(replace(now, optimizer=optimizer))
