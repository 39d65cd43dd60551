"""The order of the rows under `steps_per_epoch`, and the part of it that is routed."""

import tracemalloc
from dataclasses import replace
from functools import reduce
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.sql import functions as F

from distkeras.data.sampling import SampledAssignment
from distkeras.data.steps import StepRows
from distkeras.spark.frames.shuffle import to_workers
from distkeras.spark.session.internals import physical_plan
from tests.support import places_of

seeds = st.integers(0, 2**62)


def sampled(rows, workers=1, batch=1, steps=1, epochs=1, seed=0, shuffle=True, combined=None, held_out=0):
    size = -(-combined // workers) if combined else batch
    options = {"global_batch_size": combined, "steps_per_epoch": steps, "epochs": epochs}
    return SampledAssignment(rows, held_out, workers, size, shuffle, seed, seed, **options)


def placed(assignment, numbers):
    return reduce(lambda places, renumbered: renumbered(places), assignment.renumberings(), numbers)


def run(assignment, invalid=()):
    """The table's rows in each step's combined batch, as the workers would take them, and the worker of each."""
    table = np.argsort(placed(assignment, np.arange(assignment.training_rows)))
    while True:
        routed = [places_of(assignment, worker) for worker in range(assignment.workers)]
        shares = [own[~np.isin(table[own], invalid)] for own in routed]
        if not (more := assignment.with_more_rows(list(map(len, shares)))):
            break
        assignment = more

    def row(worker, position):
        pass_, index = divmod(position, len(own := shares[worker]))
        assert pass_ == 0 or assignment.routed_rows == assignment.training_rows
        return table[own[np.argsort(assignment.keys(own, pass_, training=True))][index]]

    skipped = np.setdiff1d(np.concatenate(routed), np.concatenate(shares))
    steps, batches = StepRows(assignment, list(map(len, shares)), skipped), []
    for epoch in range(assignment.epochs):
        before = steps.rows_before(epoch, np.arange(assignment.steps_for(list(map(len, shares))) + 1))
        assert np.ptp(before, axis=1).sum() == assignment.rows_for(list(map(len, shares)))
        for step, counts in enumerate(np.diff(before).T):
            own = [iter(range(*pair)) for pair in before[:, step : step + 2]]
            batches.append([(row(worker, next(own[worker])), worker) for worker in steps.owners(epoch, step, counts)])
    return np.array(batches).transpose(2, 0, 1)


def assert_in_passes(order, rows):
    for first in range(0, len(order), len(rows)):
        part = order[first : first + len(rows)]
        assert len(set(part)) == len(part)
        assert set(part) <= set(rows)


@given(st.integers(1, 3000), seeds)
def test_the_places_are_a_permutation_that_can_be_inverted(rows, seed):
    assignment = sampled(rows, seed=seed)
    places = placed(assignment, np.arange(rows))
    assert np.array_equal(np.sort(places), np.arange(rows))
    assert [assignment.place_in_table(places[row]) for row in (0, rows // 2, rows - 1)] == [0, rows // 2, rows - 1]


sizes = st.integers(1, 90), st.integers(1, 5), st.integers(1, 12), st.integers(1, 4)
invalid_rows = st.sets(st.integers(1, 89)) | st.just(frozenset(range(1, 70)))


@given(*sizes, st.booleans(), seeds, invalid_rows)
def test_combined_batches_go_through_the_passes_alike_on_any_workers(rows, workers, size, steps, shuffle, seed, bad):
    assignment = sampled(rows, workers, steps=steps, epochs=3, seed=seed, shuffle=shuffle, combined=size)
    batches, usable = run(assignment, list(bad))[0], np.setdiff1d(np.arange(rows), list(bad))
    assert batches.shape == (3 * steps, size)
    assert_in_passes(batches.ravel(), usable)
    longer = run(sampled(rows, 1, steps=steps, epochs=5, seed=seed, shuffle=shuffle, combined=size), list(bad))[0]
    assert np.array_equal(longer[: 3 * steps], batches)
    assert shuffle or np.array_equal(batches.ravel(), np.resize(usable, batches.size))


@given(*sizes, st.booleans(), seeds, invalid_rows)
def test_each_worker_goes_through_its_own_share_in_full_batches(rows, workers, size, steps, shuffle, seed, bad):
    assignment = sampled(rows, workers, size, steps, 3, seed, shuffle)
    (batches, owners), usable = run(assignment, list(bad)), np.setdiff1d(np.arange(rows), list(bad))
    homes = assignment.training_worker(placed(assignment, usable))
    for worker in set(homes):
        assert list((owners == worker).sum(axis=1)) == [size] * 3 * steps
        assert_in_passes(batches[owners == worker], usable[homes == worker])
    assert np.array_equal(run(replace(assignment, epochs=5), list(bad))[0][: 3 * steps], batches)


@pytest.mark.parametrize("combined", [None, 10])
def test_each_pass_has_a_new_order(combined):
    passes = run(sampled(200, 2, 5, 20, 3, combined=combined))[0].reshape(3, 200)
    assert np.abs(np.corrcoef([np.arange(200), *passes])[np.triu_indices(4, 1)]).max() < 0.25


@pytest.mark.parametrize("rows", [100_000, 316**2, 316**2 + 1])
def test_the_sample_is_fair_to_sorted_and_to_periodic_rows(rows):
    """Each statistic is near what independent draws would give. 316 and 317 are the widths of the grid."""
    samples = np.array([np.argsort(placed(sampled(rows, seed=seed), np.arange(rows)))[:3200] for seed in range(10)])
    for groups in (samples * 100 // rows, samples % 100, samples % 316, samples % 317):
        counts = np.array([np.bincount(each) for each in groups])
        assert counts.var(axis=1).mean() == pytest.approx(counts.mean(), rel=0.15)
    for batches in (samples.reshape(-1, 32), samples.reshape(-1, 32, 2).swapaxes(1, 2).reshape(-1, 32)):
        assert batches.mean(axis=1).std() == pytest.approx(rows / (12 * 32) ** 0.5, rel=0.1)
        assert (batches % 2).mean(axis=1).std() == pytest.approx(0.5 / 32**0.5, rel=0.1)


def test_every_row_of_a_small_table_is_as_likely_to_be_used():
    counts = sum(placed(sampled(23, seed=seed), np.arange(23)) < 6 for seed in range(600))
    np.testing.assert_allclose(counts, 600 * 6 / 23, rtol=0.25)


def test_nothing_grows_with_the_table():
    tracemalloc.start()
    assignment = sampled(10**15, 3, 10, 100, 2, combined=30)
    shares = [len(places_of(assignment, worker)) for worker in range(3)]
    last = StepRows(assignment, shares, np.array([5])).rows_before(1, np.array([99]))
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (shares, last.sum(), assignment.epoch_rows) == ([2000] * 3, 5970, 3000)
    assert most < 2**20


@pytest.mark.contract
@pytest.mark.beyond_core
@pytest.mark.parametrize(
    ("assignment", "ids"),
    [
        (sampled(771, 3, 7, 5, 2, 2**40 + 1, held_out=229), range(1000)),
        (sampled(1000, 3, steps=40, seed=3, combined=32), range(1000)),
        (sampled(900, 2, 4, 10, shuffle=False, held_out=100), range(1000)),
        (sampled(10**15, 2, 10**7, 10**7), range(10**15 - 1000, 10**15)),
    ],
)
def test_spark_routes_the_rows_that_numpy_does(spark, assignment, ids):
    numbered = spark.range(ids.start, ids.stop, 1, 2).withColumn("row", F.col("id"))
    frame, worker = to_workers(SimpleNamespace(numbered=numbered, frame=numbered.select("row")), None, assignment)
    found = np.array(frame.select("row", "place", worker).collect())
    ids = np.array(ids)
    held_out, places = assignment.split(ids) if assignment.validation_rows else (ids < 0, ids)
    assert list(found[found[:, 1] < 0, 0]) == list(ids[held_out])
    places = placed(assignment, places[~held_out])
    expected = np.array([ids[~held_out], places, assignment.training_worker(places)]).T
    assert np.array_equal(found[found[:, 1] >= 0], expected[places < assignment.routed_rows])
    assert len(found) > 50
    assert physical_plan(frame).count("xxhash64") < 20  # Spark has not written the formulas out inside each other
