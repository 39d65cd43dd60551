"""What the patterns of the zoo are made of."""

from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import layers

ROWS, COMBINED = 25, 8  # the last batch has one row, so one of two workers has none
SPARSE = "sparse_categorical_crossentropy"
PATTERNS = {}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(ROWS, *shape)).astype("float32")


def integers(low, high, *shape, seed=0):
    return np.random.default_rng(seed).integers(low, high, (ROWS, *shape))


X = normal(6)
Y = X[:, :3].argmax(axis=1)
TOKENS = integers(1, 9, 6) * (np.arange(6) <= integers(0, 6, 1, seed=1))  # with zeros at the end


@dataclass
class Pattern:
    model: keras.Model
    x: Any = field(default_factory=lambda: X)
    y: Any = field(default_factory=lambda: Y)
    weights: Any = None
    options: dict = field(default_factory=dict)  # that `fit` and the trainers both take
    tolerance: float = 2e-5
    warning: str | None = None  # of AllReduce, if it must take the step whole
    has_steps: bool = False  # a scale that is rounded at a centre would move a value by a whole step


def pattern(make):
    PATTERNS[make.__name__] = make
    return make


def sgd(rate=0.1, **options):
    return keras.optimizers.SGD(rate, **options)  # unlike Adam, it shows a wrong scale of the gradient


def compiled(model, loss=SPARSE, optimizer=None, **options):
    model.compile(optimizer or sgd(), loss, **options)
    return model


def stack(shape, *middle, dtype=None, **options):
    """A classifier."""
    return compiled(keras.Sequential([keras.Input(shape, dtype=dtype), *middle, layers.Dense(3, "softmax")]), **options)


def graph(inputs, hidden, **options):
    return compiled(keras.Model(inputs, layers.Dense(3, "softmax")(hidden)), **options)


def network(*widths, last=None):
    dense = [layers.Dense(width, "tanh") for width in widths[1:-1]]
    return keras.Sequential([keras.Input(widths[:1]), *dense, layers.Dense(widths[-1], last)])
