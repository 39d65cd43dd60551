"""Stores stages as a notebook would: `python -m tests.release.notebook FOLDER`. Its classes are stored by value.

Each fixtures/ml-v*/notebook-* came from this, on Python 3.11 and the release that brought that format version.
"""

import sys
from dataclasses import dataclass
from pkgutil import resolve_name

import keras
import numpy as np
from pyspark.sql import SparkSession

from distkeras import ClusterOptions, History, Trainer
from distkeras.ml import KerasEstimator, KerasModel
from distkeras.staleness import Rule, Update
from distkeras.trainers import ADAG, Asynchronous, DiLoCo
from tests.release.surface import PUBLIC

OFFSET = 100
EVERY_NAME = {name: resolve_name(name) for name in PUBLIC}


class Scale(keras.layers.Layer):
    def __init__(self, factor, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, x):
        return x * self.factor

    def get_config(self):
        return {**super().get_config(), "factor": self.factor}


class Halving(Rule):
    def apply(self, commit):
        return Update(commit.centre + commit.delta / 2, scale=0.5)


@dataclass(eq=False, repr=False)
class Labelled(ADAG):
    label: str = "none"


class Plain(Trainer):
    def summary(self):
        return isinstance(self.history, History), ClusterOptions().timeout


@dataclass(eq=False, repr=False)
class Naming(DiLoCo):
    def names(self):
        return EVERY_NAME


def centre(columns):
    return {**columns, "features": columns["features"] - OFFSET}


if __name__ == "__main__":
    SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
    model = keras.Sequential([keras.Input((2,)), Scale(3.0), keras.layers.Dense(1)])
    model.set_weights([np.array([[1.0], [10.0]]), np.zeros(1)])
    model.compile(keras.optimizers.SGD(0.01), "mse")
    options = {"preprocess": centre, "num_workers": 1}
    stages = {
        "model": KerasModel(model, preprocess=centre),
        "rule": KerasEstimator(Asynchronous(model, rule=Halving(), **options)),
        "dataclass": KerasEstimator(Labelled(model, label="mine", gamma=0.5, **options)),
        "subclass": KerasEstimator(Plain(model, **options)),
        "names": KerasEstimator(Naming(model, **options)),
    }
    for name, stage in stages.items():
        stage.save(f"{sys.argv[1]}/notebook-{name}")
