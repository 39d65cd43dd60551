"""Keras callbacks on the driver, and what they do to the driver's copy of the model."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import numpy as np
from msgspec.structs import replace

from distkeras.model.inspection import is_from_keras
from distkeras.model.layout import ModelLayout
from distkeras.model.optimizers import learning_rates
from distkeras.protocol.snapshots import ModelState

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

    def __init__(self, layout: ModelLayout, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        self._layout, self._watched = layout, bool(callbacks)
        self._rates: list[float | None] | None = None
        self._agreed: ModelState | None = None

    def load(self, state: ModelState) -> None:
        self._layout.write(state)
        self.agree()

    def agree(self) -> None:
        if self._watched:
            self._agreed = self._layout.read()

    def new_rates(self) -> list[float | None] | None:
        before, self._rates = self._rates, learning_rates(self._layout.model.optimizer)
        return None if self._rates == before else self._rates

    def new_state(self) -> ModelState | None:
        """The model, if it has been changed, with just the changed part of the optimizer's state."""
        if self._agreed is None:
            return None
        before, now = self._agreed, self._layout.read()
        self._agreed = now
        optimizer = {k: v for k, v in now.optimizer.items() if not _same([v], [before.optimizer[k]])}
        unchanged = _same(*([s.trainable, s.moving, *s.counters] for s in (before, now)))
        return None if unchanged and not optimizer else replace(now, optimizer=optimizer)


def _same(these: Sequence[np.ndarray], those: Sequence[np.ndarray]) -> bool:
    return all(np.array_equal(this, that) for this, that in zip(these, those, strict=True))
