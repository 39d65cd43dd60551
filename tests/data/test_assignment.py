import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.sql import functions as F

from distkeras.data.partitioning import RowAssignment
from distkeras.data.steps import StepRows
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


def sharing(rows, combined, workers, shuffle=True, seed=0):
    return RowAssignment(rows, 0, workers, -(-combined // workers), shuffle, seed, seed, global_batch_size=combined)


def combined_batches(assignment, epoch, skipped=()):
    """The places in each step's combined batch, put together from what each worker would take."""
    skipped, workers = np.array(skipped, int), range(assignment.workers)
    shares = [np.setdiff1d(places_of(assignment, worker), skipped) for worker in workers]
    shares = [share[np.argsort(assignment.keys(share, epoch, training=True))] for share in shares]
    sizes = list(map(len, shares))
    steps = StepRows(assignment, sizes, skipped)
    before = steps.rows_before(epoch, np.arange(assignment.steps_for(sizes) + 1)) - epoch * np.array(sizes)[:, None]
    batches = []
    for step, rows in enumerate(np.diff(before).T):
        parts = [iter(shares[worker][before[worker, step] :]) for worker in workers]
        batches.append([next(parts[worker]) for worker in steps.owners(epoch, step, rows)])
    return batches


@given(st.integers(1, 120), st.integers(1, 40), st.integers(1, 9), st.booleans(), seeds, st.sets(st.integers(0, 119)))
def test_combined_batches_are_full_and_the_same_for_any_workers(rows, combined, workers, shuffle, seed, skipped):
    skipped = sorted(skipped & set(range(1, rows)))
    usable, assignment = np.setdiff1d(np.arange(rows), skipped), sharing(rows, combined, workers, shuffle, seed)
    for worker in range(workers):
        dealt = np.flatnonzero(assignment.training_worker(np.arange(rows)) == worker)
        assert list(places_of(assignment, worker)) == list(dealt)
    batches = combined_batches(assignment, 1, skipped)
    assert batches == combined_batches(sharing(rows, combined, 1, shuffle, seed), 1, skipped)
    assert list(map(len, batches)) == [len(usable[first:][:combined]) for first in range(0, len(usable), combined)]
    order = np.concatenate(batches)
    assert list(np.sort(order) if shuffle else order) == list(usable)


def test_each_worker_has_the_same_part_of_every_full_batch():
    assignment = sharing(1000, 32, 5)
    steps = StepRows(assignment, [len(places_of(assignment, worker)) for worker in range(5)], np.zeros(0, int))
    assert np.diff(steps.rows_before(0, np.arange(32))).T.tolist() == [[7, 7, 6, 6, 6]] * 31


def test_a_thinned_worker_gives_its_first_rows_of_the_batch():
    steps = StepRows(sharing(12, 6, 2, shuffle=False), [6, 4], np.array([1, 3]))
    assert list(steps.owners(0, 0, [4, 2])) == [0, 0, 0, 1, 0, 1]
    assert list(steps.owners(0, 0, [2, 2])) == [0, 0, 1, 1]


def test_a_global_batch_mixes_sorted_rows_anew_in_each_epoch():
    first, second = (np.array(combined_batches(sharing(3200, 32, 3), epoch)) for epoch in range(2))
    assert first.mean(axis=1).std() == pytest.approx(3200 / (12 * 32) ** 0.5, rel=0.2)  # as for independent draws
    assert abs(np.corrcoef(first.ravel(), np.arange(3200))[0, 1]) < 0.06
    in_second = np.argsort(second.ravel()) // 32
    again = sum((in_second[batch][:, None] == in_second[batch]).sum() - 32 for batch in first) / (3200 * 31)
    assert again == pytest.approx(1 / 100, rel=0.2)  # the chance that two rows of one batch meet again


@pytest.mark.parametrize(
    "assignment",
    [
        RowAssignment(771, 229, 3, 7, True, 2**40 + 1, 5),
        RowAssignment(100, 900, 64, 2, False, 0, 2**62),
        RowAssignment(771, 229, 3, 11, True, 2**40 + 1, 5, validation_batch=32, global_batch_size=32),
    ],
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
