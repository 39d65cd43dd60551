"""A large message crosses the control link in parts, and is spilled to disk as it arrives."""

import io
import tempfile
import tracemalloc
from contextlib import ExitStack, closing

import numpy as np
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from distkeras import arrays
from distkeras.arrays import ALIGNMENT, packed, spilled, unpacked
from distkeras.protocol.codec import FRAME_BYTES
from distkeras.protocol.commands import Model
from distkeras.protocol.reports import Answer, FromWorker, Given, Hello
from distkeras.transport import control
from distkeras.transport.control import DriverLink, WorkerLink
from tests.support import loopback


def state_of(rank):
    long = np.arange(FRAME_BYTES // 4 + 5, dtype=np.float32) + rank
    return {"odd": np.ones(3, np.uint8), "long": long, "none": np.zeros((0, 2)), "one": np.array(rank)}


def test_large_messages_of_two_workers_arrive_whole_and_in_order_and_are_never_held_in_memory():
    states, hello, received = [state_of(0), state_of(1)], Hello(1, 0, 0, "here"), {0: [], 1: []}
    with ExitStack() as stack:
        driver = stack.enter_context(closing(DriverLink(loopback())))
        workers = [stack.enter_context(closing(WorkerLink(loopback(), driver.endpoint, rank))) for rank in range(2)]
        stack.callback(tracemalloc.stop)
        tracemalloc.start()
        for worker, state in zip(workers, states, strict=True):
            worker.send(Answer(0, Given(None, state)))
            worker.send(hello)
        for _ in range(4):
            routing_id, message = driver.receive(20_000)
            received[message.rank].append(message.report)
        driver.send(routing_id, Model(states[0]["long"].view(np.uint8)))
        archive = workers[message.rank].receive().archive
        assert tracemalloc.get_traced_memory()[1] < FRAME_BYTES / 4
    assert np.array_equal(archive.view(np.float32), states[0]["long"])
    for state, (first, second) in zip(states, received.values(), strict=True):
        np.testing.assert_equal(first.reply.optimizer_slice, state)
        assert first.reply.optimizer_slice["long"].ctypes.data % ALIGNMENT == 0
        assert second == hello


def test_the_rest_of_a_message_that_began_on_another_connection_is_dropped():
    decoder, message = control._Decoder(FromWorker, "A worker"), FromWorker(0, 0, Answer(0, Given(None, state_of(0))))
    sent = [list(map(zmq.Frame, frames)) for frames in control._encoded(message)]
    assert not any(decoder.add(frames, b"old" if place < 3 else b"new") for place, frames in enumerate(sent))
    *_, last = (decoder.add(frames, b"new") for frames in sent)
    np.testing.assert_equal(last.report.reply.optimizer_slice, state_of(0))


@given(st.lists(st.binary(max_size=200), max_size=20))
def test_packed_buffers_come_apart_again(buffers):
    whole = spilled(packed(buffers))
    assert unpacked(whole) == buffers
    with pytest.raises(ValueError, match=r"Malformed|buffer size"):
        unpacked(whole[:-1])


@pytest.mark.parametrize("room", [0, 13, 40])
def test_what_a_full_disk_does_not_take_stays_in_memory(monkeypatch, tmp_path, room):
    class Filling(io.FileIO):
        def write(self, data):
            if self.tell() == room:
                raise OSError("No space left on device")
            return super().write(data[: min(room - self.tell(), 7)])

    monkeypatch.setattr(arrays, "SPILL_FROM", 1)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Filling(tmp_path / "file", "w+"))
    assert spilled([bytes(range(20)), b"", bytes(range(20, 40))])[:] == bytes(range(40))
