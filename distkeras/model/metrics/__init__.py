"""Combines the state of metrics over compiled calls, workers and partitions."""
