"""Workers that live, but make no progress."""

import ctypes
import time
from contextlib import ExitStack, closing

import pytest
from pyspark import TaskContext

from distkeras import ClusterOptions, DistKerasError, Trainer
from distkeras.protocol.reports import Heartbeat
from distkeras.simulation.faults import Fault, FaultyCluster, Harm
from distkeras.simulation.state import Moment
from distkeras.spark.job.attempts import Attempt, Heartbeats
from distkeras.trainers import DOWNPOUR
from distkeras.transport.control import DriverLink, WorkerLink
from tests.faults import events
from tests.support import blobs, classifier, distance, frame, loopback, slow_except


def hanging(folder, hang):
    """An `augment` in which worker 1 hangs, the first time that it gets there."""

    def fetch_from_a_dead_service(columns):
        if TaskContext.get() and TaskContext.get().partitionId() == 1 and not (folder / "hung").exists():
            (folder / "hung").touch()
            hang()
        return columns

    return fetch_from_a_dead_service


@pytest.mark.parametrize("kind", slow_except([Trainer, DOWNPOUR], Trainer))
def test_a_hanging_worker_is_named_with_its_place_and_replaced_at_the_deadline(spark, tmp_path, kind):
    options = {"num_workers": 2, "batch_size": 4, "seed": 0, "augment": hanging(tmp_path, lambda: time.sleep(300))}
    trainer = kind(classifier(), cluster=ClusterOptions(timeout=4, stall_timeout=8), **options)
    with pytest.warns(UserWarning, match=r"waiting for worker 1, which .* `fetch_from_a_dead_service` \(.*py:\d+\)"):
        trained = trainer.train(frame(spark, *blobs()))
    assert events(trainer) == ["lost_worker", "recovery"]
    assert "`stall_timeout` is 8 s" in trainer.history.events["detail"][0]
    assert list(trainer.history.epochs["rows"]) == [50]
    if kind is Trainer:
        assert distance(trained, Trainer(classifier(), **options).simulate(frame(spark, *blobs()))) < 1e-6


@pytest.mark.slow
def test_so_is_one_that_holds_pythons_lock(spark, tmp_path):
    augment = hanging(tmp_path, lambda: ctypes.PyDLL(None).sleep(40))
    trainer = Trainer(classifier(), num_workers=2, augment=augment, max_failures=0)
    trainer.cluster = ClusterOptions(stall_timeout=8)
    with pytest.raises(DistKerasError, match=r"Worker 1 .* held by a call that does not return"):
        trainer.train(frame(spark, *blobs()))


@pytest.mark.slow
def test_workers_that_all_freeze_before_they_call_in(spark, monkeypatch):
    def never_calls_in(*arguments):
        return lambda batches: time.sleep(300)

    monkeypatch.setattr("distkeras.spark.job.launcher.WorkerTask", never_calls_in)
    trainer = Trainer(classifier(), num_workers=2, max_failures=0, cluster=ClusterOptions(timeout=2, stall_timeout=4))
    with (
        pytest.warns(UserWarning, match=r"waiting for workers \[0, 1\], .* has not called in"),
        pytest.raises(DistKerasError, match=r"Each of the 2 workers .* `stall_timeout` is 4 s"),
    ):
        trainer.train(frame(spark, *blobs()))


def seconds_told(caught):
    return [int(str(each.message).split(" for ")[2].split()[0]) for each in caught if "waiting" in str(each.message)]


def test_without_a_deadline_the_user_is_told_ever_more_seldom_and_the_run_goes_on():
    trainer = Trainer(classifier(), num_workers=2, verbose=0)
    with pytest.warns(UserWarning, match=r"waiting for worker 1.*set `ClusterOptions\(stall_timeout") as caught:
        trainer.simulate(blobs(), cluster=FaultyCluster(faults=[Fault(Harm.HANG, 1, Moment.STEP, seconds=300)]))
    assert seconds_told(caught) == pytest.approx([60, 120, 240], abs=3)
    assert events(trainer) == []


def test_a_slow_start_does_not_hide_a_later_hang():
    faults = [Fault(Harm.HANG, 1, Moment.START, seconds=130), Fault(Harm.HANG, 1, Moment.STEP, seconds=70)]
    with pytest.warns(UserWarning, match="waiting for worker 1") as caught:
        Trainer(classifier(), num_workers=2, verbose=0).simulate(blobs(), cluster=FaultyCluster(faults=faults))
    assert seconds_told(caught) == pytest.approx([60, 120, 60], abs=3)


def test_a_heartbeat_comes_from_inside_the_users_code_and_says_nothing_of_a_worker_that_waits():
    def users_function():
        time.sleep(1)

    def heartbeats():
        return [message.report for _, message in iter(lambda: driver.receive(50), None)]

    with ExitStack() as stack:
        driver = stack.enter_context(closing(DriverLink(loopback())))
        worker = stack.enter_context(closing(WorkerLink(loopback(), driver.endpoint, 0, heartbeat_seconds=0.2)))
        users_function()
        stuck = [heartbeat for heartbeat in heartbeats() if "users_function" in heartbeat.where]
        assert stuck[-1].seconds > 0.3
        time.sleep(0.25)
        worker.check()
        time.sleep(0.25)
        worker.check()
        assert heartbeats()[-1].seconds < stuck[-1].seconds


def test_silence_counts_only_while_the_driver_listens():
    heartbeats, attempt = Heartbeats(limit=10), Attempt(b"", 3, 0, "host", 3)
    heartbeats.hear(attempt, Heartbeat(9, "`f`"))
    heartbeats.listened += 9
    assert not list(heartbeats.stalls([attempt]))
    heartbeats.listened += 1
    assert [(stall.ranks, stall.seconds) for stall in heartbeats.stalls([attempt])] == [([3], 10)]
