"""A commit in blocks gives the bits of the rule's formula on whole arrays, and copies nothing that it need not."""

import io
import math
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from distkeras.centre import blocks
from distkeras.centre.base import NotFinite, Window
from distkeras.centre.blocks import Pieces
from distkeras.centre.client import Committer, Trained
from distkeras.centre.memory import MemoryHost
from distkeras.centre.redis.internals import read_reply
from distkeras.centre.sharding import cut
from distkeras.protocol.centre import CentreState, Shard, Stored
from distkeras.staleness import Update
from distkeras.staleness.adag import Adag, Agn
from distkeras.staleness.downpour import Downpour, DownpourAdagrad
from distkeras.staleness.dynsgd import DynSgd
from distkeras.staleness.elastic import Elastic
from distkeras.staleness.forecast import Forecast

WORKERS, WINDOW = 3, 5


def adagrad(commit):
    squares = commit.centre_state["squares"] + commit.delta**2
    return Update(commit.centre + 0.1 * commit.delta / (np.sqrt(squares) + 1e-7), centre_state={"squares": squares})


def adag(commit):
    rate = np.divide(0.01 / WINDOW, (commit.centre - commit.start) ** 2 + 0.01)
    return Update(commit.centre + commit.delta * rate, scale=WINDOW * float(rate.mean()))


def dynsgd(commit):
    return Update(commit.centre + commit.delta * (1 / (commit.staleness + 1)), scale=1 / (commit.staleness + 1))


def elastic(commit):
    pull = 0.3 * (commit.end - commit.centre)
    return Update(commit.centre + pull, start=commit.end - pull)


def forecast(commit):
    b, corrected = 1 - 1 / math.sqrt(WORKERS), commit.delta - 0.5 * (commit.centre - commit.start)
    velocity = b ** (1 / WORKERS) * commit.centre_state["velocity"] + corrected / WORKERS
    return Update(commit.centre + (corrected + b * velocity) / WORKERS, centre_state={"velocity": velocity})


FORMULAS = [
    (Downpour, (), lambda commit: Update(commit.centre + commit.delta)),
    (Agn, (), lambda commit: Update(commit.centre + commit.delta / WINDOW)),
    (Adag, (0.01,), adag),
    (DynSgd, (), dynsgd),
    (DownpourAdagrad, (0.1,), adagrad),
    (Elastic, (0.3,), elastic),
    (Forecast, (0.5,), forecast),
]


def committers(rule, size, shard_bytes, dtype="float32"):
    """Each worker's committer and first view."""
    whole = Shard("trainable", 0, size, 1 + len(rule.centre_state), dtype, rule.coarse_state and dtype == "float32")
    shards, host = cut(whole, shard_bytes), MemoryHost()
    host.create_centre(CentreState(shards, [Stored(np.zeros(each.shape, dtype), 0, 0) for each in shards]))
    found = [Committer(host.connect(shards), rule, rank, WORKERS, WINDOW) for rank in range(WORKERS)]
    return found, [each.first_view({"trainable": np.zeros(size, dtype)}, {}) for each in found]


def history(rule, dtype):
    """The view and the receipt after each of some commits in a random order."""
    (workers, views), random, windows, found = committers(rule, 100, 160, dtype), np.random.default_rng(0), [0] * 3, []
    for rank in random.integers(WORKERS, size=12).tolist():
        end = views[rank].start["trainable"] + random.normal(size=100).astype(dtype)
        windows[rank] += 1
        trained = Trained(Window(rank, windows[rank], 2), views[rank], {"trainable": Pieces(np.split(end, [3, 3, 61]))})
        found.append(workers[rank].commit(views[rank], trained))
        views[rank] = found[-1][0]
    return found


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("kind", "settings", "formula"), FORMULAS, ids=[each[0].__name__ for each in FORMULAS])
def test_blocks_give_the_bits_of_the_formula(monkeypatch, kind, settings, formula, dtype):
    lengths = set()

    class Own(kind):
        def apply(self, commit):
            lengths.add(len(commit.centre))
            return formula(commit)

    monkeypatch.setattr(blocks, "_BLOCK", 7)
    assert kind in blocks.TAKE_BLOCKS
    pairs = zip(history(kind(*settings), dtype), history(Own(*settings), dtype), strict=True)
    for (view, receipt), (wanted, wanted_receipt) in pairs:  # only now, so that a later commit has changed no view
        assert view.start["trainable"].tobytes() == wanted.start["trainable"].tobytes()
        assert [each.values.tobytes() for each in view.stored] == [each.values.tobytes() for each in wanted.stored]
        assert view.own_starts == wanted.own_starts
        assert vars(receipt) == pytest.approx(vars(wanted_receipt), rel=1e-5)
    assert min(lengths) > 7, "a subclass is given whole shards"


@pytest.mark.parametrize("place", [0, 2**17, -1])
def test_a_value_that_is_not_finite_is_found_in_any_block(place):
    [worker, *_], [view, *_] = committers(Downpour(), 2**18 + 5, 2**21)
    end = np.ones(2**18 + 5, np.float32)
    end[place] = np.inf
    with pytest.raises(NotFinite):
        worker.commit(view, Trained(Window(0, 1, 1), view, {"trainable": end}))
    assert not worker.pull(view).start["trainable"].any()


@pytest.mark.parametrize("rule", [Downpour(), Agn(), Adag(0.01), DynSgd()], ids=lambda rule: type(rule).__name__)
def test_a_commit_takes_memory_for_the_next_start_alone(rule):
    [worker, *_], [view, *_] = committers(rule, 2**21, 2**30)
    end = Pieces(np.split(np.ones(2**21, np.float32), [1000]))
    tracemalloc.start()
    try:
        worker.commit(view, Trained(Window(0, 1, 1), view, {"trainable": end}))
        assert tracemalloc.get_traced_memory()[1] < 1.2 * view.start["trainable"].nbytes
    finally:
        tracemalloc.stop()


@given(st.lists(st.integers(0, 20), max_size=6), st.integers(0, 22), st.integers(0, 22))
def test_pieces_are_sliced_like_the_array(cuts, start, stop):
    whole, ends = np.arange(20.0), [0, *sorted(cuts), 20]
    part = Pieces([whole[first:last] for first, last in pairwise(ends)])[start:stop]
    assert np.array_equal(part, whole[start:stop])
    if any(first <= start < stop <= last for first, last in pairwise(ends)):
        assert np.shares_memory(part, whole)


REPLY = b"*7\r\n+OK\r\n:-3\r\n$4\r\n\r\n\r\n\r\n$0\r\n\r\n$-1\r\n*2\r\n*-1\r\n*0\r\n-OOM It is full.\r\n"


def test_each_kind_of_reply_is_read():
    *plain, refusal = read_reply(io.BytesIO(REPLY))
    assert plain == [b"OK", -3, b"\r\n\r\n", b"", None, [None, []]]
    assert isinstance(refusal, redis.exceptions.OutOfMemoryError)


def test_a_reply_that_is_cut_short_or_is_not_from_redis_is_an_error():
    for length in range(len(REPLY)):
        with pytest.raises(redis.ConnectionError):
            read_reply(io.BytesIO(REPLY[:length]))
    for line in (b"HTTP/1.1 400\r\n", b"$x\r\n", b"\r\n"):
        with pytest.raises(redis.InvalidResponse):
            read_reply(io.BytesIO(line))
