"""The readers of frames and of checkpoints, on seeded mutations of real input."""

import hashlib
import random
import time
import tracemalloc
from collections import Counter

import pytest

from distkeras.checkpoints import format
from distkeras.checkpoints.format import Checkpoint
from distkeras.errors import CheckpointError
from distkeras.protocol import codec as wire
from distkeras.protocol.reports import Answer, FromWorker, Given
from tests.records import MODEL, checkpoint
from tests.support import ROOT

SECONDS, BYTES = 1, 100 * 10**6
MESSAGE, REPORT = checkpoint(), FromWorker(1, 0, Answer(12, Given(MODEL)))
WORDS = [
    *(b'[ ] { } , : " - . null true 0 1e999 NaN object float64 U9 \\ud800 \xff __array__'.split()),
    *(b"9" * 12, b"9" * 5000, b"[" * 2000, b"999999," * 40, b'{"__array__":["int8",[0]]}', b"\xff" * 8, b"\0" * 7),
]


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(data) + 1)
        span, other = slice(start, start + chance.choice([0, 1, 1, 2, 8, 99])), chance.randrange(len(data) + 1)
        data[span] = chance.choice([b"", chance.randbytes(1), chance.choice(WORDS), data[other : other + 30], b"7"])
    return bytes(data)


def mutated_frames(chance):
    sent = [bytes(frame) for frame in wire.encode(REPORT)]
    while True:
        index, changed = chance.choice([0, 0, 0, *range(len(sent))]), list(sent)
        changed[index : index + 1] = [mutated(sent[index], chance)] * chance.choice([1] * 8 + [0, 2])
        yield changed


def mutated_checkpoints(chance):
    """Most get a right checksum again, or nothing would reach the parser."""
    whole = b"".join(format.encode(MESSAGE))
    while True:
        body = mutated(whole[:-32], chance)
        yield body + hashlib.sha256(body).digest() if chance.random() < 0.9 else mutated(whole, chance)


def mutated_version_1(chance):
    """Long ones: only the beginning, which says what the arrays are, is changed."""
    whole = next((ROOT / "tests/fixtures/checkpoint-v1/forecast").iterdir()).read_bytes()
    start = len(format.MAGIC) + 12
    length = int.from_bytes(whole[start - 8 : start])
    while True:
        head = mutated(whole[start : start + length], chance)
        body = whole[: start - 8] + len(head).to_bytes(8) + head + whole[start + length : -32]
        yield body + hashlib.sha256(body).digest()


@pytest.mark.parametrize("count", [1000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("read", "kind", "inputs"),
    [
        (wire.decode, FromWorker, mutated_frames),
        (format.decode, Checkpoint, mutated_checkpoints),
        (format.decode, Checkpoint, mutated_version_1),
    ],
)
def test_a_reader_gives_a_record_or_refuses_within_its_caps(read, kind, inputs, count):
    count //= 5 if inputs is mutated_version_1 else 1  # each is ten times as long
    outcomes, given = Counter(), inputs(random.Random(0))
    tracemalloc.start()
    try:
        for _ in range(count):
            data, began = next(given), time.thread_time()
            try:
                outcomes[type(read(data, kind))] += 1
            except (ValueError, CheckpointError):
                outcomes["refused"] += 1
            assert time.thread_time() - began < SECONDS
        assert tracemalloc.get_traced_memory()[1] < BYTES
    finally:
        tracemalloc.stop()
    assert outcomes.keys() == {kind, "refused"}
    assert min(outcomes.values()) > count / 100
