"""Fields of structs inside arrays, and decimals that a float would round."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from distkeras.data.columns.decode import Format, decode
from distkeras.data.columns.ragged import expanded
from distkeras.errors import DataError
from distkeras.model.inputs.formats import format_of
from distkeras.model.inputs.signature import Port
from distkeras.spark.frames.projection import collect, project
from distkeras.spark.frames.schema import resolve

IDS = [2**62 + 1, 3]


def test_a_field_is_found_through_any_depth_of_arrays_and_structs(spark):
    visit = "named_struct('pages', array(named_struct('a.b', 1), named_struct('a.b', 2)), 'at', named_struct('day', 3))"
    data = spark.range(1).selectExpr(f"array({visit}) as visits")
    names = ["Visits.at.day", "visits.pages.`a.b`"]
    assert [column.to_pylist() for column in collect(project(data, names, "training"))] == [[[3]], [[[1, 2]]]]
    assert resolve(data, names[1], "training")[1].simpleString() == "array<array<int>>"
    with pytest.raises(DataError, match=r"Name its fields instead: \['visits.pages', 'visits.at'\]"):
        project(data, ["visits"], "training")
    with pytest.raises(DataError, match=r"The nearest are \['visits.at.day'"):
        project(data, ["visits.at.dey"], "training")


def read(values, scale, dtype, indirect=False):
    column = pa.array(list(map(Decimal, values)), pa.decimal128(38, scale))
    port = Port("input", ("x",), True, dtype and (), dtype)
    return expanded(decode(column, format_of("x", column, port, "training", indirect=indirect))[0])


@pytest.mark.parametrize("indirect", [False, True])
@pytest.mark.parametrize("dtype", ["int64", None])
@pytest.mark.parametrize("scale", [0, 18])
def test_ids_in_decimals_stay_exact(scale, dtype, indirect):
    found = read(IDS, scale, dtype, indirect)
    assert (found.dtype, found.tolist()) == (np.int64, IDS)


def test_other_decimals_become_the_nearest_float_or_text():
    assert read(["0.3", "-1e-9", "0"], 18, "float32").tolist() == [0.3, -1e-9, 0]
    assert read(["10", "20"], 2, None).dtype == np.float64
    assert read([2**64 + 1], 0, None, indirect=True).tolist() == [str(2**64 + 1)]


def test_a_decimal_that_is_not_an_integer_is_a_fault_however_close_it_is():
    column = pa.array([Decimal(2), Decimal("2.000000000000000001"), None, Decimal(2**63)], pa.decimal128(38, 18))
    values, faults = decode(column, Format(whole=True))
    assert (values[0], faults.bad.tolist()) == (2, [False, True, True, True])
    assert faults.first.startswith("2.000000000000000001, which is not a whole number")


def test_long_decimals_leave_spark_as_they_are(spark):
    data = spark.range(1).selectExpr(f"array(cast({IDS[0]} as decimal(38, 10))) as ids")
    (column,) = collect(project(data, ["ids"], "training"))
    assert decode(column.combine_chunks(), Format((1,), whole=True))[0].tolist() == [IDS[:1]]
