"""Stores stages as a notebook would: `python tests/release/notebook.py FOLDER`. Its classes are stored by value.

fixtures/ml-v1/notebook-* came from this, on the first release and Python 3.11.
"""

import sys
from dataclasses import dataclass

import keras
import numpy as np
from pyspark.sql import SparkSession

from distkeras import ClusterOptions, History, Trainer
from distkeras.ml import KerasEstimator, KerasModel
from distkeras.staleness import Rule, Update
from distkeras.trainers import ADAG, Asynchronous

OFFSET = 100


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
    }
    for name, stage in stages.items():
        stage.save(f"{sys.argv[1]}/notebook-{name}")
