"""`min_workers` on one machine. standalone/test_across_hosts.py takes executors away and gives them back."""

from contextlib import closing

import pytest

from distkeras import ClusterOptions, DistKerasError, sweep
from distkeras.simulation.faults import DRIVER, Fault, Harm
from distkeras.spark.job.elastic import Elasticity, StandbyTasks
from distkeras.spark.session.detect import cluster_of
from distkeras.trainers import DOWNPOUR, AllReduce, DiLoCo
from distkeras.transport.control import DriverLink
from tests.faults import assert_counted, counting, counting_data, events, sensitive, sensitive_data
from tests.simulation.faulty import FAMILIES, Case, check
from tests.support import assert_same_weights, blobs, classifier, eventually, slow_except


@pytest.mark.parametrize("family", slow_except([*FAMILIES], "DiLoCo", "DOWNPOUR"))
def test_a_run_shrinks_and_grows_and_neither_is_a_failure(family):
    shrink, grow = Fault(Harm.SHRINK, DRIVER, passes=6), Fault(Harm.GROW, DRIVER, passes=16)
    trainer, fired = check(Case(family, [shrink, grow], {"max_failures": 0}))
    assert fired == [shrink, grow]
    assert events(trainer) == ["resize", "resize"]


@pytest.mark.parametrize(
    ("kind", "options"),
    slow_except([(AllReduce, {}), (AllReduce, {"synchronized": True}), (DiLoCo, {"overlap": True})], (AllReduce, {})),
)
@pytest.mark.contract
@pytest.mark.beyond_core
def test_five_workers_in_three_slots_give_what_five_slots_would(spark, tmp_path, kind, options):
    trainer = sensitive(kind, tmp_path, num_workers=5, min_workers=2, **options)
    trained = trainer.train(**sensitive_data(spark))
    assert "3 task slots for its 5 workers" in trainer.history.events.set_index("kind")["detail"]["resize"]
    assert_same_weights(trained, trainer.simulate(blobs(51), validation=blobs(16, seed=1)))


def test_so_do_asynchronous_ones(spark, tmp_path):
    trainer = counting(DOWNPOUR, tmp_path, num_workers=4, min_workers=1)
    assert_counted(trainer, trainer.train(**counting_data(spark)))


def test_fewer_slots_than_min_workers_are_an_error(spark, tmp_path):
    trainer = sensitive(AllReduce, tmp_path, num_workers=8, min_workers=4, cluster=ClusterOptions(start_timeout=5))
    with pytest.raises(DistKerasError, match="slots"):
        trainer.train(**sensitive_data(spark))
    with pytest.raises(ValueError, match="at most `num_workers`"):
        AllReduce(classifier(), num_workers=2, min_workers=3)


@pytest.mark.parametrize(
    ("tasks", "slots", "at_once", "later"),
    [(8, 5, 8, 5), (8, 1, 8, 8), (2, 4, 2, 4), (4, 7, 4, 4), (4, 8, 8, 8)],
    ids=["shrinks", "not below its least", "grows", "not in vain", "to its full size at once"],
)
def test_when_it_resizes(tasks, slots, at_once, later):
    size = Elasticity(8, 2, tasks, start_timeout=120)
    size.observe(slots, now=100)
    assert (size.wanted(101), size.wanted(111)) == (at_once, later)


def test_workers_that_share_rows_take_every_further_slot():
    size = Elasticity(8, 2, 4, start_timeout=120)
    size.shares_rows = True
    size.observe(5, now=100)
    assert size.wanted(111) == 5


def test_a_sweep_may_have_fewer_workers_than_min_workers():
    trainer = DOWNPOUR(classifier(), num_workers=8, min_workers=4, verbose=0)
    result = sweep(trainer, blobs(64), workers=[2], windows=[2], validation=0.25, simulate=True)
    assert len(result.comparison.curves["2 workers, window 2"]) == 1


def test_standby_tasks_that_gave_up_their_slots_are_replaced(spark):
    """Three of four standby tasks get a slot, so their job never ends by itself."""
    cluster = cluster_of(spark)
    network = cluster.network(ClusterOptions())
    with cluster.own_jobs(), closing(DriverLink(network)) as link:
        standby_tasks = StandbyTasks(cluster, link, network, launch=1)

        def has(count):
            standby_tasks.keep(4)
            if received := link.receive(50):
                standby_tasks.enrol(received[0], received[1].report)
            return standby_tasks.count == count

        try:
            for _ in range(2):
                eventually(lambda: has(3))
                standby_tasks.release()
        finally:
            standby_tasks.end()
