"""The checkpoints of one run, in a folder on any of Arrow's file systems. The driver alone needs to reach it."""

from __future__ import annotations

import os
import re
import secrets
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from distkeras.checkpoints import format
from distkeras.checkpoints.claim import Claim
from distkeras.checkpoints.files import DRAFT, FAILURES, Files, Stamp
from distkeras.checkpoints.format import Checkpoint, HistoryPart
from distkeras.checkpoints.locations import Location, absolute, within, without_secrets
from distkeras.errors import CheckpointError
from distkeras.protocol.codec import M, Message

__all__ = ["Folder", "Location", "within", "without_secrets"]

_NAME = re.compile(r"checkpoint-(\d+)\.distkeras")
_PART = re.compile(r"(history|part)-[0-9a-f]{16}\.distkeras")
_SEGMENTS = "table-rows"  # the subfolder
_READS = 5  # a live run may delete a checkpoint between its being listed and read


class Folder:
    """Holds the newest checkpoint, the one before it, and the parts they name. Other files are left alone.

    A run enters it as a context manager, which keeps other runs out. A reader need not. The segments of tables are
    in `segment_folder`, where the run's `RunFolder` writes and removes them.
    """

    def __init__(self, location: Location, *, resume: bool) -> None:
        """Finds the checkpoint to go on from, if there is one, as `found`. Changes nothing."""
        self._location, self.name, self._resume = os.fspath(location), without_secrets(location), resume
        self._claim: Claim | None = None
        self._gaps = 0  # of the claim, when the checkpoints were last seen to be this run's
        self._failed: set[str] = set()  # a write that fails may still leave its file
        self._known: dict[str, Stamp] = {}  # the checkpoints that this run has found or written
        self._newest = 0
        self._last_good: set[str] = set()  # the newest whole checkpoint's files
        self.segment_folder = absolute(within(location, _SEGMENTS))
        self._segments: dict[str, set[str]] = {}  # by the checkpoint that names them, or may do so
        self.found: Checkpoint | None = None
        with self._naming("read"):
            self._files = Files(location)
            self._find()

    def __enter__(self) -> Folder:
        """Claim the folder, or raise if a live run has it. `found` is then what the last run left."""
        claim = Claim(self._files, self.name)
        with self._naming("write"), ExitStack() as unless_ready:
            claim.take()
            unless_ready.callback(claim.release)
            if self._checkpoints(self._files.listing()) != self._known:
                self._find()
            unless_ready.pop_all()
        if claim.displaced:  # leave the other run the one name that it may still be writing to
            self._newest += 1
        self._claim, self._gaps = claim, 0
        return self

    def __exit__(self, *_: object) -> None:
        assert self._claim is not None
        self._claim.release()

    def probe(self) -> None:
        """Raise now, before any training, if checkpoints cannot be written."""
        with self._naming("write"):
            self._files.probe()

    def write(self, checkpoint: Checkpoint) -> str:
        """Write a checkpoint, delete what is no longer needed, and return the file's name."""
        with self._naming("write"):
            self.confirm()
            if not self.has(*checkpoint.files) or self._lacking(checkpoint):
                raise OSError("files that belong to this one have just vanished, and the next will bring them back")
            self._failed.add(name := _name(self._newest + 1))
            named = {segment.name for segment in checkpoint.segments}
            self._segments[name] = named | self._segments.get(name, set())
            self._files.put(name, format.encode(checkpoint.with_segments_in("")))
            self._newest += 1
            before, self._last_good = self._last_good, {name, *checkpoint.files}
            listing = self._files.listing()  # before the claim is confirmed, so it has no file of a later run
            self.confirm()
            self._known, self._failed = self._checkpoints(listing), set()
            for other in set(listing) - before - self._last_good:
                if any(ours.fullmatch(other) for ours in (_NAME, _PART, DRAFT)):
                    self._files.discard(other)
            self._segments = {kept: own for kept, own in self._segments.items() if kept in before | self._last_good}
        return name

    def write_part(self, part: Message) -> str:
        """Write a message to a file of its own, and return its name. It stays for as long as a checkpoint names it."""
        name = f"{'history' if isinstance(part, HistoryPart) else 'part'}-{secrets.token_hex(8)}.distkeras"
        with self._naming("write"):
            self.confirm()
            self._files.put(name, format.encode(part))
        return name

    def read_part(self, name: str, kind: type[M]) -> M:
        """Raises CheckpointError if the file is missing or damaged."""
        try:
            if not _PART.fullmatch(name):
                raise ValueError("That is not the name of such a file.")
            with self._naming("read"):
                data = self._files.read_spilled(name)
            return format.decode(data, kind)
        except ValueError as error:
            raise CheckpointError(f"{name} in {self.name} is damaged. {error}") from None

    def has(self, *names: str) -> bool:
        """Whether all those files are still there. A part that has vanished must be written again."""
        with self._naming("read"):
            return not names or self._files.listing().keys() >= set(names)

    def without_needed(self, segments: set[str]) -> set[str]:
        """Those of the segments that no checkpoint may name. Raises CheckpointError if another run has the folder."""
        if segments := segments.difference(*self._segments.values()):
            self.confirm()
        return segments

    def confirm(self) -> None:
        """Raise if another run has the folder, or has left checkpoints in it during a gap in this run's claim."""
        if self._claim is None:
            return
        self._claim.confirm()
        if (gaps := self._claim.gaps) != self._gaps:
            found = self._checkpoints(self._files.listing())
            if any(stamp != self._known.get(name) for name, stamp in found.items() if name not in self._failed):
                raise self._claim.lost()
            self._gaps = gaps

    def _find(self) -> None:
        for left in reversed(range(_READS)):
            self._known = self._checkpoints(self._files.listing())
            numbers = sorted((int(match[1]) for match in map(_NAME.fullmatch, self._known) if match), reverse=True)
            if numbers and not self._resume:
                raise CheckpointError(
                    f"{self.name} already holds a checkpoint. Pass `resume=True` to go on from it, or name another "
                    "folder."
                )
            try:
                good, self.found = self._newest_whole(numbers) if numbers else (0, None)
                break
            except FileNotFoundError:
                if not left:
                    raise
        self._newest = max(numbers, default=0)
        self._last_good = {_name(good), *(self.found.files if self.found else ())}
        present = set(Files(self.segment_folder).listing() if numbers else ())
        self._segments = dict.fromkeys(self._known, present)
        if self.found:
            self._segments[_name(good)] = {segment.name for segment in self.found.segments}

    def _lacking(self, checkpoint: Checkpoint) -> list[str]:
        """The names of its segments that are missing, or have another size."""
        listing = Files(self.segment_folder).listing() if checkpoint.segments else {}
        sizes = {name: stamp.size for name, stamp in listing.items()}
        return [segment.name for segment in checkpoint.segments if sizes.get(segment.name) != segment.nbytes]

    def _checkpoints(self, listing: dict[str, Stamp]) -> dict[str, Stamp]:
        """An object store may show a file that was begun, and never finished, as an empty one."""
        named = {name: stamp for name, stamp in listing.items() if _NAME.fullmatch(name)}
        return {name: stamp for name, stamp in named.items() if stamp.size or not self._files.is_store}

    def _newest_whole(self, numbers: list[int]) -> tuple[int, Checkpoint]:
        for number in numbers:
            name = _name(number)
            data = self._files.read_spilled(name)
            try:
                found = format.decode(data, Checkpoint).with_segments_in(self.segment_folder)
                if lacking := self._lacking(found):
                    self._files.read_spilled(name)  # which raises if a live run has removed the checkpoint too
                    raise ValueError(f"Its file {_SEGMENTS}/{lacking[0]} is missing or cut short.")
                return number, found
            except CheckpointError as error:
                raise CheckpointError(f"Cannot go on from {name} in {self.name}. {error}") from None
            except ValueError as error:
                warnings.warn(f"{name} in {self.name} is damaged, and is passed over. {error}", stacklevel=2)
        raise CheckpointError(f"Every checkpoint in {self.name} is damaged. Restore one, or name another folder.")

    @contextmanager
    def _naming(self, verb: str) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            cause = str(error).replace(self._location, self.name).rstrip(".")
            raise CheckpointError(
                f"Cannot {verb} checkpoints in {self.name}: {cause}. Check `checkpoint_dir`."
            ) from None


def _name(number: int) -> str:
    return f"checkpoint-{number:06}.distkeras"
