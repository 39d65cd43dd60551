"""A Spark Connect session. This process is only a client, which the executors may or may not be able to reach."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgspec

from distkeras.spark.session import shipping
from distkeras.spark.session.base import Cluster, Fetch
from distkeras.transport.network import address_towards


class ConnectCluster(Cluster):
    def _share(self, parts: Sequence[bytes]) -> Fetch:
        """Upload them as a file, which goes in pieces: Connect has no broadcast, and caps a message at 128 MiB."""
        path = shipping.stored(msgspec.msgpack.encode(parts), ".bin")
        try:
            self._spark.addArtifact(str(path), file=True)
        finally:
            path.unlink(missing_ok=True)
        return partial(_read_artifact, path.name)

    def thread(self, run: Callable[[], None]) -> threading.Thread:
        tags = set(self._spark.getTags())

        def tagged() -> None:
            for tag in tags:
                self._spark.addTag(tag)
            run()

        return threading.Thread(target=tagged, daemon=True)

    def cancel(self) -> None:
        self._spark.interruptTag(self._tag)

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


def _read_artifact(name: str) -> list[bytes]:
    from pyspark import SparkFiles  # which a client-only PySpark lacks

    return msgspec.msgpack.decode(Path(SparkFiles.get(name)).read_bytes())
