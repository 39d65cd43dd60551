"""Layers for the models that distkeras trains. Import this before Keras loads a file that has one."""

from distkeras.layers.dynamic_embedding import DynamicEmbedding

__all__ = ["DynamicEmbedding"]
