"""Logs a run to MLflow, if the user has switched its autologging on or given its callback.

MLflow's own autologging wraps `fit`, which no trainer calls.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import keras

from distkeras.driver.spec import RunResult, RunSpec


def tracked(run: Callable[[RunSpec], RunResult], spec: RunSpec, settings: Mapping[str, Any]) -> RunResult:
    """Call `run`, with logging if MLflow is in use. `settings` are logged as parameters, so they hold no secret."""
    if "mlflow" not in sys.modules:
        return run(spec)
    import mlflow
    from mlflow.keras import MlflowCallback

    given = [callback for callback in spec.callbacks if isinstance(callback, MlflowCallback)]
    if (options := _autologging()) is None and not given:
        return run(spec)
    options = options or {}
    every = given[0].log_every_n_steps if given else options.get("log_every_n_steps")
    added: list[keras.callbacks.Callback] = [_Steps(every)] if every else []
    if not given:
        added.append(MlflowCallback(options.get("log_every_epoch", True), every))
    steps = spec.callback_steps and min(spec.callback_steps, every or sys.maxsize)
    spec = replace(spec, callbacks=(*spec.callbacks, *added), callback_steps=steps)
    with _own_run(options.get("extra_tags")):
        mlflow.log_params(dict(settings))
        result = run(spec)
        if options.get("log_models", True) and not spec.is_compared:  # a comparison keeps no model
            _log_model(result.model, options)
    return result


def _autologging() -> dict[str, Any] | None:
    """The options of autologging, if it is on. `mlflow.autolog()` may reach Keras through either flavor."""
    from mlflow.utils.autologging_utils import AUTOLOGGING_INTEGRATIONS, autologging_is_disabled

    flavors = [name for name in ("keras", "tensorflow") if not autologging_is_disabled(name)]
    return dict(AUTOLOGGING_INTEGRATIONS[flavors[0]]) if flavors else None


@contextmanager
def _own_run(tags: dict[str, Any] | None) -> Iterator[None]:
    """Use the active MLflow run, unless an earlier training has used it: MLflow lets no parameter change."""
    import mlflow

    active = mlflow.active_run()
    is_free = active is not None and "trainer" not in mlflow.get_run(active.info.run_id).data.params
    with nullcontext() if is_free else mlflow.start_run(nested=active is not None, tags=tags):
        try:
            yield
        finally:
            mlflow.flush_async_logging()


def _log_model(model: keras.Model, options: Mapping[str, Any]) -> None:
    import mlflow.keras
    from mlflow.keras.utils import get_model_signature

    passed_on = ("registered_model_name", "save_exported_model", "save_model_kwargs")
    arguments = {name: options[name] for name in passed_on if options.get(name)}
    with suppress(Exception):  # MLflow knows only a model with one input
        if options.get("log_model_signatures", True):
            arguments["signature"] = get_model_signature(model)
    try:
        mlflow.keras.log_model(model, "model", **arguments)
    except Exception as error:  # the trained model is worth more than its record
        warnings.warn(f"MLflow could not log the model, which is returned all the same: {error}", stacklevel=2)


class _Steps(keras.callbacks.Callback):
    """Logs every so many steps, in place of the batch hook of MLflow's callback.

    That hook waits for an exact count of steps, which windows and `callback_steps` may skip.
    """

    def __init__(self, every: int) -> None:
        super().__init__()
        self._every, self._logged, self._before = every, 0, 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._before = epoch * self.params["steps"]

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        import mlflow

        step = self._before + batch + 1
        if step // self._every > self._logged // self._every:
            self._logged = step
            mlflow.log_metrics({name: value for name, value in logs.items() if isinstance(value, float)}, step)
