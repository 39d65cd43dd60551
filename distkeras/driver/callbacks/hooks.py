"""Calls the hooks of a run's callbacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import keras

from distkeras.driver.callbacks.access import Access
from distkeras.driver.callbacks.mirror import Mirror
from distkeras.driver.planning import Prepared
from distkeras.driver.spec import RunSpec
from distkeras.model.inspection import is_from_keras

Logs = dict[str, Any]
_BATCH_HOOKS = {  # each with the older name that it calls, if any
    "on_train_batch_begin": ["on_batch_begin"],
    "on_train_batch_end": ["on_batch_end"],
    "on_test_batch_begin": [],
    "on_test_batch_end": [],
}


class Hooks:
    """Batch hooks go only to the callbacks that act on them, and never to another thread as Keras may send them."""

    def __init__(self, spec: RunSpec, prepared: Prepared, mirror: Mirror) -> None:
        self._access = Access(spec.model, prepared, mirror) if spec.callbacks else None
        self._of_batches = {
            name: [getattr(callback, name) for callback in spec.callbacks if acts_on(callback, [name, *older])]
            for name, older in _BATCH_HOOKS.items()
        }
        self.has_batch_hooks = bool(self._of_batches["on_train_batch_begin"] or self._of_batches["on_train_batch_end"])
        self._logs = _EpochLogs()
        with self._access.in_hook() if self._access else nullcontext():
            self._all = keras.callbacks.CallbackList(
                [self._logs, *spec.callbacks],
                add_history=True,
                model=prepared.layout.model,
                verbose=0,
                epochs=spec.epochs,
                steps=prepared.plan.assignment.epoch_steps,
            )

    def call(self, hook: str, *arguments: Any) -> None:
        """Call a hook such as "on_epoch_begin" of every callback."""
        self._run([getattr(self._all, hook)], *arguments)

    def call_batch(self, hook: str, batch: int, logs: Callable[[], Logs] = dict) -> None:
        """Call a batch hook. `logs` take longer to work out than a small step, so they are made only if needed."""
        if hooks := self._of_batches[hook]:
            self._run(hooks, batch, logs=dict(sorted(logs().items())))

    def logged(self) -> Logs:
        """What callbacks have added to the logs of the last `on_epoch_end`, or changed in them."""
        given = self._logs.given
        return {
            name: value for name, value in self._logs.shared.items() if name not in given or value is not given[name]
        }

    def close(self) -> None:
        if self._access:
            self._access.close()

    def _run(self, hooks: Sequence[Callable[..., Any]], *arguments: Any, **keywords: Any) -> None:
        with self._access.in_hook() if self._access else nullcontext():
            for hook in hooks:
                hook(*arguments, **keywords)


class _EpochLogs(keras.callbacks.Callback):
    """Keras gives the callbacks a copy of an epoch's logs, which they share. This one comes first, and keeps it."""

    def __init__(self) -> None:
        super().__init__()
        self.shared: Logs = {}
        self.given: Logs = {}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.shared, self.given = logs, dict(logs)


def acts_on(callback: keras.callbacks.Callback, names: Sequence[str]) -> bool:
    """Whether a callback does anything in one of these batch hooks that is worth stopping the workers for."""
    hooks = [getattr(callback, name) for name in names]
    own = [
        hook
        for name, hook in zip(names, hooks, strict=True)
        if getattr(hook, "__func__", None) is not getattr(keras.callbacks.Callback, name)
        and not (getattr(hook, "__module__", None) or "").startswith("mlflow.")  # see `driver.mlflow`
    ]
    if not all(map(is_from_keras, own)):
        return True
    frequency = getattr(callback, "save_freq", None) or getattr(callback, "update_freq", None)
    is_needless = frequency == "epoch" or isinstance(callback, keras.callbacks.TerminateOnNaN)  # workers check the loss
    return bool(own) and not is_needless
