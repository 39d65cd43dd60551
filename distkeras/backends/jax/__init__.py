"""The JAX backend. See `backends.backend` for what its files must offer."""
