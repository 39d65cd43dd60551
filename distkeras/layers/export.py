"""Turns a model with tables into one that Keras can run, save and train by itself."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any

import keras
import numpy as np

from distkeras import checks
from distkeras.embeddings.rows import Rows, Table
from distkeras.errors import ModelError
from distkeras.layers.dynamic_embedding import DynamicEmbedding, IsNotEmpty
from distkeras.layers.internals import become
from distkeras.model import internals
from distkeras.model.inspection import is_from_keras
from distkeras.replication.clone import copy_of


def export(model: keras.Model, max_rows: int | None = None) -> keras.Model:
    """A copy of the model in which each `DynamicEmbedding` is a lookup and an `Embedding` of Keras.

    An id that it has no row for gives zeros. If the model is compiled, so is the copy, with a new optimizer.

    Args:
        model: It is left as it is.
        max_rows: How many ids of each table to keep: those that training has seen most often. By default all.
    """
    checks.instance("model", model, keras.Model, "a Keras model")
    checks.integer("max_rows", max_rows, optional=True)
    copy = copy_of(model, {}).model
    arguments = internals.compile_arguments(copy)
    for layer in _holders(copy):
        if isinstance(layer, DynamicEmbedding):
            become(layer, _in_keras_layers(layer, max_rows))
        elif internals.input_structure(layer) is not None and is_from_keras(type(layer)):
            become(layer, _rebuilt(layer))
    if not all(layer.supports_jit for layer in internals.all_layers(copy)):
        copy.jit_compile = False
    if arguments and not copy.compiled:  # it has been rebuilt
        internals.compile_plainly(copy, arguments | {"jit_compile": copy.jit_compile})
    return copy


@keras.saving.register_keras_serializable("distkeras")
class LookupAndEmbedding(keras.Layer):
    """Takes a table's place inside a layer or a model of the user's own class, where there is no graph to rebuild."""

    def __init__(self, lookup: keras.Layer, embedding: keras.layers.Embedding, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.lookup, self.embedding = lookup, embedding
        self.output_dim, self.mask_zero = embedding.output_dim, embedding.mask_zero
        self.supports_masking, self.autocast = embedding.mask_zero, False

    def build(self, input_shape: Any) -> None:
        self.embedding.build(input_shape)

    def call(self, inputs: Any) -> Any:
        return self.embedding(self.lookup(inputs))

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return self.embedding.compute_mask(self.lookup(inputs)) if self.mask_zero else None

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return self.embedding.compute_output_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"lookup": self.lookup, "embedding": self.embedding}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> LookupAndEmbedding:
        inner = {name: keras.saving.deserialize_keras_object(config[name]) for name in ("lookup", "embedding")}
        return cls(**config | inner)


def _holders(model: keras.Model) -> list[keras.Layer]:
    """The tables and the layers that hold one, each after all that are inside it."""
    inside = {layer: internals.all_layers(layer) for layer in internals.all_layers(model)}
    holders = [layer for layer, inner in inside.items() if any(isinstance(each, DynamicEmbedding) for each in inner)]
    return sorted(holders, key=lambda layer: len(inside[layer]))


def _in_keras_layers(layer: DynamicEmbedding, max_rows: int | None) -> LookupAndEmbedding:
    if (table := layer.table) is None:
        raise ModelError(
            f"Layer {layer.name!r} has not been trained, so it has no rows to export. Export the model that a "
            "trainer's `train` returns."
        )
    has_texts = table.format.has_texts
    padding = (b"" if has_texts else 0) if layer.mask_zero else None
    rows = _commonest(table, max_rows, padding)
    tokens = [_as_text(layer, each) for each in rows.ids] if has_texts else rows.ids.tolist()
    unknown, spare = _unused(set(tokens), has_texts)
    lookup = (keras.layers.StringLookup if has_texts else keras.layers.IntegerLookup)(
        vocabulary=tokens or [spare],  # Keras takes no empty one
        oov_token=unknown,
        mask_token="" if padding == b"" else padding,
        name=f"{layer.name}_lookup",
    )
    vectors = np.zeros((lookup.vocabulary_size(), layer.output_dim), layer.variable_dtype)
    vectors[len(vectors) - len(rows) :] = rows.vectors
    options = {"dtype": layer.dtype_policy, "trainable": layer.trainable, "name": layer.name}
    embedding = keras.layers.Embedding(
        *vectors.shape, "zeros", mask_zero=layer.mask_zero, activity_regularizer=layer.activity_regularizer, **options
    )
    both = LookupAndEmbedding(lookup, embedding, **options)
    both.build((None,))
    embedding.set_weights([vectors])
    return both


def _commonest(table: Table, most: int | None, padding: Any) -> Rows:
    """The rows by falling count, and then in the table's order. About twice `most` are held at a time."""

    def best(parts: list[Rows]) -> Rows:
        rows = Rows.end_to_end(parts)
        return rows[np.argsort(-rows.counts, kind="stable")[:most]]

    parts = [table.find(Rows.empty(table.format).ids, state=False)]
    for block in table.blocks(state=False):
        parts.append(block[block.made if padding is None else block.made & (block.ids != padding)])
        if most and sum(map(len, parts)) > 2 * most:
            parts = [best(parts)]
    return best(parts)


def _as_text(layer: DynamicEmbedding, token: bytes) -> str:
    text = token.decode(errors="replace")
    if text.encode() != token or text.endswith("\0"):  # which NumPy drops from Keras's vocabulary
        raise ModelError(
            f"Layer {layer.name!r} has the id {token!r}, which Keras's StringLookup cannot keep. Train on ids that "
            "are UTF-8 text, as `F.hex` or `F.base64` makes of a binary column."
        )
    return text


def _unused(tokens: Collection[Any], has_texts: bool) -> list[Any]:
    """Two tokens that are no ids. The first is Keras's usual one for an unknown id, if that is free."""
    candidates = (f"[UNK{number or ''}]" if has_texts else -1 - number for number in itertools.count())
    return list(itertools.islice((each for each in candidates if each not in tokens), 2))


def _rebuilt(model: keras.Model) -> keras.Model:
    """The same graph of the same layers, in which each lookup and each `Embedding` is a layer by itself."""
    if isinstance(model, keras.Sequential):
        (first,) = model.inputs
        layers = [keras.Input(batch_shape=first.shape, dtype=first.dtype, name=first.name)]
        for layer in model.layers:
            layers += [layer.lookup, layer.embedding] if isinstance(layer, LookupAndEmbedding) else [layer]
        rebuilt = keras.Sequential(layers, name=model.name)
    else:
        view = internals.uncompiled_view(model)
        rebuilt = keras.models.clone_model(view, model.input, lambda layer: layer, call_function=_call)
    internals.set_layer_trainable(rebuilt, model.trainable)
    return rebuilt


def _call(operation: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(operation, LookupAndEmbedding):
        return operation.embedding(operation.lookup(*args, **kwargs))
    if isinstance(operation, IsNotEmpty):
        (ids,) = args
        if ids.dtype == "string":
            lookup = keras.layers.StringLookup(vocabulary=["any"], mask_token="")
        else:
            lookup = keras.layers.IntegerLookup(vocabulary=[1], mask_token=0)
        return keras.ops.not_equal(lookup(ids), 0)
    return operation(*args, **kwargs)
