"""Limits the backend to the GPUs and threads that Spark has given a task."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

from pyspark import TaskContext

from distkeras import backends
from distkeras.backends.registry import Backend
from distkeras.errors import RunError

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_OF_EXECUTOR = "DISTKERAS_EXECUTOR_GPUS"  # keeps what _VISIBLE was before this Python worker's first task


def configure_backend(threads: int | None = None) -> None:
    context = TaskContext.get()
    gpus = context.resources().get("gpu") if context else None
    backend = backends.load()
    if gpus and gpus.addresses:
        _see_only(gpus.addresses, backend)
    backend.configure(threads or (math.ceil(context.cpus()) if context else 1))


def _see_only(addresses: Sequence[str], backend: Backend) -> None:
    """Spark names a task's GPUs, but leaves all of them visible."""
    visible = os.environ.get(_VISIBLE)
    of_executor = os.environ.setdefault(_OF_EXECUTOR, visible or "")
    wanted = ",".join(_card(address, of_executor.split(",")) if of_executor else address for address in addresses)
    taken = backend.gpus() if backend.has_started() else 0
    if visible != wanted and taken and (taken > 1 or visible is not None):
        raise RunError(
            f"Spark gave this task GPU {wanted}, but reused a Python worker in which {backends.in_use()} has already "
            f"taken {f'GPU {visible}' if visible else 'every GPU'}. Set `spark.python.worker.reuse=false`, or give "
            "each executor one GPU."
        )
    os.environ[_VISIBLE] = wanted


def _card(address: str, cards: Sequence[str]) -> str:
    """An address counts among the cards that the executor sees. A discovery script may also give a card's own name."""
    if address.isdigit() and int(address) < len(cards):
        return cards[int(address)]
    if address in cards:
        return address
    raise RunError(
        f"Spark gave this task GPU {address}, but its executor has {_VISIBLE}={','.join(cards)}. Have "
        "`spark.executor.resource.gpu.discoveryScript` count those from 0, or unset the variable."
    )
