"""All that decides a run beside its seed, as digests of parts that have names a user knows."""

from __future__ import annotations

import hashlib
import os
import platform
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

import keras
import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from distkeras import backends
from distkeras.analysis.results.code import release_of
from distkeras.analysis.results.fingerprint import Fingerprint, digest_of
from distkeras.analysis.results.internals import global_seed
from distkeras.checkpoints.locations import without_secrets
from distkeras.model.inputs.signature import Signature
from distkeras.model.inspection import is_from_keras
from distkeras.simulation.cluster import SimulatedCluster
from distkeras.spark.frames.collect import LocalData
from distkeras.spark.frames.holdout import is_column, marked
from distkeras.spark.frames.projection import project
from distkeras.spark.frames.schema import is_frame
from distkeras.spark.session.detect import cluster_of
from distkeras.spark.session.settings import setting
from distkeras.trainers.base import BaseTrainer, signature_of

_WITHOUT_EFFECT = {"keras_model", "seed", "verbose", "resume", "master_port", "table_dir"}
_OF_THE_CLUSTER = {"cluster", "redis_url", "checkpoint_dir"}  # see `_cluster`
_SPARK_SETTINGS = ("spark.executor.cores", "spark.executor.instances", "spark.task.cpus")
_LARGEST_READ = 2**28  # a larger file counts by its size and its time of change
DRAWN = "the weights that were drawn at random"
WRITTEN = "written"  # in place of the digest of a file that the run has changed: that is its output, not its input


@dataclass(frozen=True)
class Key:
    """What decides a trainer's runs.

    Attributes:
        parts: A digest for each part.
        doubts: What could not be read. With any, the key equals no other.
        texts: The strings that the trainer reaches, which may be the paths of files.
        files: A digest of each such file, by its path.
    """

    parts: Mapping[str, str]
    doubts: Sequence[str]
    texts: Collection[str]
    files: Mapping[str, str]

    @classmethod
    def of(cls, trainer: BaseTrainer, weights: Sequence[np.ndarray], drawn: Sequence[int], task: Task) -> Key:
        """`weights` take the place of the model's own. Those at the places `drawn` were drawn at random."""
        left_out = _WITHOUT_EFFECT | _OF_THE_CLUSTER | {each.name for each in fields(trainer) if not each.init}
        options = {f"`{name}`": value for name, value in vars(trainer).items() if name not in left_out}
        model, places = trainer.keras_model, set(drawn)
        parts = {
            "the model": model,
            "the kind of trainer": type(trainer),
            **options,
            "the first weights": [None if place in places else value for place, value in enumerate(weights)],
            DRAWN: [weights[place] for place in drawn],
            "the cluster": _cluster(trainer, task),
            "the backend's settings": _settings(),
            "the versions": _versions(),
        }
        found = Fingerprint(parts, without_values=model.weights)
        texts = found.texts - _outputs(trainer)
        files = {path: _digest_of_file(path) for path in stamps(texts)}
        return cls(found.digests | task.digests(trainer), found.doubts, texts, files)

    @property
    def of_checkpoints(self) -> str:
        """A short digest of it all. A checkpoint brings its own draw of the weights, so only the global seed counts."""
        return short_digest([sorted({**self.parts, DRAWN: global_seed()}.items()), self.files])

    def to_json(self, before: Mapping[str, Any]) -> dict[str, Any]:
        """What is kept with a run that has just ended. `before` has the `stamps` of the texts when it began."""
        written = {path: WRITTEN for path, stamp in stamps(self.texts).items() if stamp != before.get(path)}
        files = {short_digest(path): digest for path, digest in {**self.files, **written}.items()}
        return {"parts": self.parts, "files": files}

    def differences(self, kept: Mapping[str, Any]) -> list[str]:
        """What is not as in the result of `to_json`."""
        theirs, files = kept["parts"], {path: digest for path, digest in kept["files"].items() if digest != WRITTEN}
        parts = [part for part in {**self.parts, **theirs} if self.parts.get(part) != theirs.get(part)]
        for path, digest in self.files.items():
            files.pop(short_digest(path), None)
            if kept["files"].get(short_digest(path)) not in (digest, WRITTEN):
                parts.append(f"the file {path}")
        return [*parts, "a file that is gone"] if files else parts


class Task:
    """What all trainers of a comparison have in common."""

    def __init__(self, data: Any, validation: Any, simulated: SimulatedCluster | None) -> None:
        self.data, self.validation, self.simulated = data, validation, simulated
        self._by_columns: dict[tuple[Any, ...], dict[str, str]] = {}

    def digests(self, trainer: BaseTrainer) -> dict[str, str]:
        """Digest the rows as that trainer reads them: their order may depend on the columns that Spark is asked for."""
        signature = signature_of(trainer).for_table(LocalData.of(self.data, "data").has_column)
        columns = (signature.is_raw, *signature.columns) if is_frame(self.data) or is_frame(self.validation) else ()
        if columns not in self._by_columns:
            if is_column(self.validation):
                rows, held_out = _digest_of_frame(marked(self.data, signature, self.validation)), "column"
            else:
                rows = _digest_of_rows(self.data, signature, "training")
                held_out = _digest_of_rows(self.validation, signature, "validation")
            self._by_columns[columns] = {"the rows or their order": rows, "`validation`": held_out}
        return self._by_columns[columns]


def short_digest(plain: Any) -> str:
    return hashlib.sha256(ascii(plain).encode()).hexdigest()[:16]


def stamps(texts: Collection[str]) -> dict[str, tuple[int, int]]:
    """The size and the time of change of each file that one of the texts names."""
    found = {text: os.stat(text) for text in sorted(texts) if os.path.isfile(text) and os.access(text, os.R_OK)}
    return {path: (status.st_size, status.st_mtime_ns) for path, status in found.items()}


def _outputs(trainer: BaseTrainer) -> set[str]:
    """The paths that Keras's own callbacks write to, among their other strings."""
    values = [
        each for callback in trainer.callbacks or () if is_from_keras(callback) for each in vars(callback).values()
    ]
    return {str(each) for each in values if isinstance(each, str | os.PathLike)}


def _digest_of_file(path: str) -> str:
    if os.path.getsize(path) > _LARGEST_READ:
        return short_digest(stamps([path]))
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _versions() -> list[str]:
    packages = "distkeras", "keras", keras.config.backend(), "numpy", "pyspark"
    return [platform.python_version(), *map(release_of, packages)]


def _settings() -> list[Any]:
    config = keras.config
    of_keras = config.floatx(), config.epsilon(), config.image_data_format(), config.dtype_policy().name
    return [config.backend(), *of_keras, backends.load().settings.current()]


def _cluster(trainer: BaseTrainer, task: Task) -> list[Any]:
    """What decides a run's workers and its times. Addresses do not, and change whenever a cluster is restarted."""
    options = replace(trainer.cluster, driver_host=None, worker_host=None, ports=None)
    if task.simulated or not is_frame(task.data):
        return [task.simulated, options]
    spark, urls = task.data.sparkSession, getattr(trainer, "redis_url", None) or ()
    master = setting(spark, "spark.master")
    return [
        options,
        trainer.num_workers or cluster_of(spark).workers(None, options.start_timeout),
        (master, os.cpu_count()) if master.startswith("local") else master.partition(":")[0],
        [setting(spark, name) for name in _SPARK_SETTINGS],
        [without_secrets(url) for url in ([urls] if isinstance(urls, str) else urls)],
        trainer.checkpoint_dir is None,  # writing checkpoints takes time
    ]


def _digest_of_rows(data: Any, signature: Signature, table: str) -> str:
    """`data` is a DataFrame, arrays or a fraction."""
    if is_frame(data):
        return _digest_of_frame(project(data, signature.columns, table, raw=signature.is_raw))
    return digest_of(float(data) if isinstance(data, Real) else keras.tree.map_structure(_as_numbers, data))


def _as_numbers(part: Any) -> Any:
    return np.asarray(part) if hasattr(part, "shape") else part


def _digest_of_frame(frame: DataFrame) -> str:
    """Sum each row's hash, and that times the row's position. So the order counts, and the partitions do not."""
    frame = frame.toDF(*map(str, range(len(frame.columns))))
    # Spark's hash passes over a null, and takes no map.
    values = [F.to_json(F.struct(name)) if "map<" in kind else F.col(name) for name, kind in frame.dtypes]
    nulls = [F.isnull(name) for name in frame.columns]
    rows = frame.select(
        F.spark_partition_id().alias("partition"),
        F.monotonically_increasing_id().bitwiseAND(2**33 - 1).cast("decimal(10,0)").alias("place"),
        F.shiftright(F.xxhash64(*values, *nulls), 16).cast("decimal(15,0)").alias("hash"),
    )
    sums = rows.groupBy("partition").agg(F.count("*"), F.sum("hash"), F.sum(F.col("hash") * F.col("place")))
    start = total = by_position = 0
    for _, count, hashes, by_place in sorted(sums.collect()):
        by_position += int(by_place) + start * int(hashes)
        start, total = start + count, total + int(hashes)
    return digest_of([frame.dtypes, total, by_position])
