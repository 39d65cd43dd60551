"""The peers that need an environment of their own. Each is a script that answers requests, a line of JSON each."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from distkeras import datasets

ROOT = Path(__file__).parent.parent.parent
ENVIRONMENTS = Path(os.environ.get("PEER_ENVIRONMENTS", ROOT / ".venvs"))


@contextmanager
def peer(name: str) -> Iterator[Callable[..., dict[str, float]]]:
    """Start it with Fashion-MNIST. It stays, so that later requests find it warm."""
    python = ENVIRONMENTS / f"peer-{name}/bin/python"
    if not python.exists():
        raise SystemExit(f"The peer {name} is not installed. Run `make peers`.")
    environment = {**os.environ, "PYSPARK_PYTHON": str(python), "SPARK_LOCAL_IP": "127.0.0.1", "PYTHONPATH": str(ROOT)}
    environment.pop("SPARK_HOME", None)
    with tempfile.TemporaryDirectory() as folder:
        (x, y), (x_test, y_test) = datasets.fashion_mnist_arrays()
        np.savez(Path(folder, "data.npz"), x=x, y=y, x_test=x_test, y_test=y_test)
        command = [python, Path(__file__).with_name(f"with_{name}.py")]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:

            def ask(**request: Any) -> dict[str, float]:
                assert process.stdin and process.stdout
                print(json.dumps(request), file=process.stdin)
                for line in process.stdout:
                    if line.startswith("answer "):
                        return json.loads(line.removeprefix("answer "))
                raise RuntimeError(f"The peer {name} has ended.")

            yield ask
