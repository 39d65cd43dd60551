"""A Spark Connect session. This process is only a client, which the executors may or may not be able to reach."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from distkeras.cluster import shipping
from distkeras.cluster.base import Cluster, Tasks
from distkeras.transport.network import address_towards


class ConnectCluster(Cluster):
    def share(self, data: bytes) -> Callable[[], bytes]:
        """As a file, which goes up in pieces: Connect has no broadcast, and caps a message at 128 MiB."""
        path = shipping.stored(data, ".bin")
        try:
            self._spark.addArtifact(str(path), file=True)
        finally:
            path.unlink(missing_ok=True)
        return partial(_read_artifact, path.name)

    def cancel(self) -> None:
        self._spark.interruptTag(self._tag)

    def kill_task(self, attempt: int) -> None:
        pass  # a client can only cancel whole jobs

    def tasks(self) -> Tasks:
        return Tasks()

    @contextmanager
    def _tagging(self) -> Iterator[None]:
        inherited = set(self._spark.getTags())
        self._spark.clearTags()  # which gives this thread a set of its own: threads of one pool may share theirs
        for tag in inherited | {self._tag}:
            self._spark.addTag(tag)
        try:
            yield
        finally:
            self._spark.removeTag(self._tag)

    def _hosts(self) -> tuple[str, str]:
        own = address_towards(self._spark.client.host)
        return own, own

    def _slots_now(self) -> int:
        cores = self._spark.range(2**16).selectExpr("spark_partition_id()").distinct().count()
        return cores // int(self._spark.conf.get("spark.task.cpus", "1") or 1)


def _read_artifact(name: str) -> bytes:
    from pyspark import SparkFiles

    return Path(SparkFiles.get(name)).read_bytes()
