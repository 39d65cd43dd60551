"""Bytes that are stored in small pages, each with a check, so that any few of them can be read and trusted.

Arrow's and Parquet's readers take a whole batch of rows to give one. A memory map would count every page that it has
touched as the process's own, and kills the process if the file is cut short.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from pyarrow import fs

from distkeras.checkpoints.files import FAILURES
from distkeras.checkpoints.locations import without_secrets
from distkeras.errors import DistKerasError

PAGE_BYTES = 4096
_PAYLOAD = PAGE_BYTES - 8  # the rest is the check
_BYTES_AT_ONCE = 2**23
_REMOTE_PAGES = 16  # are fetched and cached together, since a request to a store takes as long as many pages do
_CACHED = 2**10  # such groups, in all: 64 MB
_REQUESTS = 16  # at the same time

_cache: OrderedDict[tuple[str, str, int], bytes] = OrderedDict()  # by folder, name and number; the files never change
_cache_lock = threading.Lock()


class TableFileError(DistKerasError, OSError):
    """A file of a table cannot be written, or is missing or damaged."""


@contextmanager
def naming(action: str, folder: str, remedy: str = "") -> Iterator[None]:
    """Turn what a file system raises into an error that says where, and has no credentials."""
    try:
        yield
    except DistKerasError:
        raise
    except FAILURES as error:
        place = without_secrets(folder)
        cause = str(error).replace(folder, place).rstrip(".")
        raise TableFileError(f"Could not {action} in {place}: {cause}. {remedy}".rstrip()) from None


def paged(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """Yield the pages that hold those bytes, several at a time."""
    rest, first = b"", 0
    for piece in pieces:
        data = rest + piece
        count = len(data) // _PAYLOAD
        yield _pages(data, first, count)
        rest, first = data[count * _PAYLOAD :], first + count
    if rest:
        yield _pages(rest.ljust(_PAYLOAD, b"\0"), first, 1)


class PagedFile:
    """Reads what `paged` has stored. It holds no file open between calls. Raises what the file system raises."""

    def __init__(self, system: fs.FileSystem, path: str, nbytes: int, folder: str) -> None:
        self._system, self._path, self._nbytes, self._folder = system, path, nbytes, folder
        self._is_local = isinstance(system, fs.LocalFileSystem)
        self._fetched_bytes = PAGE_BYTES * (1 if self._is_local else _REMOTE_PAGES)

    def open(self) -> pa.NativeFile:
        file = self._system.open_input_file(self._path)
        if (size := file.size()) != self._nbytes:
            file.close()
            raise OSError(f"it is damaged: it has {size:,} bytes, and should have {self._nbytes:,}")
        return file

    def records(self, starts: np.ndarray, length: int) -> np.ndarray:
        """That many bytes from each start, as a row of uint8. Ascending starts are read fastest."""
        records = np.empty((len(starts), length), np.uint8)
        for chosen, data, offsets in self._spans(starts, starts + length):
            records[chosen] = sliding_window_view(data, length)[offsets]
        return records

    def texts(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The `bytes` of each length at each start."""
        texts, present = np.full(len(starts), b"", object), np.flatnonzero(lengths)
        starts, lengths = starts[present], lengths[present]
        for chosen, data, offsets in self._spans(starts, starts + lengths):
            whole, ends = data.tobytes(), offsets + lengths[chosen]
            texts[present[chosen]] = [whole[a:b] for a, b in zip(offsets.tolist(), ends.tolist(), strict=True)]
        return texts

    def _spans(self, starts: np.ndarray, stops: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """For some of the spans at a time, yield which they are, bytes that hold them, and their offsets in those."""
        if not len(starts):
            return
        gaps = np.minimum(np.abs(starts - np.append(starts[0], stops[:-1])), 2 * self._fetched_bytes)
        turns = np.cumsum(gaps + stops - starts) // _BYTES_AT_ONCE
        for first, last in _runs(np.diff(turns) > 0):
            chosen = slice(first, last)
            pages = covered(starts[chosen] // _PAYLOAD, (stops[chosen] - 1) // _PAYLOAD + 1)
            page, offset = np.divmod(starts[chosen], _PAYLOAD)
            yield chosen, self._read(pages), np.searchsorted(pages, page) * _PAYLOAD + offset

    def _read(self, pages: np.ndarray) -> np.ndarray:
        if pages[0] < 0 or (pages[-1] + 1) * PAGE_BYTES > self._nbytes:
            raise OSError("it is not the file that the table names")
        if self._is_local:  # the operating system has the cache
            with self.open() as file:
                data = b"".join([file.read_at(*span) for span in _requests(pages, PAGE_BYTES)])
        else:
            data = self._read_remote(pages)
        if len(data) != len(pages) * PAGE_BYTES:
            raise OSError("it is damaged: it ends early")
        words = np.frombuffer(data, "<u8").reshape(len(pages), -1)
        if (words[:, -1] != _checks(words, pages)).any():
            with _cache_lock:  # so that a file which has been put right is read again
                _cache.clear()
            raise OSError("it is damaged: its bytes are not those that were written")
        return np.ascontiguousarray(words[:, :-1]).reshape(-1).view(np.uint8)

    def _read_remote(self, pages: np.ndarray) -> bytes:
        size, groups = self._fetched_bytes, np.unique(pages // _REMOTE_PAGES).tolist()
        with _cache_lock:
            held = {group: _cache.get((self._folder, self._path, group)) for group in groups}
        if missing := [group for group in groups if held[group] is None]:
            requests = [(min(n, self._nbytes - start), start) for n, start in _requests(np.array(missing), size)]
            with self.open() as file, ThreadPoolExecutor(_REQUESTS) as pool:
                data = b"".join(pool.map(lambda request: file.read_at(*request), requests))
            held.update({group: data[place * size : (place + 1) * size] for place, group in enumerate(missing)})
        fetched = {group: data for group, data in held.items() if data is not None}
        with _cache_lock:
            for group, data in fetched.items():
                _cache[self._folder, self._path, group] = data
                _cache.move_to_end((self._folder, self._path, group))
            while len(_cache) > _CACHED:
                _cache.popitem(last=False)
        places = (divmod(page, _REMOTE_PAGES) for page in pages.tolist())
        return b"".join([fetched[group][page * PAGE_BYTES : (page + 1) * PAGE_BYTES] for group, page in places])


def ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The numbers from each start up to its stop, end to end."""
    lengths = stops - starts
    return np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())


def covered(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The numbers that are in any of those ranges, ascending."""
    order = np.argsort(starts, kind="stable")
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    starts[1:] = np.maximum(starts[1:], stops[:-1])
    return ranges(starts, stops)


def _runs(breaks: np.ndarray) -> Iterator[tuple[int, int]]:
    """The first and the end of each run of items, given whether there is a break after each but the last."""
    ends = [*(np.flatnonzero(breaks) + 1).tolist(), len(breaks) + 1]
    return zip([0, *ends[:-1]], ends, strict=True)


def _requests(numbers: np.ndarray, size: int) -> list[tuple[int, int]]:
    """The length and the offset of each read, in which neighbours are joined."""
    offsets = (numbers * size).tolist()
    return [((end - first) * size, offsets[first]) for first, end in _runs(np.diff(numbers) > 1)]


def _pages(data: bytes, first: int, count: int) -> bytes:
    words = np.empty((count, PAGE_BYTES // 8), "<u8")
    words[:, :-1] = np.frombuffer(data, "<u8", count * _PAYLOAD // 8).reshape(count, _PAYLOAD // 8)
    words[:, -1] = _checks(words, np.arange(first, first + count))
    return words.tobytes()


def _checks(words: np.ndarray, pages: np.ndarray) -> np.ndarray:
    """A page's sum and its number from 1 on, so a page that is all zeros, or in another's place, fails too."""
    return words[:, :-1].sum(axis=1, dtype=np.uint64) + (pages + 1).astype(np.uint64)
