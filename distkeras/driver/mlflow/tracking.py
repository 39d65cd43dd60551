"""Decides whether a run is logged, and what of it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras

from distkeras.driver.mlflow.callbacks import EpochLogger, StepLogger
from distkeras.driver.spec import RunResult, RunSpec
from distkeras.history.history import COLLAPSE, INTERVENTION, History

if TYPE_CHECKING:
    from distkeras.driver.mlflow.logbook import Logbook

Options = Mapping[str, Any]
Save = Callable[[Any, Path, Options], None]  # writes a model, or a list of them, as an MLflow model
_members: ContextVar[list[tuple[keras.Model, Save]] | None] = ContextVar("members", default=None)


def tracked(
    run: Callable[[RunSpec], RunResult], spec: RunSpec, settings: Mapping[str, Any], save: Save, history: History
) -> RunResult:
    """Call `run`, with logging if MLflow is in use. `settings` are logged as parameters, so they hold no secret."""
    if (options := _options(spec.callbacks)) is None:
        return run(spec)
    with _logbook(options) as logbook:
        logbook.params(settings)
        callbacks = [each for each in spec.callbacks if not _is_mlflows(type(each))]
        if not any(map(_derives_from_mlflows, callbacks)):  # the user's subclass logs as it sees fit
            callbacks.append(EpochLogger(logbook, options.get("log_every_epoch", True)))
        if every := options.get("log_every_n_steps"):
            callbacks.append(StepLogger(logbook, every))
        steps = spec.callback_steps and min(spec.callback_steps, every or sys.maxsize)
        try:
            result = run(replace(spec, callbacks=tuple(callbacks), callback_steps=steps))
        finally:
            if "staleness_control" in settings:
                _log_control(logbook, history)
        if options.get("log_models", True) and not spec.is_compared:  # a comparison keeps no model
            if (members := _members.get()) is not None:
                members.append((result.model, save))
            name = options.get("registered_model_name") if members is None else None
            logbook.model(lambda path: save(result.model, path, options), name)
    return result


@contextmanager
def tracked_ensemble(callbacks: Sequence[keras.callbacks.Callback], settings: Mapping[str, Any]) -> Iterator[None]:
    """The runs inside are nested in one more, which gets their models together. Only that model is registered."""
    if (options := _options(callbacks)) is None:
        yield
        return
    members: list[tuple[keras.Model, Save]] = []
    with _logbook(options) as logbook:
        logbook.params(settings)
        logbook.settle()  # a member looks at the parameters to see that the run is taken
        token = _members.set(members)
        try:
            yield
        finally:
            _members.reset(token)
        if members:
            models, save = [model for model, _ in members], members[-1][1]
            logbook.model(lambda path: save(models, path, options), options.get("registered_model_name"))


def _log_control(logbook: Logbook, history: History) -> None:
    """Log what staleness control did. Other events are left out, since they may name the user's folders."""
    logbook.metrics({"interventions": history.num_interventions}, 0)
    events = history.events[history.events["kind"].isin([INTERVENTION, COLLAPSE])]
    if lines := [f"{event.kind} at {event.seconds:.1f} s: {event.detail}" for event in events.itertuples()]:
        logbook.text("\n".join(lines), "staleness_control.txt")


def _logbook(options: Options) -> Logbook:
    from distkeras.driver.mlflow.logbook import Logbook

    return Logbook(options.get("extra_tags"), options.get("model_id"), silent=bool(options.get("silent")))


def _options(callbacks: Sequence[keras.callbacks.Callback]) -> dict[str, Any] | None:
    """The options of autologging and of MLflow's callback. None if neither is in use."""
    if "mlflow" not in sys.modules:
        return None
    from mlflow.utils.autologging_utils import AUTOLOGGING_INTEGRATIONS, autologging_is_disabled

    flavors = [name for name in ("keras", "tensorflow") if not autologging_is_disabled(name)]  # `autolog` sets either
    options = dict(AUTOLOGGING_INTEGRATIONS[flavors[0]]) if flavors else None
    if given := [callback for callback in callbacks if _derives_from_mlflows(callback)]:
        names = "log_every_epoch", "log_every_n_steps", "model_id"
        return (options or {}) | {name: getattr(given[0], name, None) for name in names}
    return options


def _is_mlflows(kind: type) -> bool:
    """Whether it is the callback of `mlflow.keras` or of `mlflow.tensorflow`, which call the store directly."""
    return kind.__name__ == "MlflowCallback" and kind.__module__.startswith("mlflow.")


def _derives_from_mlflows(callback: keras.callbacks.Callback) -> bool:
    return any(map(_is_mlflows, type(callback).__mro__))
