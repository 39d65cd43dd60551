"""A `.keras` file that a later Keras wrote, as when a stage goes from a laptop to a managed cluster."""

from __future__ import annotations

import inspect
import io
import json
import zipfile
from typing import Any

import keras
from packaging.version import Version


def later_version(archive: bytes) -> str | None:
    """Of the Keras that wrote it, if that is later than this one."""
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        version = json.loads(files.read("metadata.json"))["keras_version"]
    return version if Version(version) > Version(keras.__version__) else None


def without_unused_arguments(archive: bytes) -> bytes:
    """Keras refuses an argument that it does not know, even if it was left at its default."""
    rewritten = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(rewritten, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(name, json.dumps(json.loads(data, object_hook=_known)) if name == "config.json" else data)
    return rewritten.getvalue()


def _known(entry: dict[str, Any]) -> dict[str, Any]:
    module, config = str(entry.get("module")), entry.get("config")
    kind: Any = keras if module.partition(".")[0] == "keras" else None
    for name in (*module.split(".")[1:], str(entry.get("class_name"))):
        kind = getattr(kind, name, None)
    if not (isinstance(kind, type) and isinstance(config, dict)):
        return entry
    names = {name for base in kind.__mro__ for name in inspect.signature(base.__init__).parameters}  # type: ignore[misc]
    defaults = {"lora_alpha": config.get("lora_rank")}  # that of all others is None
    return entry | {"config": {k: v for k, v in config.items() if k in names or v != defaults.get(k)}}
