"""The PyTorch backend. See `backends.registry` for what its files must offer."""
