"""Reads the error with which Spark gave a job up."""

from __future__ import annotations

import re

from distkeras.errors import RunError
from distkeras.transport.inbox import Dismissed


def failure_of(error: Exception, job: str) -> RunError:
    """Spark's error, less its Java frames."""
    lines = re.split("Driver stacktrace|JVM stacktrace", str(error))[0].strip().splitlines()
    text = "\n".join(line for line in lines if not line.startswith(("\tat ", "\t... ")))
    return RunError(f"The Spark job of {job} failed:\n{text}")


def lost_a_process(error: Exception) -> bool:
    """Whether Spark gave a job up over a dead Python worker or executor, rather than over an error in it."""
    worker = "exited unexpectedly|failed to connect back|Connection reset|Broken pipe"
    dismissed = f"{Dismissed.__module__}.{Dismissed.__name__}"
    return bool(re.search(f"{worker}|{dismissed}|ExecutorLostFailure|FetchFailed", str(error)))
