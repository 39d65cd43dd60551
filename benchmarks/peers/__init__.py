"""The peers that need an environment of their own. Each is a script that answers requests, a line of JSON each."""

from __future__ import annotations

import json
import os
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

ROOT = Path(__file__).parent.parent.parent
ENVIRONMENTS = Path(os.environ.get("PEER_ENVIRONMENTS", ROOT / ".venvs"))
MOST_RESTARTS = 2  # for one request


class _NoAnswer(Exception):
    pass


class Peer:
    """Starts at the first request, and stays, so that later ones find it warm.

    If it ends, or gives no answer in `patience` seconds, it is started again and asked anew.
    """

    def __init__(self, name: str, patience: float = 120, *, needed: bool = True) -> None:
        self._name, self._patience = name, patience
        self.python, self.script = ENVIRONMENTS / f"peer-{name}/bin/python", Path(__file__).with_name(f"with_{name}.py")
        if needed and not self.python.exists():
            raise SystemExit(f"The peer {name} is not installed. Run `make peers`.")
        self._running: _Process | None = None

    def __enter__(self) -> Peer:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def ask(self, arrays: Mapping[str, Any] | None = None, /, **request: Any) -> dict[str, float]:
        """The peer finds the `arrays` in `data.npz`. Its answer gains the number of `restarts` that it took."""
        for restarts in range(MOST_RESTARTS + 1):
            self._running = self._running or _Process(self.python, self.script)
            try:
                return self._running.ask(arrays, request, self._patience) | {"restarts": restarts}
            except _NoAnswer as error:
                print(f"The peer {self._name} {error}.", flush=True)
                self._stop()
        raise RuntimeError(f"The peer {self._name} has failed {MOST_RESTARTS + 1} times in a row on {request}.")

    def _stop(self) -> None:
        if self._running:
            self._running.kill()
        self._running = None


class _Process:
    """One life of a peer, in a new folder and with a process group of its own."""

    def __init__(self, python: Path, script: Path) -> None:
        own = {"PYSPARK_PYTHON": str(python), "SPARK_LOCAL_IP": "127.0.0.1", "PYTHONPATH": str(ROOT)}
        environment = {name: value for name, value in os.environ.items() if name != "SPARK_HOME"} | own
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._folder, self._answers = tempfile.TemporaryDirectory(), queue.SimpleQueue[dict[str, float]]()
        self._process = subprocess.Popen(
            [python, script], cwd=self._folder.name, env=environment, start_new_session=True, **pipes
        )
        threading.Thread(target=self._read, args=[self._process.stdout], daemon=True).start()

    def ask(self, arrays: Mapping[str, Any] | None, request: dict[str, Any], patience: float) -> dict[str, float]:
        """A child may keep the pipes open after a crash, so only the process itself tells that it has ended."""
        assert self._process.stdin
        if arrays:
            np.savez(Path(self._folder.name, "data.npz"), **arrays)
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{json.dumps(request)}\n".encode())
        deadline = time.monotonic() + patience
        while (status := self._process.poll()) is None:
            with suppress(queue.Empty):
                return self._answers.get(timeout=0.2)
            if time.monotonic() > deadline:
                raise _NoAnswer(f"gave no answer in {patience:g} s")
        raise _NoAnswer(f"ended with status {status}")

    def kill(self) -> None:
        with self._folder, suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                if line.startswith(b"answer "):
                    self._answers.put(json.loads(line.removeprefix(b"answer ")))
