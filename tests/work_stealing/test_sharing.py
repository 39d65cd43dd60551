"""Fast asynchronous workers take over the windows of slow ones."""

import time
from dataclasses import replace

import keras
import numpy as np
import pyarrow as pa
import pytest
from pyspark import TaskContext

from distkeras import SimulatedCluster
from distkeras.simulation.faults import Fault, FaultyCluster, Harm
from distkeras.simulation.state import Moment
from distkeras.trainers import ADAG, DOWNPOUR, AllReduce, Forecast
from distkeras.work_stealing import cursor
from tests import faults
from tests.centre.servers import free_port
from tests.faults import assert_counted, counting, counting_arrays, counting_data, events, striking
from tests.support import assert_same_weights, blobs, classifier, frame, from_arrow, slow_except

ONE_SLOW = SimulatedCluster(step_seconds=0.1, speeds=[1, 1, 1, 0.25])


def slow_worker_one(columns):
    time.sleep(0.08 if TaskContext.get() and TaskContext.get().partitionId() == 1 else 0.005)
    return columns


def simulated(kind, cluster, rows=1600, **options):
    trainer = kind(classifier(), **{"num_workers": 4, "batch_size": 2, "num_epoch": 2, "seed": 0, **options})
    trainer.simulate(blobs(rows), cluster=cluster)
    return trainer.history


def seconds(history):
    return history.epochs["seconds"].iloc[-1]


@pytest.mark.parametrize(("kind", "overlap"), slow_except([(Forecast, False), (ADAG, True)], (Forecast, False)))
def test_all_end_together_and_the_history_says_who_took_how_much(kind, overlap):
    """With one of four workers 4x slower, no run can be over 3.25x as fast as one that waits."""
    history = simulated(kind, ONE_SLOW, overlap=overlap)
    assert seconds(simulated(AllReduce, ONE_SLOW)) / seconds(history) > 3
    workers = history.workers
    assert workers["rows"].tolist() == (800 + workers["rows_taken"] - workers["rows_given"]).tolist()
    assert workers["rows"][3] == pytest.approx(3200 / 13, rel=0.15)
    assert history.commits.groupby("owner")["rows"].sum().tolist() == [800] * 4


def test_the_slow_workers_rows_are_not_left_to_the_end():
    commits = simulated(DOWNPOUR, ONE_SLOW, num_epoch=4).commits
    for quarter in np.array_split(commits["owner"].to_numpy(), 4):
        assert np.mean(quarter == 3) == pytest.approx(0.25, abs=0.06)


@pytest.mark.usefixtures("compiled_once")
def test_next_to_nothing_moves_between_equal_workers_and_nothing_if_it_is_switched_off():
    assert simulated(DOWNPOUR, replace(ONE_SLOW, speeds=[1])).workers["rows_taken"].sum() < 0.02 * 3200
    assert simulated(DOWNPOUR, ONE_SLOW, share_rows=False).workers["rows"].tolist() == [800] * 4


@pytest.mark.parametrize(
    "cluster",
    [{"start_times": [0, 3]}, {"faults": [Fault(Harm.HANG, 1, Moment.STEP, 2, seconds=50)]}],
    ids=["late", "stalled"],
)
def test_a_worker_that_is_late_or_has_stalled_is_relieved(tmp_path, cluster):
    trainer = counting(DOWNPOUR, tmp_path, num_epoch=10, seed=0)
    trained = trainer.simulate(counting_arrays(), cluster=FaultyCluster(step_seconds=0.05, **cluster))
    assert_counted(trainer, trained, 10)
    assert trainer.history.workers["rows_taken"][0] > (40 if "start_times" in cluster else 200)


def test_a_window_that_is_larger_than_one_fetch_comes_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(cursor, "_FETCH_BYTES", 500)  # two batches
    trainer = counting(DOWNPOUR, tmp_path, num_epoch=10, communication_window=5, seed=0)
    assert_counted(trainer, trainer.simulate(counting_arrays(), cluster=replace(ONE_SLOW, speeds=[1, 0.2])), 10)
    assert trainer.history.workers["rows_taken"][0] > 100


@pytest.mark.usefixtures("compiled_once")
def test_a_schedule_ends_where_it_would_have_without_sharing():
    def rate_of_the_last_commits(share_rows):
        model = classifier(keras.optimizers.SGD(keras.optimizers.schedules.PolynomialDecay(0.1, 200, 0.0)))
        trainer = DOWNPOUR(model, num_workers=4, batch_size=2, seed=0, share_rows=share_rows)
        trained = trainer.simulate(blobs(1600), cluster=ONE_SLOW)
        return int(trained.optimizer.iterations), trainer.history.commits["staleness_distance"].iloc[-8:].min()

    (steps, distance), (plain_steps, _) = map(rate_of_the_last_commits, (True, False))
    assert steps == plain_steps == 200
    assert distance > 0, "a fast worker must not run off the end of the schedule"


@pytest.mark.parametrize("encrypt", slow_except([False, True], True))
@pytest.mark.contract
@pytest.mark.beyond_core
def test_on_spark_every_row_is_used_once_an_epoch(spark, tmp_path, encrypt):
    trainer = counting(DOWNPOUR, tmp_path, {"encrypt": encrypt}, num_epoch=6, preprocess=slow_worker_one)
    assert_counted(trainer, trainer.train(**counting_data(spark)), 6)
    assert trainer.history.workers["rows_given"][1] > 48


@pytest.mark.parametrize("victim", slow_except(["the taker", "the owner"], "the owner"))
def test_also_if_one_of_them_dies_while_rows_are_fetched(spark, tmp_path, victim):
    """Worker 0 has 72 steps of its own, so in its 77th it trains on worker 1's rows, and has committed some."""

    def kill(taker):
        (taker if victim == "the taker" else owner[0]).kill()

    trainer, owner = counting(DOWNPOUR, tmp_path, num_epoch=6, preprocess=slow_worker_one), []
    with striking(tmp_path, "start", owner.append), striking(tmp_path, "step", kill, rank=0, passes=76):
        trained = trainer.train(**counting_data(spark))
    assert_counted(trainer, trained, 6)
    assert [kind for kind in events(trainer) if kind != "lost_connection"] == ["lost_worker", "recovery"]
    assert trainer.history.workers["rows_taken"][0] > 0


@pytest.mark.slow
def test_a_replay_follows_the_rows_from_worker_to_worker(spark):
    options = {"num_workers": 2, "batch_size": 2, "num_epoch": 3, "seed": 2, "on_invalid": "skip", "overlap": True}
    trainer = Forecast(classifier(), preprocess=slow_worker_one, augment=faults.jitter, **options)
    data = frame(spark, *blobs(100))
    trained, history = trainer.train(data), trainer.history
    assert history.workers["rows_taken"][0] > 0
    assert_same_weights(trainer.simulate(data, cluster=SimulatedCluster(replay=history)), trained)


@pytest.mark.slow
def test_text_nulls_and_rows_of_any_length_are_fetched_as_they_are(spark, tmp_path):
    def decode(columns):
        rows = np.array([int(text[1:]) for text in columns["text"]])
        assert [len(each) for each in columns["ragged"]] == list(rows % 3)
        assert [each is None for each in columns["nullable"]] == list(rows % 2 == 0)
        return slow_worker_one({"features": np.eye(faults.ROWS, dtype="float32")[rows], "label": rows})

    rows = range(faults.ROWS)
    table = pa.table(
        {
            "text": [f"é{row}" for row in rows],
            "ragged": [[1.5] * (row % 3) for row in rows],
            "nullable": ["x" if row % 2 else None for row in rows],
        }
    )
    options = {"preprocess": decode, "preprocess_cols": table.column_names, "num_epoch": 6}
    trainer = counting(DOWNPOUR, tmp_path, {"memory_budget": 0}, **options)
    assert_counted(trainer, trainer.train(from_arrow(spark, table)), 6)
    assert trainer.history.workers["rows_taken"][0] > 0


@pytest.mark.slow
def test_workers_that_have_no_port_for_a_row_server_keep_their_rows(spark, tmp_path, redis_url):
    ports = {"ports": range(port := free_port(), port + 1)}  # which the driver takes
    trainer = counting(DOWNPOUR, tmp_path, ports, num_epoch=6, preprocess=slow_worker_one, redis_url=redis_url)
    assert_counted(trainer, trainer.train(**counting_data(spark)), 6)
    assert events(trainer) == ["no_sharing"]
    assert trainer.history.workers["rows"].tolist() == [144, 144]


@pytest.mark.parametrize(("servers", "queues"), [(1, True), (8, False)])
def test_workers_that_queue_at_the_centre_say_so(servers, queues):
    cluster = SimulatedCluster(step_seconds=0.01, bandwidth=2e4, servers=servers)
    found = simulated(DOWNPOUR, cluster).events
    assert [("more servers or a Redis Cluster" in text) for text in found["detail"]] == ([True] if queues else [])
