"""What one task's rows may use: memory up to a budget, local disk past it, and threads that work ahead."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO

import numpy as np

from distkeras.arrays import raw
from distkeras.errors import RunError


class Space:
    """`progressed` is called during long work on the disk."""

    def __init__(
        self, budget: float = math.inf, folder: str | None = None, progressed: Callable[[], None] = lambda: None
    ) -> None:
        self.budget = self.free = budget
        self.folder = folder or os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or tempfile.gettempdir()
        self.reader = ThreadPoolExecutor(1, "distkeras-rows")
        self._progressed, self._is_closed = progressed, False
        self._files: list[IO[bytes]] = []

    def reserve(self, size: int) -> bool:
        fits = size <= self.free
        self.free -= size * fits
        return fits

    def write(self, file: IO[bytes] | None, data: np.ndarray) -> IO[bytes]:
        """Append to a spill file, or to a new one. It has no name, so it goes when the process does."""
        self._go_on()
        try:
            if file is None:
                file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
                self._files.append(file)
            file.write(raw(data))
            file.flush()
        except OSError as error:
            raise RunError(
                f"A worker's rows exceed its memory budget, and cannot be spilled to {self.folder}: {error.strerror}. "
                "Free disk space, use more workers, or set `ClusterOptions(memory_budget=..., spill_dir=...)`."
            ) from error
        return file

    def read(self, file: IO[bytes], start: int, into: np.ndarray) -> None:
        """The file is not mapped: mapped pages would count towards the limit of the executor's container."""
        self._go_on()
        if into.nbytes and os.preadv(file.fileno(), [raw(into)], start) != into.nbytes:
            raise RunError(f"A worker's spill file in {self.folder} is shorter than what was written to it.")

    def close(self) -> None:
        self._is_closed = True
        self.reader.shutdown(cancel_futures=True)  # which ends at its next read or write
        for file in self._files:
            with suppress(OSError):  # a write that failed is tried again here
                file.close()

    def _go_on(self) -> None:
        if self._is_closed:
            raise RunError("The run has ended.")
        self._progressed()
