"""Keras's `adapt`, computed in Spark."""
