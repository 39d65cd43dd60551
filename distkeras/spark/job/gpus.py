"""Limits the backend to a task's GPUs and threads."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyspark import TaskContext

from distkeras import backends
from distkeras.backends import cards
from distkeras.backends.cards import VISIBLE
from distkeras.backends.registry import Backend
from distkeras.errors import RunError
from distkeras.spark.session.base import POOL

_OF_EXECUTOR = "DISTKERAS_EXECUTOR_GPUS"  # keeps what VISIBLE was before this Python worker changed it
_MOST_PROCESSES = 1024  # in one pool of Python workers
_locks: list[Any] = []  # which this process holds until it ends


def configure_backend(threads: int | None = None) -> None:
    context = TaskContext.get()
    gpus = context.resources().get("gpu") if context else None
    backend = backends.load()
    if gpus and gpus.addresses:
        _see_only(gpus.addresses, backend)
    elif context and not backend.has_started() and len(choice := cards.listed(os.environ.get(VISIBLE))) > 1:
        os.environ.setdefault(_OF_EXECUTOR, os.environ.get(VISIBLE, ""))
        os.environ[VISIBLE] = _least_used(choice)
    backend.configure(threads or (math.ceil(context.cpus()) if context else 1))


def cards_of_executor() -> list[str]:
    """The cards that this Python worker saw when it started."""
    if _OF_EXECUTOR in os.environ:
        return cards.listed(os.environ[_OF_EXECUTOR] or None)
    return cards.listed(os.environ.get(VISIBLE))


def _least_used(choice: Sequence[str]) -> str:
    """Take a card where Spark hands out none, as on a local master. No card is taken twice while another is free.

    A Python worker keeps its card for as long as it lives, and says so to the others of its pool with a lock on a file.
    """
    from filelock import FileLock, Timeout  # other executors do without it

    folder = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0] or tempfile.gettempdir()
    for turn in range(_MOST_PROCESSES):
        lock = FileLock(Path(folder, f"distkeras-gpu-{os.environ.get(POOL, 'all')}-{turn}"), thread_local=False)
        with suppress(Timeout):
            lock.acquire(timeout=0)
            _locks.append(lock)
            return choice[turn % len(choice)]
    return choice[os.getpid() % len(choice)]  # the file system grants no lock


def _see_only(addresses: Sequence[str], backend: Backend) -> None:
    """Spark names a task's GPUs, but leaves all of them visible."""
    visible = os.environ.get(VISIBLE)
    of_executor = os.environ.setdefault(_OF_EXECUTOR, visible or "").replace(",", " ").split()
    wanted = ",".join(_card(address, of_executor) if of_executor else address for address in addresses)
    taken = backend.gpus() if backend.has_started() else 0
    if visible != wanted and taken and (taken > 1 or visible is not None):
        raise RunError(
            f"Spark gave this task GPU {wanted}, but reused a Python worker in which {backends.in_use()} has already "
            f"taken {f'GPU {visible}' if visible else 'every GPU'}. Set `spark.python.worker.reuse=false`, or give "
            "each executor one GPU."
        )
    if not of_executor:  # Spark's discovery script has its numbers from nvidia-smi, and CUDA counts the fastest first
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    os.environ[VISIBLE] = wanted


def _card(address: str, visible: Sequence[str]) -> str:
    """A discovery script gives either the visible cards' own names or their positions, and a task cannot tell which.

    So a card's name means that card, and the other positions share out the other cards. Either way, two addresses
    never mean one card.
    """
    if address in visible:
        return address
    positions = list(map(str, range(len(visible))))
    others = [each for each in positions if each not in visible], [each for each in visible if each not in positions]
    if card := dict(zip(*others, strict=False)).get(address):
        return card
    raise RunError(
        f"Spark gave this task GPU {address}, but its executor has {VISIBLE}={','.join(visible)}. Have "
        "`spark.executor.resource.gpu.discoveryScript` list only those, or unset the variable."
    )
