"""JAX compiles a program for each number of rows, so those are rounded up."""

from __future__ import annotations

import jax

from distkeras.backends.common.resizing import Resizer


class RoundingResizer(Resizer):
    def key_dtype(self) -> str:
        return "int64" if jax.config.jax_enable_x64 else "int32"

    def room(self, rows: int, usual: int) -> int:
        """It does not depend on earlier calls, so a worker that is replaced computes the same bits."""
        return 1 << (max(rows, usual) - 1).bit_length()
