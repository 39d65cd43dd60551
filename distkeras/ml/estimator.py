"""The stage that trains."""

from __future__ import annotations

import hashlib
import warnings
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

from pyspark.ml import Estimator
from pyspark.ml.param import TypeConverters
from pyspark.ml.param.shared import HasLabelCol, HasValidationIndicatorCol, HasWeightCol
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from distkeras import checks, trainers
from distkeras.checkpoints.folder import within, without_secrets
from distkeras.errors import DataError
from distkeras.ml.model import PREDICTOR_OPTIONS, KerasModel
from distkeras.ml.params import ModelParams, getter, param, setter
from distkeras.ml.storage.stage import StageReader, StageWriter
from distkeras.ml.storage.trainer_class import add_new_options
from distkeras.ml.task import task_of
from distkeras.spark.frames import projection
from distkeras.spark.frames.projection import frame_total
from distkeras.spark.frames.schema import has_column, resolve
from distkeras.spark.session import internals
from distkeras.spark.session.options import ClusterOptions
from distkeras.trainers.base import BaseTrainer, compiled_with, signature_of, sized

_OPTIONS = {
    "featuresCol": "features_col",
    "labelCol": "label_col",
    "weightCol": "weight_col",
    "batchSize": "batch_size",
    "globalBatchSize": "global_batch_size",
    "numEpoch": "num_epoch",
    "stepsPerEpoch": "steps_per_epoch",
    "numWorkers": "num_workers",
    "communicationWindow": "communication_window",
}
_BATCHES = ("batch_size", "global_batch_size")


class KerasEstimator(
    Estimator[KerasModel],
    ModelParams,
    HasLabelCol,
    HasWeightCol,
    HasValidationIndicatorCol,
    MLWritable,
    MLReadable["KerasEstimator"],
):
    """Fits a copy of `trainer`, with the Params that are set in place of its options."""

    batchSize = param("batchSize", "rows in a step, for each worker")
    globalBatchSize = param("globalBatchSize", "rows in a step over all workers, for AllReduce")
    numEpoch = param("numEpoch", "passes over the data, or epochs of stepsPerEpoch")
    stepsPerEpoch = param("stepsPerEpoch", "steps in an epoch, for each worker; the next goes on through the rows")
    numWorkers = param("numWorkers", "replicas; each is one Spark task")
    learningRate = param("learningRate", "of the optimizer", TypeConverters.toFloat)
    communicationWindow = param("communicationWindow", "local steps between exchanges, for a windowed trainer")
    validationFraction = param("validationFraction", "of the rows, held out to validate on", TypeConverters.toFloat)

    setLabelCol, setWeightCol = setter("labelCol"), setter("weightCol")
    getBatchSize, setBatchSize = getter("batchSize"), setter("batchSize")
    getGlobalBatchSize, setGlobalBatchSize = getter("globalBatchSize"), setter("globalBatchSize")
    getNumEpoch, setNumEpoch = getter("numEpoch"), setter("numEpoch")
    getStepsPerEpoch, setStepsPerEpoch = getter("stepsPerEpoch"), setter("stepsPerEpoch")
    getNumWorkers, setNumWorkers = getter("numWorkers"), setter("numWorkers")
    getLearningRate, setLearningRate = getter("learningRate"), setter("learningRate")
    getCommunicationWindow, setCommunicationWindow = getter("communicationWindow"), setter("communicationWindow")
    getValidationFraction, setValidationFraction = getter("validationFraction"), setter("validationFraction")
    setValidationIndicatorCol = setter("validationIndicatorCol")

    def __init__(self, trainer: BaseTrainer, **params: Any) -> None:
        super().__init__()
        checks.instance("trainer", trainer, BaseTrainer, "a trainer, such as `Trainer(model)`")
        task_of(trainer.keras_model, compiled_with(trainer).get("loss"))
        self.trainer = trainer
        internals.set_defaults(self, batchSize=None, globalBatchSize=None, stepsPerEpoch=None)  # each is optional
        for name, option in _OPTIONS.items():
            if isinstance(value := getattr(trainer, option, None), str if name.endswith("Col") else int):
                internals.set_defaults(self, **{name: value})
        self.setParams(**params)

    def write(self) -> StageWriter:
        """`redis_url` is not stored, because it may hold a password; nor are credentials in a folder's URI."""
        trainer, kind = self.trainer, type(self.trainer)
        options = {
            f.name: getattr(trainer, f.name)
            for f in fields(trainer)
            if f.init and f.name not in ("keras_model", "redis_url")
        }
        for name in ("checkpoint_dir", "table_dir"):
            options[name] = options[name] and without_secrets(options[name])
        settings = {
            "trainer": kind.__name__ if getattr(trainers, kind.__name__, None) is kind else kind,
            "options": options | {"cluster": asdict(trainer.cluster)},
        }
        return StageWriter(self, [trainer.keras_model], settings)

    @classmethod
    def read(cls) -> StageReader:
        return StageReader(cls, cls._from_storage)

    @classmethod
    def _from_storage(cls, models: list[Any], settings: dict[str, Any]) -> KerasEstimator:
        kind, options = settings["trainer"], settings["options"]
        kind = getattr(trainers, kind) if isinstance(kind, str) else kind
        add_new_options(kind)
        if options.pop("gentle_start", False):
            warnings.warn(
                "The stage was saved with `gentle_start=True`, which no longer exists. It trains at its full learning "
                "rate from the first step, and `staleness_control` takes a run that collapses back.",
                stacklevel=2,
            )
        return cls(kind(models[0], **options | {"cluster": ClusterOptions(**options["cluster"])}))

    def _fit(self, dataset: DataFrame) -> KerasModel:
        self._checked_thresholds(task_of(self.trainer.keras_model, compiled_with(self.trainer).get("loss")))
        options = {option: self.getOrDefault(name) for name, option in _OPTIONS.items() if self.isSet(name)}
        if "communication_window" in options and not hasattr(self.trainer, "communication_window"):
            raise ValueError(f"`communicationWindow` is set, but {type(self.trainer).__name__} has no window.")
        if "global_batch_size" in options and not hasattr(self.trainer, "global_batch_size"):
            raise ValueError(f"`globalBatchSize` is for AllReduce. Set `batchSize` for {type(self.trainer).__name__}.")
        if options.keys() & _BATCHES and hasattr(self.trainer, "global_batch_size"):
            options = dict.fromkeys(_BATCHES) | options  # either Param takes the place of both options
        if self.isSet("learningRate"):
            options["worker_optimizer"] = self._optimizer_at(self.getLearningRate())
        if options.get("num_workers"):
            options |= sized(self.trainer, options["num_workers"])
        trainer = replace(self.trainer, **options)
        if trainer.checkpoint_dir is not None:
            trainer.checkpoint_dir = within(trainer.checkpoint_dir, self._name_of_fit(trainer, dataset))
        validation = self._validation(dataset)
        try:
            trained = trainer.train(dataset, validation=validation)
        except BaseException:  # the user has no other way to the model so far
            self.trainer.model, self.trainer.history = trainer.model, trainer.history
            raise
        predictor = trainer.predictor(on_invalid=trainer.on_invalid)
        options = {name: getattr(predictor, name) for name in PREDICTOR_OPTIONS}
        model = KerasModel(trained, custom_objects=trainer.custom_objects, **options)
        model.history = trainer.history
        internals.set_uid(model, self.uid)  # as in Spark, so that a map of this stage's Params applies to the model
        shared = ["predictionCol", "probabilityCol", "rawPredictionCol"]
        shared += filter(self.isSet, ["threshold", "thresholds"])
        return model.setParams(**{name: self.getOrDefault(name) for name in shared})

    def _validation(self, dataset: DataFrame) -> Column | float | None:
        fraction = self.getValidationFraction() if self.isSet("validationFraction") else 0.0
        checks.number("validationFraction", fraction, "[0, 1)")
        if not (self.isSet("validationIndicatorCol") and (name := self.getValidationIndicatorCol())):
            return fraction or None
        if fraction:
            raise ValueError("Set `validationFraction` or `validationIndicatorCol`, not both.")
        column, kind = resolve(dataset, name, "training")
        if kind != T.BooleanType():
            raise DataError(f"`validationIndicatorCol` {name!r} has type {kind.simpleString()}. Cast it to a boolean.")
        return column

    def _name_of_fit(self, trainer: BaseTrainer, dataset: DataFrame) -> str:
        """A name that differs between the folds and the settings of a search, and is the same in another process."""
        signature = signature_of(trainer).for_table(partial(has_column, dataset))
        rows = projection.project(dataset, signature.columns, "training", raw=signature.is_raw)
        hashed = [F.to_json(F.struct("*"))] if signature.is_raw else rows.columns  # Spark does not hash a map
        content = frame_total(rows, hashed)
        params = sorted((param.name, self.getOrDefault(param)) for param in self.params if self.isSet(param))
        return f"fit-{hashlib.sha256(f'{content} {params}'.encode()).hexdigest()[:16]}"

    def _optimizer_at(self, rate: float) -> Any:
        from distkeras.model.optimizers import traits
        from distkeras.replication.clone import new_optimizer

        checks.number("learningRate", rate)
        original = compiled_with(self.trainer)["optimizer"]
        if None in (rates := traits.learning_rates(original)):
            raise ValueError("`learningRate` is set, but the optimizer follows a schedule. Give it a plain rate.")
        optimizer = new_optimizer(original)
        traits.set_learning_rates([optimizer], [rate] * len(rates))
        weights = self.trainer.keras_model.weights
        traits.set_decay_exclusions(optimizer, weights, traits.decay_exclusions(original, weights))
        return optimizer
