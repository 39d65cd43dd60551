import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from distkeras.protocol import codec

dtypes = st.sampled_from(["float16", "float32", "float64", "int64", "uint8", "bool"])


@given(st.lists(arrays(dtypes, array_shapes(min_dims=0, min_side=0)), max_size=3), st.text(), st.integers())
def test_a_message_survives_the_wire(values, text, number):
    message = {"kind": text, "nested": {"arrays": [value.T for value in values], "number": number}}
    decoded = codec.from_frames([bytes(frame) for frame in codec.encode(message)])
    assert (decoded["kind"], decoded["nested"]["number"]) == (text, number)
    for found, sent in zip(decoded["nested"]["arrays"], message["nested"]["arrays"], strict=True):
        np.testing.assert_array_equal(found, sent, strict=True)


def test_a_long_array_travels_in_pieces_that_a_socket_accepts():
    array = np.arange(codec.FRAME_BYTES // 2 + 3, dtype=np.float32)
    sent = codec.encode({"kind": "x", "long": array, "after": np.ones(2)})
    assert [len(frame) for frame in sent[1:]] == [codec.FRAME_BYTES, codec.FRAME_BYTES, 12, 16]
    assert np.array_equal(codec.from_frames(sent)["long"], array)


@pytest.mark.parametrize(
    "head",
    [b"", b"\xff", b"[]", b'{"kind": 1}', b"[" * 10**5]
    + [
        b'{"kind": "x", "a": {"__array__": %s}}' % spec
        for spec in (b'["float32", [-2]]', b'["object", [1]]', b'["float32", [3]]', b"7")
    ],
    ids=range(9),
)
def test_anything_else_is_a_value_error(head):
    with pytest.raises(ValueError):
        codec.from_frames([head, b"12345678"])
