"""What stands in for NCCL on a machine without GPUs. Both take the calls that NCCL gets, on tensors in host memory."""

import ctypes
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np


class _Rendezvous:
    def __init__(self, folder, card=None):
        self._folder, self.card = folder, card or str(os.getpid())

    def new_id(self):
        return tempfile.mkdtemp(prefix="group-", dir=self._folder).encode()


class Gloo(_Rendezvous):
    """PyTorch's collectives for CPUs, on loopback. A thread takes the place of NCCL's stream."""

    name = "gloo"

    def __init__(self, folder, card=None):
        import torch

        super().__init__(folder, card)
        self._torch, self._stream, self._calls = torch, ThreadPoolExecutor(1), []

    def join(self, group, rank, workers):
        def connect():
            kind = self._torch.distributed.ProcessGroupGloo
            options = kind._Options()
            options._devices, options._timeout = [kind.create_device(hostname="127.0.0.1")], timedelta(seconds=60)
            return kind(self._torch.distributed.FileStore(f"{group.decode()}/store", workers), rank, workers, options)

        self._rank, self._group = rank, self._stream.submit(connect)
        self._calls.append(self._group)

    def is_ready(self):
        while self._calls and self._calls[0].done():
            self._calls.pop(0).result()
        return self._group.done()

    def start(self, source, sent, target, received):
        def move(source, target):
            group, works = self._group.result(), []
            for peer, (out, into) in enumerate(zip(sent, received, strict=True)):
                if peer == self._rank:
                    target[into] = source[out]
                    continue
                for call, part in (group.send, source[out]), (group.recv, target[into]):
                    if len(part):
                        works.append(call([part], peer, 0))
            for work in works:
                work.wait()

        self._last = self._stream.submit(move, *map(self._torch.from_dlpack, (source, target)))
        self._calls.append(self._last)

    def mark(self):
        last = self._last
        return lambda: last.done() and not last.exception()

    def abort(self):
        self._stream.shutdown(wait=False, cancel_futures=True)
        self._calls = self._group = self._last = None


class Files(_Rendezvous):
    """Needs no library, and is as awkward as NCCL may be.

    It keeps only addresses, reads and writes as late as it can, and never notices that a peer is gone.
    """

    name = "files"

    def join(self, group, rank, workers):
        self._group, self._rank, self._transfers, self._sent, self._ended = Path(group.decode()), rank, [], 0, 0
        self._polls = 0

    def is_ready(self):
        self._polls += 1
        return self._polls > 1

    def start(self, source, sent, target, received):
        assert self._polls > 1, "the communicator was not ready"
        self._transfers.append((_addresses(source, sent), _addresses(target, received)))
        self._polls = 0

    def mark(self):
        assert self._polls > 1, "the communicator was not ready"
        count = len(self._transfers)
        return lambda: self._advance(count)

    def abort(self):
        self._transfers = None

    def _advance(self, count):
        while self._ended < count:
            out, into = self._transfers[number := self._ended]
            if self._sent == number:
                self._sent += 1
                for peer, (address, size) in enumerate(out):
                    (draft := self._group / f"draft-{self._rank}").write_bytes(ctypes.string_at(address, size))
                    draft.rename(self._group / f"{number}-{self._rank}-{peer}")
            paths = [self._group / f"{number}-{peer}-{self._rank}" for peer in range(len(into))]
            if not all(map(Path.exists, paths)):
                return False
            for path, (address, size) in zip(paths, into, strict=True):
                assert path.stat().st_size == size
                ctypes.memmove(address, path.read_bytes(), size)
                path.unlink()
            self._ended += 1
        return True


def _addresses(tensor, spans):
    array = np.from_dlpack(tensor)
    assert array.ndim == 1 and array.flags.c_contiguous and all(span.stop <= len(array) for span in spans)
    return [(array.ctypes.data + span.start * array.itemsize, array[span].nbytes) for span in spans]
