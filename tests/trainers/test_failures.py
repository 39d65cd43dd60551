"""A run that cannot go on ends with a clear error, leaves nothing behind, and the next one works."""

import os
import signal
import threading
import time

import keras
import numpy as np
import psutil
import pytest
from pyspark import TaskContext
from pyspark.sql import functions as F

from distkeras import ClusterOptions, DistKerasError, Trainer
from distkeras.errors import DivergedError
from distkeras.trainers import DOWNPOUR, AveragingTrainer
from tests.support import blobs, classifier, eventually, frame, redis_children, slow_except

PORTS = range(29100, 29120)
FOREVER = {"num_workers": 2, "num_epoch": 10**6, "verbose": 0, "cluster": ClusterOptions(ports=PORTS)}


def listening():
    return [c for c in psutil.net_connections("tcp") if c.status == "LISTEN" and c.laddr.port in PORTS]


def assert_clean_and_usable(spark):
    eventually(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())
    eventually(lambda: not listening())
    assert not redis_children()
    assert not spark.sparkContext.getJobTags()
    trainer = Trainer(classifier(), num_workers=3, cluster=ClusterOptions(ports=PORTS))
    trainer.train(frame(spark, *blobs()))
    assert list(trainer.history.epochs["rows"]) == [50]


def in_worker_one(action):
    def hook(columns):
        if TaskContext.get() and TaskContext.get().partitionId() == 1:
            action()
        return columns

    return hook


@pytest.mark.parametrize("kind", slow_except([Trainer, DOWNPOUR], Trainer))
def test_an_exception_in_a_worker_arrives_with_its_own_traceback(spark, kind):
    def users_own_function():
        raise KeyError("no such pixel")

    trainer = kind(classifier(), augment=in_worker_one(users_own_function), **FOREVER)
    with pytest.raises(DistKerasError, match="Worker 1 raised") as raised:
        trainer.train(frame(spark, *blobs()))
    assert trainer.history.events.empty, "it is not tried again"
    assert "in users_own_function" in str(raised.value)
    assert "KeyError: 'no such pixel'" in str(raised.value)
    assert "org.apache.spark" not in str(raised.value)
    assert_clean_and_usable(spark)


@pytest.mark.parametrize("kind", slow_except([Trainer, DOWNPOUR], DOWNPOUR))
def test_an_interrupt_cancels_the_job_and_frees_the_ports(spark, kind):
    trainer, bound = kind(classifier(), **FOREVER), []

    def interrupt():
        eventually(lambda: len(trainer.history.epochs), 120)
        bound.extend(listening())
        os.kill(os.getpid(), signal.SIGINT)

    sparks_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # as Jupyter does
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            trainer.train(frame(spark, *blobs()))
    finally:
        signal.signal(signal.SIGINT, sparks_handler)
    assert len(bound) >= 2
    assert {connection.laddr.ip for connection in bound} == {"127.0.0.1"}
    assert_clean_and_usable(spark)


def test_a_slow_step_is_not_taken_for_a_dead_worker(spark):
    trainer = Trainer(
        classifier(), num_workers=2, augment=in_worker_one(lambda: time.sleep(6)), cluster=ClusterOptions(timeout=3)
    )
    with pytest.warns(UserWarning, match="waiting for worker 1.* It may just be slow"):
        trainer.train(frame(spark, *blobs()))
    workers = trainer.history.workers
    assert workers["data_seconds"][1] >= 6
    assert workers["waiting_seconds"][0] > workers["waiting_seconds"][1]
    assert list(trainer.history.events["kind"]) == ["straggler"]
    assert trainer.history.events["detail"][0].startswith("Worker 1 on ")


@pytest.mark.parametrize(("kind", "limit"), slow_except([(Trainer, 0), (Trainer, 2), (DOWNPOUR, 1)], (Trainer, 0)))
def test_a_worker_that_keeps_dying_ends_the_run_after_max_failures(spark, tmp_path, kind, limit):
    def die():
        (tmp_path / str(os.getpid())).touch()
        os.kill(os.getpid(), signal.SIGKILL)

    trainer = kind(classifier(), augment=in_worker_one(die), max_failures=limit, **FOREVER)
    with pytest.raises(DistKerasError, match=f"gave up at failure {limit + 1}, as `max_failures` is {limit}"):
        trainer.train(frame(spark, *blobs()))
    assert len(list(tmp_path.iterdir())) >= limit + 1
    assert_clean_and_usable(spark)


def test_a_job_that_the_user_cancels_is_not_launched_again(spark):
    cancelling = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: spark.sparkContext.cancelAllJobs())
    with pytest.raises(DistKerasError, match="cancel"):
        Trainer(classifier(), callbacks=[cancelling], **FOREVER).train(frame(spark, *blobs()))
    assert_clean_and_usable(spark)


@pytest.mark.parametrize("kind", [Trainer, DOWNPOUR])
def test_too_few_slots(spark, kind):
    with pytest.raises(DistKerasError, match=r"needs 4 task slots.* has 3 available.*simulate"):
        kind(classifier(), num_workers=4).train(frame(spark, *blobs()))


@pytest.mark.slow
def test_slots_that_another_job_holds_are_an_error_after_the_time_out(spark):
    def hold():
        spark.sparkContext.addJobTag("holder")
        with pytest.raises(Exception, match="cancelled"):
            spark.range(0, 10**15, numPartitions=1).select(F.max(F.xxhash64("id"))).collect()

    holder = threading.Thread(target=hold)
    holder.start()
    try:
        eventually(lambda: spark.sparkContext.statusTracker().getActiveStageIds())
        with pytest.raises(DistKerasError, match=r"needs 3 task slots.*start_timeout"):
            Trainer(classifier(), num_workers=3, cluster=ClusterOptions(start_timeout=4)).train(frame(spark, *blobs()))
    finally:
        spark.sparkContext.cancelJobsWithTag("holder")
        holder.join()


@pytest.mark.parametrize("kind", slow_except([Trainer, AveragingTrainer, DOWNPOUR], Trainer))
def test_a_loss_that_turns_nan_names_its_step(spark, kind):
    x, y = blobs(48)
    x = np.abs(x)
    x[2 * 4 * 2 + 1] = -1  # the third batch of the second worker
    model = classifier(hidden=lambda: [keras.layers.Lambda(lambda x: keras.ops.sqrt(x))], loss="mse")
    trainer = kind(model, num_workers=2, batch_size=4, callbacks=[keras.callbacks.TerminateOnNaN()])
    with pytest.raises(DivergedError, match=r"NaN at step 3 of worker 1\. Lower the learning rate"):
        trainer.train(frame(spark, x, np.eye(3)[y]), shuffle=False)


@pytest.mark.parametrize("kind", [Trainer, DOWNPOUR])
def test_weights_that_overflow_in_the_very_last_step_are_not_returned(kind):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e38), "mse")
    with pytest.raises(DivergedError, match="finite"):
        kind(model, num_workers=2).simulate((blobs()[0] * 100, blobs()[1]))


def test_a_failure_of_the_users_query_is_passed_on(spark):
    data = frame(spark, *blobs()).cache()
    data.count()
    validation = data.withColumn(
        "label", F.when(F.spark_partition_id() < 3, F.col("label")).otherwise(F.raise_error("bad row"))
    )
    with pytest.raises(Exception, match="bad row"):
        Trainer(classifier()).train(data, validation=validation)
    data.unpersist()
    assert_clean_and_usable(spark)
