"""Layers for the models that distkeras trains. Import this before Keras loads a file that has one."""

from distkeras.layers.dynamic_embedding import DynamicEmbedding
from distkeras.layers.internals import infer_shapes_from_codes

__all__ = ["DynamicEmbedding"]

infer_shapes_from_codes()
