"""Embedding tables that are trained and exchanged a row at a time."""
