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


def _causal_blocks(codes: Any, width: int, blocks: int, heads: int, inner: int) -> Any:
    context = codes.shape[1]
    places = keras.ops.zeros_like(codes) + keras.ops.arange(context, dtype="int32")
    hidden = layers.Embedding(CHARACTERS, width)(codes) + layers.Embedding(context, width)(places)
    for _ in range(blocks):
        normed = layers.LayerNormalization()(hidden)
        hidden += layers.MultiHeadAttention(heads, width // heads)(normed, normed, use_causal_mask=True)
        hidden += layers.Dense(width)(layers.Dense(inner, "relu")(layers.LayerNormalization()(hidden)))
    return hidden


def transformer(width: int = 32) -> keras.Model:
    """One causal block, which predicts each next character."""
    codes = keras.Input((CONTEXT,), dtype="int32")
    hidden = _causal_blocks(codes, width, blocks=1, heads=2, inner=2 * width)
    model = keras.Model(codes, layers.Dense(CHARACTERS)(hidden))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


LONG_CONTEXT, TEXT_BATCH, RESNET_BATCH = 64, 8, 8


def four_blocks() -> keras.Model:
    """A transformer of 1.8 million weights, for batches of `TEXT_BATCH` rows of `tasks.manual`."""
    codes = keras.Input((LONG_CONTEXT,), dtype="int32")
    hidden = layers.LayerNormalization()(_causal_blocks(codes, 192, blocks=4, heads=4, inner=768))
    model = keras.Model(codes, layers.Dense(CHARACTERS)(hidden))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model


def resnet18() -> keras.Model:
    """He et al. (2016), with the usual stem for small images: a 3 x 3 convolution, and no pool.

    It has 11.2 million weights, and takes batches of `RESNET_BATCH` rows. The stem for large images would leave maps
    that are smaller than the kernels, whose gradients take oneDNN seventy times as long.
    """

    def convolved(images: Any, filters: int, size: int, strides: int = 1) -> Any:
        convolution = layers.Conv2D(filters, size, strides, "same", use_bias=False)
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(convolution(images))

    pixels = keras.Input((784,))
    hidden = layers.ReLU()(convolved(layers.Reshape((28, 28, 1))(pixels), 64, 3))
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        strides = filters // hidden.shape[-1]
        shortcut = hidden if strides == 1 else convolved(hidden, filters, 1, strides)
        hidden = convolved(layers.ReLU()(convolved(hidden, filters, 3, strides)), filters, 3)
        hidden = layers.ReLU()(hidden + shortcut)
    model = keras.Model(pixels, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(hidden)))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model
