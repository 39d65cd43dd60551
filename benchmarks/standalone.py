"""A standalone Spark master, its workers and a Redis server, each on a host of its own."""

from __future__ import annotations

import os
import secrets
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pyspark

from benchmarks.hosts import OWN_ADDRESS, Host, lay_networks
from distkeras.centre.redis.server import find_program

SPARK_HOME = Path(pyspark.__file__).parent
SECURITY = {
    "spark.authenticate": "true",
    "spark.authenticate.secret": "for-tests",
    "spark.network.crypto.enabled": "true",
}


class Standalone:
    """Each worker has one core, and claims two GPUs that do not exist. Applications need `SECURITY`."""

    def __init__(self, stack: ExitStack, folder: Path, workers: int) -> None:
        lay_networks()
        os.environ.update(SPARK_LOCAL_IP=OWN_ADDRESS, SPARK_HOME=str(SPARK_HOME), PYSPARK_PYTHON=sys.executable)
        self._stack, self._folder = stack, folder
        master, self.redis_host, *self.workers = (Host(stack, number) for number in range(2, workers + 4))
        self.master_url, password = f"spark://{master.address}:7077", secrets.token_hex(8)
        self.redis_url = f"redis://:{password}@{self.redis_host.address}:6379"
        self._start(self.redis_host, find_program(), "--save", "", "--requirepass", password)
        (folder / "gpus.json").write_text(
            '[{"id": {"componentName": "spark.worker", "resourceName": "gpu"}, "addresses": ["5", "6"]}]'
        )
        gpus = {"spark.worker.resource.gpu.amount": "2", "spark.worker.resourcesFile": folder / "gpus.json"}
        (folder / "spark.conf").write_text("".join(f"{name} {value}\n" for name, value in (SECURITY | gpus).items()))
        self._spark(master, "master.Master", "--host", master.address, "--properties-file", folder / "spark.conf")
        _await_port(master.address, 7077)
        for host in self.workers:
            place = "--work-dir", folder / f"work-{host.number}", "--properties-file", folder / "spark.conf"
            self._spark(host, "worker.Worker", "--cores", 1, "--memory", "2g", *place, self.master_url)

    def host_of(self, pid: int) -> Host:
        return next(host for host in self.workers if host.holds(pid))

    def _spark(self, host: Host, program: str, *arguments: object) -> None:
        self._start(host, SPARK_HOME / "bin/spark-class", f"org.apache.spark.deploy.{program}", *arguments)

    def _start(self, host: Host, *command: object) -> None:
        log = self._stack.enter_context((self._folder / f"host-{host.number}.log").open("w"))
        environment = {
            **os.environ,
            "SPARK_LOCAL_IP": host.address,
            "SPARK_LOCAL_HOSTNAME": host.address,
            "SPARK_LOCAL_DIRS": str(self._folder / f"local-{host.number}"),
            "FAST_ADDRESS": host.address.replace("10.77.", "10.78."),
        }
        host.start(*command, env=environment, cwd=self._folder, stdout=log, stderr=log)


def _await_port(address: str, port: int) -> None:
    deadline = time.monotonic() + 120
    while True:
        try:
            return socket.create_connection((address, port), timeout=5).close()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
