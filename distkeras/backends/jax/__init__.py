"""The JAX backend. See `backends.registry` for what its files must offer."""
