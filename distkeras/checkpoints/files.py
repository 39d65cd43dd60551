"""The files of one folder, on any of Arrow's file systems."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import fs

from distkeras.arrays import spilled
from distkeras.checkpoints.locations import Location, open_location

FAILURES = (OSError, pa.ArrowException)  # what every method of `Files` may raise
DRAFT = re.compile(r"\.draft-[0-9a-f]{8}\.distkeras")
_RENAMING = ("local", "hdfs")  # a store shows an object only once it is whole, and may not be able to move one
_FLAT = ("s3", "gcs")  # have no folders. Making one asks for the bucket, which a role with only a prefix may not do
_READ_BYTES = 2**23
_WAITING_BYTES = 2**26  # Arrow uploads to S3 in the background, and holds all that it has not yet sent


class Stamp(NamedTuple):
    size: int | None
    seconds: float  # when the file was last written, by the clock of the store


class Files:
    """The folder is made when a file is written, and made again if it has vanished."""

    def __init__(self, location: Location) -> None:
        self._system, self.path = open_location(location)
        self.is_local = isinstance(self._system, fs.LocalFileSystem)
        self.is_store = self._system.type_name not in _RENAMING
        self._makes_bucket = "allow_bucket_creation=true" in os.fspath(location)
        self._renames: bool | None = None  # until `probe` has found out

    def listing(self) -> dict[str, Stamp]:
        found = self._system.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return {info.base_name: Stamp(info.size, (info.mtime_ns or 0) / 1e9) for info in found}

    def read(self, name: str) -> bytes:
        with self._system.open_input_stream(self._file(name)) as stream:
            return stream.read()

    def read_spilled(self, name: str) -> Any:
        """Like `read`, but a large file gives a buffer that is spilled, and is no `bytes`."""
        with self._system.open_input_file(self._file(name)) as file:
            return spilled(iter(partial(file.read, _READ_BYTES), b""), file.size())

    def put(self, name: str, pieces: Iterable[Any]) -> None:
        """Write the whole file, or leave none."""
        if self._renames is None and not self.is_store:
            self.probe()
        first = _draft_name() if self._renames else name
        try:
            self.overwrite(first, pieces)
            if self._renames:
                self._system.move(self._file(first), self._file(name))
        except BaseException:
            self.discard(first)
            raise

    def overwrite(self, name: str, pieces: Iterable[Any], *, is_lasting: bool = True) -> None:
        """Write under the file's own name. If it `is_lasting`, wait until it would survive a power cut."""
        if self._makes_bucket or self._system.type_name not in _FLAT:
            self._system.create_dir(self.path)
            self._makes_bucket = False
        path = self._file(name)
        with open(path, "wb") if self.is_local else self._system.open_output_stream(path) as stream:
            waiting = 0
            for piece in pieces:
                waiting += stream.write(piece)
                if waiting > _WAITING_BYTES and self._system.type_name == "s3":
                    stream.flush()
                    waiting = 0
            if self.is_local and is_lasting:
                stream.flush()
                os.fsync(stream.fileno())

    def probe(self) -> None:
        """Raise unless files can be written and deleted, and find out whether they can be renamed."""
        name, other = _draft_name(), _draft_name()
        self.overwrite(name, [b"probe"])
        self._renames = False
        if not self.is_store:
            with suppress(*FAILURES):  # a store that is mounted as a folder
                self._system.move(self._file(name), self._file(other))
                name, self._renames = other, True
        self.delete(name)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._system.delete_file(self._file(name))

    def discard(self, name: str) -> None:
        """Delete a file if that can be done. Windows, for one, keeps a file that somebody is reading."""
        with suppress(*FAILURES):
            self.delete(name)

    def remove_folder(self) -> None:
        """Delete the folder with all that is in it."""
        self._system.delete_dir(self.path)

    def _file(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}"


def _draft_name() -> str:
    return f".draft-{secrets.token_hex(4)}.distkeras"
