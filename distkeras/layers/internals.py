"""Puts one layer in the place of another, which Keras has no public way to do."""

from __future__ import annotations

import keras


def become(layer: keras.Layer, other: keras.Layer) -> None:
    """Turn a layer into another in place, so that every graph, list and closure that has it has the other."""
    other._inbound_nodes[:0] = layer._inbound_nodes
    object.__setattr__(layer, "__class__", type(other))
    object.__setattr__(layer, "__dict__", vars(other))
