"""How synchronous workers divide the rows of the tables among them, and exchange those that a step looks up."""

from distkeras.embeddings.sharding.owners import OwnedRows

__all__ = ["OwnedRows"]
