"""The stage that predicts."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

from pyspark.ml import Model
from pyspark.ml.functions import array_to_vector
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from distkeras import checks
from distkeras.data.options import listed
from distkeras.errors import DataError, ModelError
from distkeras.history.history import History
from distkeras.inference.options import members_of
from distkeras.ml.params import ModelParams
from distkeras.ml.storage.stage import StageReader, StageWriter
from distkeras.predictors import ModelPredictor
from distkeras.spark.frames.schema import has_column
from distkeras.spark.session import internals
from distkeras.spark.session.versions import place_of_largest

PREDICTOR_OPTIONS = ("features_col", "preprocess", "preprocess_cols", "pad_values", "on_invalid")
_SMALLEST = 1e-38  # probability whose logarithm is taken


class KerasModel(Model, ModelParams, MLWritable, MLReadable["KerasModel"]):
    """Adds a double `prediction` and, for a classifier, `probability` and `rawPrediction` vectors.

    Args:
        keras_model: A model with one output, or a list of them. Its loss says whether it classifies.
        custom_objects: Classes and functions that the saved stage would know only by name.
        **options: Any Params, and `ModelPredictor`'s `features_col`, `preprocess`, `preprocess_cols`, `pad_values` and
            `on_invalid`. Here skipped rows are dropped, and the data may lack some of `preprocess_cols`, such as the
            label.

    Attributes:
        history: Of the training run, if this stage has just been fitted.
    """

    def __init__(self, keras_model: Any, *, custom_objects: Mapping[str, Any] | None = None, **options: Any) -> None:
        super().__init__()
        checks.instance("custom_objects", custom_objects, Mapping, "a dict by name", optional=True)
        self.keras_model, self._custom_objects = keras_model, custom_objects
        self.history: History | None = None
        self._options = {name: options.pop(name) for name in PREDICTOR_OPTIONS if name in options}
        self._members = members_of(ModelPredictor(keras_model, **self._options).keras_model)
        task_of(self._members[0], getattr(self._members[0], "loss", None))
        if isinstance(features := self._options.get("features_col"), str):
            internals.set_defaults(self, featuresCol=features)
        self.setParams(**options)

    def write(self) -> StageWriter:
        is_list = self._members[0] is not self.keras_model
        options = self._options | {"custom_objects": self._custom_objects}
        return StageWriter(self, self._members, {"options": options, "is_list": is_list})

    @classmethod
    def read(cls) -> StageReader:
        return StageReader(cls, cls._from_storage)

    @classmethod
    def _from_storage(cls, models: list[Any], settings: dict[str, Any]) -> KerasModel:
        return cls(models if settings["is_list"] else models[0], **settings["options"])

    def _transform(self, dataset: DataFrame) -> DataFrame:
        scratch = f"distkeras_{secrets.token_hex(4)}"
        options: dict[str, Any] = self._options | (
            {"features_col": self.getFeaturesCol()} if self.isSet("featuresCol") else {}
        )
        if given := listed(options.get("preprocess_cols")):
            options["preprocess_cols"] = [name for name in given if has_column(dataset, name)] or given
        scored = ModelPredictor(self.keras_model, output_col=scratch, **options).predict(dataset)
        if options.get("on_invalid") == "skip":
            scored = scored.where(F.col(scratch).isNotNull())
        scores = F.col(scratch).cast("array<double>")
        classifies, from_logits = task_of(self._members[0], self._members[0].loss)
        if classifies:
            raw, probability = _class_scores(scores, from_logits)
            columns = {
                self.getRawPredictionCol(): array_to_vector(raw),
                self.getProbabilityCol(): array_to_vector(probability),
                self.getPredictionCol(): (place_of_largest(probability) - 1).cast("double"),
            }
        else:
            columns = {
                self.getPredictionCol(): F.when(F.size(scores) == 1, scores[0]).otherwise(F.raise_error(_ONE_VALUE))
            }
        if taken := [name for name in columns if name in dataset.columns]:
            raise DataError(f"The data already has a column {taken[0]!r}. Drop it, or set another name in the Params.")
        return scored.withColumns({name: column for name, column in columns.items() if name}).drop(scratch)


_ONE_VALUE = "A Spark ML stage predicts one class or one number for each row. For other models, use ModelPredictor."


def task_of(model: Any, loss: Any) -> tuple[bool, bool]:
    """Whether a model classifies, and whether it gives logits. Raises if it cannot be a stage."""
    import keras

    from distkeras.model.inputs.labels import Labels, traits_by_output
    from distkeras.model.internals import output_structure

    outputs = [output for output in keras.tree.flatten(output_structure(model)) if output is not None]
    (traits,) = traits_by_output(keras.tree.flatten(loss)[:1], ["output"]).values()
    activation = getattr(model.layers[-1], "activation", None) if outputs else None
    classifies = traits.labels is not Labels.OTHER or activation is keras.activations.softmax
    one_value = not classifies or (traits.labels is Labels.BINARY and activation is not keras.activations.softmax)
    if len(outputs) > 1 or any(len(o.shape) > 2 or (one_value and o.shape[1:] not in ((), (1,))) for o in outputs):
        raise ModelError(f"{_ONE_VALUE} This one's outputs have shapes {[output.shape for output in outputs]}.")
    return classifies, traits.from_logits and activation not in (keras.activations.softmax, keras.activations.sigmoid)


def _class_scores(scores: Column, from_logits: bool) -> tuple[Column, Column]:
    """(raw, probability). One score stands for class 1 of two, whose raw scores are -logit and logit."""

    def log(value: Column) -> Column:
        return F.log(F.greatest(value, F.lit(_SMALLEST)))

    if from_logits:
        logit, positive = scores[0], 1 / (1 + F.exp(-scores[0]))
        powers = F.zip_with(scores, F.array_repeat(F.array_max(scores), F.size(scores)), lambda s, top: F.exp(s - top))
        total = F.aggregate(powers, F.lit(0.0), lambda so_far, power: so_far + power)
        raw, probability = scores, F.zip_with(powers, F.array_repeat(total, F.size(scores)), lambda p, t: p / t)
    else:
        logit, positive = log(scores[0]) - log(1 - scores[0]), scores[0]
        raw, probability = F.transform(scores, log), scores
    is_binary = F.size(scores) == 1
    return (
        F.when(is_binary, F.array(-logit, logit)).otherwise(raw),
        F.when(is_binary, F.array(1 - positive, positive)).otherwise(probability),
    )
