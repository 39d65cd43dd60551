"""The Params of the two stages. One that is not set leaves the trainer's option as it is."""

from __future__ import annotations

from typing import Any, Self

from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import HasFeaturesCol, HasPredictionCol, HasProbabilityCol, HasRawPredictionCol

from distkeras.spark.session import internals


def param(name: str, doc: str, convert: Any = TypeConverters.toInt) -> Param[Any]:
    return Param(internals.unowned_params(Params), name, doc, convert)


def setter(name: str) -> Any:
    def set_value(self: Params, value: Any) -> Params:
        return internals.set_params(self, **{name: value})

    return set_value


def getter(name: str) -> Any:
    return lambda self: self.getOrDefault(name)


class ModelParams(HasFeaturesCol, HasPredictionCol, HasProbabilityCol, HasRawPredictionCol):
    setFeaturesCol, setPredictionCol = setter("featuresCol"), setter("predictionCol")
    setProbabilityCol, setRawPredictionCol = setter("probabilityCol"), setter("rawPredictionCol")

    def setParams(self, **params: Any) -> Self:
        for name in params:
            if not self.hasParam(name):
                raise TypeError(f"{type(self).__name__} has no Param {name!r}. It has {[p.name for p in self.params]}.")
        return internals.set_params(self, **params)
