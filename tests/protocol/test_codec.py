from contextlib import closing
from typing import get_args

import msgspec.inspect as types
import numpy as np
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from distkeras.checkpoints.format import Checkpoint
from distkeras.errors import RunError
from distkeras.protocol import codec
from distkeras.protocol.centre import CommitRecord, from_summary, summary
from distkeras.protocol.codec import encode
from distkeras.protocol.commands import Command, ToWorker
from distkeras.protocol.reports import FromWorker, Report
from distkeras.transport.control import DriverLink
from distkeras.transport.sockets import Sockets
from tests.support import loopback

PLAIN = {
    types.IntType: st.integers(0, 2**64 - 1),
    types.FloatType: st.floats(),
    types.StrType: st.sampled_from(["", "momentum/3", 'Größe "\n']),
    types.BoolType: st.booleans(),
    types.NoneType: st.none(),
    types.AnyType: st.integers(),
    types.CustomType: arrays(st.sampled_from(["float32", "int64"]), array_shapes(min_dims=0, min_side=0, max_side=2)),
}


def values_of(kind):
    match kind:
        case types.StructType():
            return st.builds(kind.cls, **{field.name: values_of(field.type) for field in kind.fields})
        case types.UnionType():
            return st.one_of(*map(values_of, kind.types))
        case types.ListType():
            return st.lists(values_of(kind.item_type), max_size=2)
        case types.TupleType():
            return st.tuples(*map(values_of, kind.item_types))
        case types.VarTupleType():
            return st.lists(values_of(kind.item_type), max_size=2).map(tuple)
        case types.DictType():
            return st.dictionaries(values_of(kind.key_type), values_of(kind.value_type), max_size=2)
        case types.LiteralType():
            return st.sampled_from(kind.values)
    return PLAIN[type(kind)]


@pytest.mark.parametrize("kind", [*get_args(Command), *get_args(Report), Checkpoint], ids=lambda kind: kind.__name__)
@settings(max_examples=10)
@given(data=st.data())
def test_every_record_survives_the_wire(kind, data):
    record = data.draw(values_of(types.type_info(kind)))
    if kind is not Checkpoint:
        record = ToWorker(record) if issubclass(kind, Command) else FromWorker(1, 2, record)
    frames = [bytes(frame) for frame in codec.encode(record)]
    decoded = codec.decode(frames, type(record))
    assert repr(decoded) == repr(record)
    assert [bytes(frame) for frame in codec.encode(decoded)] == frames


@pytest.mark.parametrize(
    ("report", "message"),
    [
        ({"kind": "Gossip"}, "Invalid value 'Gossip'"),
        ({"kind": "Progress", "rows": 1}, "missing required field `metrics`"),
        ({"kind": "Progress", "rows": 1.5, "metrics": None}, r"Expected `int`, got `float` - at `\$.report.rows`"),
        ({"kind": "Progress", "rows": 1, "metrics": [1.0]}, "Expected `numpy.ndarray`"),
        ({"kind": "WarmedUp", "more": 1}, "unknown field `more`"),
    ],
)
def test_a_report_is_checked_on_arrival(report, message):
    with closing(DriverLink(loopback())) as driver, closing(Sockets(loopback())) as sockets:
        sender = sockets.connect(zmq.DEALER, driver.endpoint).socket
        sender.send_multipart(encode({"kind": "FromWorker", "rank": 0, "generation": 0, "report": report}))
        with pytest.raises(RunError, match=f"A worker sent .*{message}.* same release"):
            driver.receive(5000)


@given(
    st.lists(st.integers(0, 2**50), min_size=7, max_size=7),
    st.booleans(),
    st.floats(allow_nan=False),
    st.integers(0, 9),
)
def test_a_summary_gives_the_record_of_its_commit(counts, pulled, loss, metrics):
    worker, window, rows, lead, owner, owners_window, pulled_at = counts
    known = pulled_at + 3, worker, rows, loss, np.arange(float(metrics)), 1.5, lead, 3
    record = CommitRecord(*known, window=window, owner=owner, owners_window=owners_window, pulled=pulled)
    assert repr(from_summary(pulled_at + 3, summary(record, pulled_at))) == repr(record)
