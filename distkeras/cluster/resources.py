"""Holds the backend to what Spark has given a task."""

from __future__ import annotations

from pyspark import TaskContext

from distkeras import backends


def configure_backend(threads: int | None = None) -> None:
    context = TaskContext.get()
    gpus = context.resources().get("gpu") if context else None
    backends.load().configure(threads or (context.cpus() if context else 1), gpus.addresses if gpus else [])
