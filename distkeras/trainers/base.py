"""The options and the calls that every trainer has."""

from __future__ import annotations

import inspect
import os
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from distkeras import checks
from distkeras.checkpoints.folder import Folder, Location, within
from distkeras.data.binding import Transform
from distkeras.data.columns.ragged import PadValue
from distkeras.data.holdout import Holdout, holdout_for
from distkeras.data.options import (
    ColumnNames,
    WeightNames,
    check_class_weight,
    check_label_options,
    check_reading_options,
    listed,
)
from distkeras.driver.spec import DEFAULT_BATCH, RunResult, RunSpec
from distkeras.driver.table_keeper import check_table_dir
from distkeras.errors import ModelError
from distkeras.history.history import History
from distkeras.history.steps import RecordedSteps
from distkeras.model.optimizers.lr_constants import Growth
from distkeras.predictors import ModelPredictor, schema_of
from distkeras.simulation.cluster import SimulatedCluster
from distkeras.spark.session.options import ClusterOptions
from distkeras.workers.plan import Scheme

if TYPE_CHECKING:
    import keras
    from pyspark.sql import Column, DataFrame

    from distkeras.driver.launcher import Launcher
    from distkeras.model.inputs.signature import Signature

_MANY_WORKERS = 16
_HINT = (
    "If the learning rate was chosen for one worker, `scale_learning_rate=True` is likely to do better with so many."
)


class Start(NamedTuple):
    """What the training of one model begins with. See `RunSpec`."""

    seed: int
    split_seed: int
    holdout: Holdout
    checkpoints: Folder | None
    keep: Callable[[keras.Model], None]


def options(cls: Any) -> Any:
    """Add the help on the options that a trainer inherits to its own."""
    for base in cls.__mro__[1:]:
        _, found, inherited = inspect.cleandoc(base.__doc__ or "").partition("\nArgs:")
        if found:
            own = inspect.cleandoc(cls.__doc__)
            cls.__doc__ = own + inherited if "\nArgs:" in own else f"{own}\n\nArgs:{inherited}"
            break
    return cls


@dataclass(eq=False, repr=False)
class BaseTrainer:
    """What all trainers share.

    Args:
        keras_model: The model to start from. It is never changed.
        worker_optimizer, loss, metrics: As in `compile`. By default those the model was compiled with.
        num_workers: Replicas, each one Spark task. By default the task slots there are, at most 8, and on a local
            master at most one for each GPU.
        min_workers: The run may go on with as few task slots as this, and grows back when more are free. Its
            `num_workers` replicas then share those slots, so the result is the same.
        batch_size: Rows in a step, for each worker.
        num_epoch: How many epochs to train for. An epoch is a pass over the whole DataFrame, or `steps_per_epoch`.
        steps_per_epoch: An epoch is this many full steps for each worker, and the next goes on through the rows. When
            those run out, a new pass begins. Only the rows that `num_epoch` such epochs use are sent to the workers.
        features_col, label_col: A column's name; a list, bound by position; or a dict from the name of an
            input or output to a column. A list of scalar columns for one input is stacked. Inputs and outputs
            that are named like columns need neither.
            `label_col=None` trains without labels.
        weight_col: The column of sample weights, or a list or a dict with a column for each output.
        class_weight, loss_weights: As in Keras.
        preprocess, augment: Functions from a dict of NumPy columns to the same, run on each batch in the
            worker. `augment` runs after `preprocess`, in training only.
        preprocess_cols: The columns that `preprocess` is given, as they are: nulls, timestamps, any type.
            `features_col` and `label_col` then name what it returns.
        pad_values: A dict from a column of arrays to the value that its rows may be padded with, up to the longest
            row of the batch. Other columns are padded only where that changes no row's result.
        sparse_updates: Update only the rows of embeddings that were looked up, also where the optimizer would move
            the others, as Adam does. That is another algorithm, whose steps cost the same for any size of table.
        scale_learning_rate: The model's rate suits one worker: raise it for `num_workers`, after a warm-up, and bring
            it back towards the end. For AllReduce, AveragingTrainer, DiLoCo and Forecast. With a `global_batch_size`,
            the rate is taken to suit 32 rows, and is raised for that many.
        validation_every: Rows between validations. There is one at the end of each epoch in any case.
        on_invalid: "error", or "skip" to drop and count rows with null, NaN, infinity or a wrong length, and
            those on which `preprocess` raises.
        callbacks: Keras callbacks. They run on the driver.
        callback_steps: Steps between calls of the callbacks' batch hooks. By default they fire at every step, or
            at every commit of an asynchronous trainer.
        custom_objects: Classes and functions that the model or a saved stage knows only by name.
        seed: Fixes the order of the data and each replica's random state. By default a random one.
        checkpoint_dir: A local path or a `pyarrow.fs` URI. The driver writes a checkpoint there after each
            epoch, and with each snapshot in between.
        resume: Go on from the checkpoint in `checkpoint_dir`, if there is one. Without it, finding one is an error.
        table_dir: A path or a `pyarrow.fs` URI that the executors reach too. A large `DynamicEmbedding` is left there,
            in a new folder for each run, and the trained model reads its rows from that.
        max_failures: Faults to recover from before giving up.
        cluster: Addresses, time-outs and sizes.
        master_port: The port on which the driver listens for its workers. By default any of `cluster.ports`.
        verbose: 1 for a progress bar, 2 for a line an epoch, 0 for silence. "auto" is 1 in a terminal or a
            notebook, and else 2.
    """

    keras_model: keras.Model
    worker_optimizer: Any = None
    loss: Any = None
    metrics: Any = None
    _: KW_ONLY
    num_workers: int | None = None
    min_workers: int | None = None
    batch_size: int | None = DEFAULT_BATCH
    num_epoch: int = 1
    steps_per_epoch: int | None = None
    features_col: ColumnNames = "features"
    label_col: ColumnNames | None = "label"
    weight_col: WeightNames | None = None
    class_weight: Mapping[int, float] | None = None
    loss_weights: Any = None
    preprocess: Transform | None = None
    preprocess_cols: Sequence[str] | None = None
    augment: Transform | None = None
    pad_values: Mapping[str, PadValue] | None = None
    sparse_updates: bool = False
    scale_learning_rate: bool = False
    validation_every: int | None = None
    on_invalid: Literal["error", "skip"] = "error"
    callbacks: Sequence[keras.callbacks.Callback] | None = None
    callback_steps: int | None = None
    custom_objects: Mapping[str, Any] | None = None
    seed: int | None = None
    checkpoint_dir: Location | None = None
    resume: bool = False
    table_dir: Location | None = None
    max_failures: int = 3
    cluster: ClusterOptions = field(default_factory=ClusterOptions)
    master_port: int | None = None
    verbose: Literal["auto", 0, 1, 2] = "auto"
    history: History = field(init=False, default_factory=History)
    model: Any = field(init=False, default=None)  # the model so far, also after an interrupt or an error
    _schema: Any = field(init=False, default=None)  # of the last run's DataFrame, in Arrow's types
    _steps: RecordedSteps = field(init=False, default=RecordedSteps())
    _seconds: float = field(init=False, default=0.0)
    _is_compared: bool = field(init=False, default=False)  # see `RunSpec`
    _growth: ClassVar[Growth | None] = None  # for `scale_learning_rate`, if this kind of trainer has a rule

    def __post_init__(self) -> None:
        import keras

        from distkeras.model.checks import check_model

        check_model(self.keras_model)
        compiled_with(self)
        check_reading_options(self, optional_batch=True)
        check_label_options(self)
        check_class_weight(self)
        checks.integer("num_epoch", self.num_epoch)
        checks.integer("callback_steps", self.callback_steps, optional=True)
        for name in ("steps_per_epoch", "num_workers", "min_workers", "validation_every", "master_port"):
            checks.integer(name, getattr(self, name), optional=True)
        if self.min_workers and self.num_workers and self.min_workers > self.num_workers:
            raise ValueError(
                f"`min_workers` must be at most `num_workers`, {self.num_workers}. Received: {self.min_workers}."
            )
        checks.number("master_port", self.master_port, "[1, 65535]", optional=True)
        checks.integer("seed", self.seed, 0, optional=True)
        checks.number("seed", self.seed, "[0, 9e18]", optional=True)
        checks.instance("augment", self.augment, Callable, "a function of a dict of columns", optional=True)
        checks.instance("custom_objects", self.custom_objects, Mapping, "a dict by name", optional=True)
        checks.choice("verbose", self.verbose, ("auto", 0, 1, 2))
        checks.instance("callbacks", self.callbacks, list | tuple, "a list of Keras callbacks", optional=True)
        for callback in self.callbacks or ():
            checks.instance("callbacks", callback, keras.callbacks.Callback, "a list of Keras callbacks")
        checks.integer("max_failures", self.max_failures, 0)
        for name in ("checkpoint_dir", "table_dir"):
            checks.instance(name, getattr(self, name), str | os.PathLike, "a path or a URI", optional=True)
        for name in ("resume", "sparse_updates", "scale_learning_rate"):
            checks.choice(name, getattr(self, name), (True, False))
        if self.scale_learning_rate and self._growth is None:
            raise ValueError(
                f"{type(self).__name__} has no rule for `scale_learning_rate`. Leave it out, or use AllReduce, "
                "AveragingTrainer, DiLoCo or Forecast."
            )
        if self.checkpoint_dir == "" or (self.resume and self.checkpoint_dir is None):
            raise ValueError("`checkpoint_dir` names no folder. Give a path or a URI, or leave it and `resume` out.")
        if self.table_dir == "":
            raise ValueError("`table_dir` names no folder. Give a path or a URI, or leave it out.")
        checks.instance("cluster", self.cluster, ClusterOptions, "a `ClusterOptions`")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of model {self.keras_model.name!r}>"

    def train(
        self, dataframe: DataFrame, shuffle: bool = True, *, validation: DataFrame | Column | float | None = None
    ) -> keras.Model:
        """Train on Spark, and return a new compiled model. `self.history` then describes the run.

        `self.model` holds that model too. After an interrupt or an error, it holds the model so far.

        Args:
            dataframe: The training rows.
            shuffle: Whether each pass over the rows has a new random order. If not, rows are dealt out in their order.
            validation: A DataFrame, a boolean Column that is true for the rows to hold out, or the fraction to hold
                out. That is the last rows if `shuffle` is False, and without a `seed` the same rows in every call.
        """
        from distkeras.spark.job.open import on_spark

        def launcher(holdout: Holdout) -> AbstractContextManager[Launcher]:
            workers, least = self.num_workers and int(self.num_workers), self.min_workers and int(self.min_workers)
            where, self._schema = (self._redis_urls(), self.master_port), schema_of(dataframe)
            return on_spark(
                signature_of(self), dataframe, validation, workers, least, self.cluster, *where, holdout=holdout
            )

        return self._run(launcher, dataframe, shuffle)

    def simulate(
        self, data: Any, *, validation: Any = None, cluster: SimulatedCluster | None = None, shuffle: bool = True
    ) -> keras.Model:
        """Like `train`, with `num_workers` workers in this process, in virtual time. Needs no Redis.

        Args:
            data: `(x, y)`, `(x, y, sample_weight)`, or a DataFrame, which is collected.
            validation: The same, or a fraction or a Column as in `train`.
            cluster: The speeds and costs to simulate.
            shuffle: As in `train`.
        """
        from distkeras.simulation.open import in_simulation
        from distkeras.spark.frames.collect import LocalData

        def launcher(holdout: Holdout) -> AbstractContextManager[Launcher]:
            costs, self._schema = cluster or SimulatedCluster(), schema_of(data)
            return in_simulation(
                signature_of(self), local, validation, self.num_workers, costs, self.cluster.timeout, holdout=holdout
            )

        checks.instance("cluster", cluster, SimulatedCluster, "a `SimulatedCluster`", optional=True)
        local = LocalData.of(data, "data")  # which the members of an ensemble share
        return self._run(launcher, data, shuffle)

    def predictor(self, **options: Any) -> ModelPredictor:
        """A predictor of `self.model`, with this trainer's columns, `preprocess` and `pad_values`.

        Args:
            **options: Any of `ModelPredictor`'s, which take the place of the trainer's.
        """
        if self.model is None:
            raise ModelError("The trainer has no model yet. Call `train` or `simulate` first.")
        return self._predictor_of(self.model, **options)

    def get_training_time(self) -> float:
        """The seconds that the last call of `train` took."""
        return self._seconds

    def num_updates(self) -> int:
        """How often the central model changed: commits, or exchanges."""
        return self._steps.updates

    def get_history(self) -> list[dict[str, Any]]:
        """`get_executor_history` of every worker, one after another."""
        return [step for worker in range(len(self._steps.workers)) for step in self._steps.of_worker(worker)]

    def get_executor_history(self, executor_id: int) -> list[dict[str, Any]]:
        """For each recorded step: `worker_id`, `iteration`, `timestamp`, and `[loss, *metrics]` as `history`."""
        return self._steps.of_worker(executor_id)

    def get_averaged_history(self) -> list[list[Any]]:
        """`[loss, *metrics]` for each recorded step, over the rows of all workers."""
        return self._steps.averaged()

    def _run(
        self, launcher: Callable[[Holdout], AbstractContextManager[Launcher]], data: Any, shuffle: bool
    ) -> keras.Model:
        checks.choice("shuffle", shuffle, (True, False))
        self.__post_init__()  # options can be assigned to
        if self.table_dir is not None:
            check_table_dir(self.table_dir)
        began, self._steps, self._seconds = time.perf_counter(), RecordedSteps(), 0.0
        trained = self._train_models(partial(self._train_one, launcher, data, bool(shuffle)), shuffle)
        self._seconds = time.perf_counter() - began
        return trained

    def _train_models(self, train: Callable[[Start], keras.Model], shuffle: bool) -> keras.Model:
        with self._folder() as folder:
            seed = self._seed(folder)
            return train(Start(seed, seed, self._holdout(folder, shuffle), folder, partial(setattr, self, "model")))

    def _train_one(
        self, opening: Callable[[Holdout], AbstractContextManager[Launcher]], data: Any, shuffle: bool, start: Start
    ) -> keras.Model:
        from distkeras.driver.mlflow import tracked
        from distkeras.driver.run import run
        from distkeras.serving.trained import save_trained

        def run_and_close(spec: RunSpec) -> RunResult:
            with opened:  # logging the model takes a job, for which the workers must have left their task slots
                return run(spec, launcher, self.history)

        began = time.perf_counter()
        with ExitStack() as opened:
            launcher = opened.enter_context(opening(start.holdout))
            self.history = History(trainer=type(self).__name__, seed=start.seed, simulated=launcher.simulated)
            spec = replace(self._spec(launcher.workers, shuffle, start), began=began)
            save = partial(save_trained, self._predictor_of, data, launcher.tables)
            result = tracked(run_and_close, spec, self._described(spec, launcher), save, self.history)
        self._steps = result.steps
        return result.model

    def _predictor_of(self, model: Any, **options: Any) -> ModelPredictor:
        columns = {name.lower() for name in self._schema.names} if self._schema else set()
        named = signature_of(self).for_table(lambda name: name.lower() in columns)
        own = {name: getattr(self, name) for name in ("features_col", "preprocess", "preprocess_cols", "pad_values")}
        own |= {"training_cols": (*listed(named.label_col), *listed(named.weight_col)), "schema": self._schema}
        return ModelPredictor(model, **own | options)

    def _spec(self, workers: int, shuffle: bool, start: Start) -> RunSpec:
        combined, steps = self._global_batch(), self.steps_per_epoch and int(self.steps_per_epoch)
        could_scale = self._growth and workers >= _MANY_WORKERS and not combined
        return RunSpec(
            identity=tuple(self._identity(workers)),
            settings=(
                *self._settings(workers),
                *(["sparse updates"] if self.sparse_updates else []),
                *([f"{steps:,} step{'s' * (steps > 1)} an epoch"] if steps else []),
            ),
            hint=_HINT if could_scale and not self.scale_learning_rate else "",
            scheme=self._scheme(workers),
            growth=self._growth if self.scale_learning_rate else None,
            min_share=float(getattr(self, "min_share", 1)),
            sparse_updates=bool(self.sparse_updates),
            model=self.keras_model,
            given=given_by(self),
            custom_objects=self.custom_objects,
            batch_size=batch_of(self, workers),
            global_batch_size=combined,
            epochs=int(self.num_epoch),
            steps_per_epoch=steps,
            shuffle=shuffle,
            skip_invalid=self.on_invalid == "skip",
            validation_every=self.validation_every and int(self.validation_every),
            is_compared=self._is_compared,
            callbacks=tuple(self.callbacks or ()),
            callback_steps=self.callback_steps and int(self.callback_steps),
            verbose=self.verbose,
            table_dir=None if self.table_dir is None else os.fspath(self.table_dir),
            max_failures=self.max_failures,
            snapshot_seconds=self.cluster.snapshot_seconds,
            stall_timeout=self.cluster.stall_timeout,
            shard_bytes=int(self.cluster.shard_bytes),
            **start._asdict(),
        )

    def _described(self, spec: RunSpec, launcher: Launcher) -> dict[str, Any]:
        """The options that are plain values, for a tracker. Those that may hold a password are left out."""
        given = {each.name: getattr(self, each.name) for each in fields(self) if each.init}
        plain = {name: value for name, value in given.items() if isinstance(value, str | Real)}
        combined = spec.global_batch_size
        private = "redis_url", "checkpoint_dir", "table_dir"
        return {name: value for name, value in plain.items() if name not in private} | {
            "trainer": type(self).__name__,
            "settings": ", ".join(spec.settings),
            "num_workers": launcher.workers,
            **({"global_batch_size": combined} if combined else {"batch_size": spec.batch_size}),
            "seed": spec.seed,
            "shuffle": spec.shuffle,
            "simulated": launcher.simulated,
            **({"communication_window": spec.scheme.window or "epoch"} if "communication_window" in given else {}),
        }

    def _folder(self, *names: str) -> AbstractContextManager[Folder | None]:
        """Entering it keeps other runs out of the folder."""
        location = within(self.checkpoint_dir, *names) if names else self.checkpoint_dir
        return nullcontext() if location is None else Folder(location, resume=self.resume)

    def _seed(self, folder: Folder | None) -> int:
        if self.seed is not None:
            return int(self.seed)
        return folder.found.identity["seed"] if folder and folder.found else secrets.randbits(31)

    def _holdout(self, folder: Folder | None, shuffle: bool) -> Holdout:
        """A resumed run holds out the rows that it began with. Versions 1 to 4 of a checkpoint knew only one way."""
        if folder and folder.found:
            return folder.found.identity.get("holdout", "seeded")
        return holdout_for(self.seed, shuffle)

    def _scheme(self, workers: int) -> Scheme:
        """What the workers do. This is all that a new kind of trainer must define."""
        raise NotImplementedError

    def _global_batch(self) -> int | None:
        """The rows in a step over all workers, if that does not depend on their number."""
        return None

    def _identity(self, workers: int) -> list[str]:
        return [type(self).__name__]

    def _settings(self, workers: int) -> list[str]:
        return []

    def _redis_urls(self) -> list[str] | None:
        """None if the run needs no Redis; empty for a private server."""
        return None


def given_by(trainer: BaseTrainer) -> dict[str, Any]:
    """The arguments of `compile` that take the place of the model's own."""
    from distkeras.model.checks import given_arguments

    given = {"loss": trainer.loss, "metrics": trainer.metrics, "loss_weights": trainer.loss_weights}
    return given_arguments(trainer.keras_model, trainer.worker_optimizer, **given)


def sized(trainer: BaseTrainer, workers: int) -> dict[str, Any]:
    """The options that give a copy of `trainer` that many workers."""
    return {"num_workers": workers, "min_workers": trainer.min_workers and min(trainer.min_workers, workers)}


def global_batch_of(trainer: BaseTrainer) -> int | None:
    """The trainer's `global_batch_size`, given or by default."""
    return trainer._global_batch()  # noqa: SLF001


def batch_of(trainer: BaseTrainer, workers: int) -> int:
    """The most rows that one of that many workers has in a step."""
    combined = global_batch_of(trainer)
    return -(-combined // workers) if combined else int(trainer.batch_size or DEFAULT_BATCH)


def compiled_with(trainer: BaseTrainer) -> dict[str, Any]:
    from distkeras.model.internals import compile_arguments

    return compile_arguments(trainer.keras_model) | given_by(trainer)


def signature_of(trainer: BaseTrainer) -> Signature:
    from distkeras.model.inputs.signature import Signature

    return Signature.of(trainer.keras_model, trainer, compiled_with(trainer).get("loss"))
