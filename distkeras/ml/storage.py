"""A stage in a folder, on any file system that Spark can write to.

It has Spark's own `metadata`, with `distkerasFormat`, `python` and `sizes` added, and a Parquet `data` of
(`part`, `index`, `bytes`). Its parts, cut into pieces, are `archive/<i>` and `recipe/<i>` for each packed model
(see `model.packing`), and `settings`, a pickled dict. The pickles name Keras's configurations, NumPy arrays,
`model.packing.from_config` and the user's own code, which is stored by value where it cannot be imported. That code
may name any of our classes, so `model.moved` must know every one that has left its module.

Version 2 adds to the recipe what the archive loses, and stores variables outside the model as persistent ids. Version 1
is read by the same code.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader, MLWriter

from distkeras.cluster import internals
from distkeras.cluster.session import cluster_of
from distkeras.errors import DistKerasError
from distkeras.model.moved import unpickled

VERSION = 2
_PYTHON = "{}.{}".format(*sys.version_info)
_PIECE_BYTES = 8 * 2**20


class StageWriter(MLWriter):
    """Everything is packed before anything is overwritten."""

    def __init__(self, stage: Any, models: Sequence[Any], settings: dict[str, Any]) -> None:
        from distkeras.model.packing import pack, pickled

        super().__init__()
        self._stage, self._parts = stage, {"settings": pickled(settings, *models)}
        for index, model in enumerate(models):
            packed = pack(model, settings["options"].get("custom_objects"))
            self._parts |= {f"archive/{index}": packed.archive, f"recipe/{index}": packed.recipe}

    def saveImpl(self, path: str) -> None:
        pieces = [
            {"part": name, "index": index, "bytes": data[start : start + _PIECE_BYTES]}
            for name, data in self._parts.items()
            for index, start in enumerate(range(0, len(data), _PIECE_BYTES))
        ]
        sizes = {name: len(data) for name, data in self._parts.items()}
        with cluster_of(self.sparkSession).own_interpreter():
            extra = {"distkerasFormat": VERSION, "python": _PYTHON, "sizes": sizes}
            DefaultParamsWriter.saveMetadata(self._stage, path, self.sparkSession, extra)
        self.sparkSession.createDataFrame(pa.Table.from_pylist(pieces)).coalesce(1).write.parquet(f"{path}/data")


class StageReader(MLReader[Any]):
    def __init__(self, kind: type, restore: Callable[[list[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._kind, self._restore = kind, restore

    def load(self, path: str) -> Any:
        from distkeras.model.packing import PackedModel, unpack

        metadata = DefaultParamsReader.loadMetadata(path, self.sparkSession)
        if metadata["class"] != f"distkeras.ml.{self._kind.__name__}":
            raise DistKerasError(
                f"{path} holds a {metadata['class']}, not a {self._kind.__name__}. Load it with that class."
            )
        if metadata["distkerasFormat"] not in range(1, VERSION + 1):
            raise DistKerasError(
                f"{path} has format version {metadata['distkerasFormat']}, and this release reads up to {VERSION}. "
                "Upgrade distkeras."
            )
        parts: dict[str, bytes] = defaultdict(bytes)
        for row in sorted(self.sparkSession.read.parquet(f"{path}/data").collect()):
            parts[row["part"]] += row["bytes"]
        if {name: len(data) for name, data in parts.items()} != metadata["sizes"]:
            raise DistKerasError(f"{path} is incomplete: some of its `data` is missing. Save or copy it again.")
        has_bytecode = any(b"_make_function" in data for name, data in parts.items() if not name.startswith("archive"))
        if has_bytecode and metadata["python"] != _PYTHON:
            raise DistKerasError(
                f"{path} holds functions compiled by Python {metadata['python']}, which Python {_PYTHON} cannot run. "
                f"Load it with Python {metadata['python']}. Functions in an importable module have no such limit."
            )
        packed = [PackedModel(parts[f"archive/{i}"], parts[f"recipe/{i}"]) for i in range(len(parts) // 2)]
        variables: dict[Any, Any] = {}
        stage = self._restore([unpack(each, variables) for each in packed], unpickled(parts["settings"], variables))
        internals.set_uid(stage, metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        return stage
