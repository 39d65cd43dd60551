"""Turns a path or a URI, as a user of Spark writes it, into one of Arrow's file systems and a path in that."""

from __future__ import annotations

import hashlib
import os
import re
from typing import overload

import pyarrow as pa
from pyarrow import fs

Location = str | os.PathLike[str]  # a local path, or a URI that may hold credentials
_PUBLIC_OPTIONS = ("allow_bucket_creation=", "endpoint_override=", "region=", "scheme=")
_GCS_RETRY_SECONDS = 20  # by default it tries for a quarter of an hour, also if it has no credentials
_SCHEMES = (
    "The driver itself reads and writes there, through `pyarrow.fs` and not through Spark. Give a path that is mounted "
    "on the driver, or a URI that begins with file:, s3:, s3a:, gs:, hdfs: or, from pyarrow 16 on, abfss: or wasbs:"
)


def open_location(location: Location) -> tuple[fs.FileSystem, str]:
    """Raises OSError, with a text that has no secret, if the location cannot be opened."""
    text = for_arrow(os.fspath(location))
    if not is_uri(text):
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text))
    try:
        return fs.FileSystem.from_uri(text)
    except (OSError, ImportError, ValueError, pa.ArrowException) as error:
        cause = str(error).replace(text, without_secrets(location)).rstrip(".")
        raise OSError(f"{cause}. {_SCHEMES}") from None


def for_arrow(location: str) -> str:
    """Arrow's name for a place that Hadoop or Databricks names otherwise."""
    if not is_uri(location):
        return location
    scheme, _, rest = location.partition(":")
    match scheme.lower():
        case "s3a" | "s3n":
            return f"s3:{rest}"
        case "wasb" | "wasbs":  # Arrow takes `container@account` only with the other of an account's two host names
            return f"abfs{scheme[4:].lower()}:{rest.replace('.blob.core.', '.dfs.core.', 1)}"
        case "abfs" | "abfss" if re.match(r"//[^/]*\.fabric\.microsoft\.com", rest):
            raise OSError("Arrow cannot sign in to OneLake. Give the mounted path, as in /lakehouse/default/Files")
        case "gs" | "gcs" if "retry_limit_seconds=" not in rest:
            return f"{location}{'&' if '?' in rest else '?'}retry_limit_seconds={_GCS_RETRY_SECONDS}"
        case "dbfs":
            return _mounted(rest.strip("/").split("/"))
    return location


def _mounted(parts: list[str]) -> str:
    """Where Databricks mounts a `dbfs:` path. Without the mount, the files would go to a disk that does not last."""
    mount = "/" + "/".join(parts[:4]) if parts[0] == "Volumes" else "/dbfs"
    if not os.path.isdir(mount):
        raise OSError(
            f"this machine has no {mount}, through which Databricks' drivers reach that path. Give a volume that is "
            "mounted here (/Volumes/catalog/schema/volume/run), a local path, or the URI of an object store"
        )
    return "/".join(["", *parts] if parts[0] == "Volumes" else [mount, *parts])


def absolute(location: Location) -> str:
    """The same place for a process with another working folder, or another home."""
    text = os.fspath(location)
    return text if is_uri(text) else os.path.abspath(os.path.expanduser(text))


def is_uri(location: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]+:/", location))


@overload
def within(location: Location, *names: object) -> str: ...
@overload
def within(location: Location | None, *names: object) -> str | None: ...
def within(location: Location | None, *names: object) -> str | None:
    """A folder inside another. Different names never give the same one, even where case does not count."""
    if location is None:
        return None
    text = os.fspath(location)
    path, separator, query = text.partition("?") if is_uri(text) else (text, "", "")
    return "/".join([path.rstrip("/"), *(_safe(str(name)) for name in names)]) + separator + query


def without_secrets(location: Location) -> str:
    text = os.fspath(location)
    if not is_uri(text):
        return text
    path, _, query = re.sub(r"://[^/@:]*:.*@", "://", text).partition("?")
    options = "&".join(option for option in query.split("&") if option.startswith(_PUBLIC_OPTIONS))
    return f"{path}?{options}" if options else path


def _safe(name: str) -> str:
    if re.fullmatch(r"[a-z0-9-]{1,60}", name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', name)[:60]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
