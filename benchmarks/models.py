"""The models that the benchmarks train. The classifiers take Fashion-MNIST as 784 floats."""

from __future__ import annotations

from typing import Any

import keras
from keras import layers

BATCH = 64  # rows a step for each worker


def classifier(hidden: list[keras.Layer], optimizer: Any = "adam") -> keras.Model:
    model = keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10, "softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def dense(*widths: int, optimizer: Any = "adam") -> keras.Model:
    return classifier([layers.Dense(width, "relu") for width in widths], optimizer)


def cnn() -> keras.Model:
    blocks = [each for width in (16, 32) for each in (layers.Conv2D(width, 3, activation="relu"), layers.MaxPool2D())]
    return classifier([layers.Reshape((28, 28, 1)), *blocks, layers.Flatten(), layers.Dense(128, "relu")])


REFERENCE = {"mlp": lambda: dense(256, 128), "cnn": cnn, "big": lambda: dense(1000, 2000, 1000)}


def normalized_cnn() -> keras.Model:
    """Small enough to train hundreds of times. At 64 workers each takes few steps, so the statistics move fast."""
    hidden = [layers.Reshape((28, 28, 1))]
    for width in (8, 16):
        hidden += [layers.Conv2D(width, 3, strides=2), layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    return classifier([*hidden, layers.Flatten(), layers.Dense(32, "relu")])


NCF_WIDTH, NCF_BATCH = 24, 256


def ncf(ids: int, optimizer: str = "adagrad") -> keras.Model:
    """Neural collaborative filtering (He et al., 2017). Half of the `ids` are users, and half are items."""
    return ncf_on([layers.Embedding(ids // 2, NCF_WIDTH) for _ in range(2)], "int32", optimizer)


def ncf_on(tables: list[keras.Layer], id_type: str, optimizer: str = "adagrad") -> keras.Model:
    """The same model, on those tables of users and of items."""
    inputs = {name: keras.Input((), dtype=id_type, name=name) for name in ("user", "item")}
    user, item = (table(ids) for table, ids in zip(tables, inputs.values(), strict=True))
    hidden = layers.Dense(32, "relu")(layers.Dense(64, "relu")(layers.Concatenate()([user, item])))
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Concatenate()([user * item, hidden])))
    model.compile(optimizer, "binary_crossentropy", metrics=["accuracy"])
    return model


def recommender(users: int, films: int) -> keras.Model:
    """Whether a user likes a film, from an embedding of each."""
    inputs = [keras.Input((), dtype="int32") for _ in range(2)]
    vectors = [layers.Embedding(count, 8)(ids) for count, ids in zip((users, films), inputs, strict=True)]
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Dense(16, "relu")(layers.Concatenate()(vectors))))
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    return model


CHARACTERS, CONTEXT = 64, 16


def transformer(width: int = 32) -> keras.Model:
    """One causal block, which predicts each next character."""
    codes = keras.Input((CONTEXT,), dtype="int32")
    places = keras.ops.zeros_like(codes) + keras.ops.arange(CONTEXT, dtype="int32")
    hidden = layers.Embedding(CHARACTERS, width)(codes) + layers.Embedding(CONTEXT, width)(places)
    normed = layers.LayerNormalization()(hidden)
    hidden += layers.MultiHeadAttention(2, width // 2)(normed, normed, use_causal_mask=True)
    hidden += layers.Dense(width)(layers.Dense(2 * width, "relu")(layers.LayerNormalization()(hidden)))
    model = keras.Model(codes, layers.Dense(CHARACTERS)(hidden))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model
