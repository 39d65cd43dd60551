"""Checkpoints: what they hold, their bytes, and their folder."""
