import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.sql import functions as F

from distkeras.data.partitioning import RowAssignment
from distkeras.spark.frames.shuffle import SparkArithmetic
from tests.support import places_of

seeds = st.integers(0, 2**62)
assignments = st.builds(
    RowAssignment,
    st.integers(1, 300),
    st.integers(1, 300),
    st.integers(1, 70),
    st.integers(1, 9),
    st.booleans(),
    seeds,
    seeds,
)


@given(assignments)
def test_every_row_has_one_worker_and_training_shares_are_even(assignment):
    for rows, training, worker_of in (
        (assignment.training_rows, True, assignment.training_worker),
        (assignment.validation_rows, False, assignment.validation_worker),
    ):
        workers = worker_of(np.arange(rows))
        assert set(workers) <= set(range(assignment.workers))
        for worker in range(assignment.workers):
            assert list(places_of(assignment, worker, training)) == list(np.flatnonzero(workers == worker))
    assert np.ptp([len(places_of(assignment, worker)) for worker in range(assignment.workers)]) <= 1


@given(assignments)
def test_the_split_holds_out_exactly_as_many_rows_as_asked_and_numbers_both_parts_in_order(assignment):
    held_out, places = assignment.split(np.arange(assignment.training_rows + assignment.validation_rows))
    assert list(places[held_out]) == list(range(assignment.validation_rows))
    assert list(places[~held_out]) == list(range(assignment.training_rows))


def test_periodic_data_does_not_sort_itself():
    assignment = RowAssignment(8000, 2000, 2, 1, True, 0, 0)
    assert (places_of(assignment, 0) % 2).mean() == pytest.approx(0.5, abs=0.05)
    held_out = np.flatnonzero(assignment.split(np.arange(10000))[0])
    np.testing.assert_allclose(np.bincount(held_out % 5), 400, rtol=0.2)


@pytest.mark.parametrize(
    "assignment", [RowAssignment(771, 229, 3, 7, True, 2**40 + 1, 5), RowAssignment(100, 900, 64, 2, False, 0, 2**62)]
)
def test_spark_and_numpy_agree(spark, assignment):
    def formulas(ids, *ops):
        return [
            *assignment.split(ids, *ops),
            assignment.training_worker(ids, *ops),
            assignment.validation_worker(ids, *ops),
        ]

    rows = spark.range(1000).select(*formulas(F.col("id"), SparkArithmetic())).collect()
    assert np.array_equal(np.array(rows).T, formulas(np.arange(1000)))


@pytest.mark.parametrize(("total", "wanted"), [(10**10, 2 * 10**9), (10**15 + 7, 10**14 + 3), (4 * 10**9, 2 * 10**9)])
def test_the_split_of_a_table_whose_size_squared_overflows(spark, total, wanted):
    """The table's last 1000 rows. The places of either part must count up to that part's last one."""
    assignment = RowAssignment(total - wanted, wanted, 2, 1, True, 0, 7)
    held_out, places = assignment.split(np.arange(total - 1000, total))
    for part, rows in ((held_out, wanted), (~held_out, total - wanted)):
        assert list(places[part]) == list(range(rows - part.sum(), rows))
    assert held_out.mean() == pytest.approx(wanted / total, abs=0.002)
    rows = spark.range(total - 1000, total).select(*assignment.split(F.col("id"), SparkArithmetic())).collect()
    assert np.array_equal(np.array(rows).T, [held_out, places])
