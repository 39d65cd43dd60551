"""Tables under the asynchronous trainers, whose rows are in the centre alone."""

import random
import shutil
import warnings
from contextlib import ExitStack, closing
from unittest.mock import patch

import keras
import numpy as np
import pytest

from distkeras import ClusterOptions, SimulatedCluster, trainers
from distkeras.centre.memory import MemoryCentre
from distkeras.driver.coordinators import saved_rows
from distkeras.embeddings.rows import Rows
from distkeras.errors import DivergedError, RunError
from distkeras.layers import DynamicEmbedding
from distkeras.simulation import launcher
from distkeras.simulation.faults import DRIVER, Fault, FaultyCluster, Harm
from distkeras.simulation.state import Moment
from tests.centre.servers import RedisCluster
from tests.centre.test_rows import Remembering
from tests.simulation.faulty import RealRedis

EPOCHS = 3
IDS = np.random.default_rng(0).integers(0, 30, 60) * 1_000_000_007
DATA = IDS, (IDS % 3 == 0).astype("float32")
_compiled = {}


def rows_of(model):
    rows = Rows.end_to_end(list(model.get_layer("table").table.blocks()))
    return rows[np.argsort(rows.ids)]


def counting(**options):
    """A trainer under which an id's vector goes up by 1 at each use, and the bias by 1 for each row."""
    ids = keras.Input((), dtype="int64")
    vectors = DynamicEmbedding(1, embeddings_initializer="zeros", name="table")(ids)
    ones = keras.layers.Dense(1, kernel_initializer="zeros", name="ones")(keras.ops.zeros_like(vectors))
    model = keras.Model(ids, vectors + ones)
    model.compile(keras.optimizers.SGD(2.0), lambda wanted, found: -found[:, 0])
    defaults = {"num_workers": 3, "batch_size": 2, "num_epoch": EPOCHS, "communication_window": 2, "seed": 1}
    return trainers.DOWNPOUR(model, verbose=0, **defaults | options)


def count(trainer, cluster=None, validation=DATA):
    """The counting model is compiled once for all runs, as that is most of the time of each."""

    def compiled(plan, archive):
        return _compiled.get(0) or _compiled.setdefault(0, compile_anew(plan, archive))

    compile_anew = launcher.compiled
    with patch.object(launcher, "compiled", compiled), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The run is waiting for")
        return trainer.simulate(DATA, validation=validation, cluster=cluster or SimulatedCluster(step_seconds=0.1))


def assert_each_use_counted(model, epochs=EPOCHS):
    (ids, uses), rows = np.unique(IDS, return_counts=True), rows_of(model)
    assert np.array_equal(rows.ids, ids)
    assert rows.counts.tolist() == rows.vectors[:, 0].tolist() == (epochs * uses).tolist()
    assert model.get_layer("ones").bias.numpy() == epochs * len(IDS)


def learner(min_count=1, optimizer=None):
    keras.utils.set_random_seed(0)
    table = DynamicEmbedding(4, min_count, name="table")
    model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(1, "sigmoid")])
    model.compile(optimizer or keras.optimizers.Adam(0.05), "binary_crossentropy")
    return model


def check_faults(seed, folder, **cluster):
    chance = random.Random(seed)
    harms = [Harm.KILL, Harm.KILL_JOB, Harm.FREEZE, Harm.CUT, Harm.LOSE_REPLY, Harm.WIPE_CENTRE, Harm.OLD_DUMP]

    def fault():
        harm = chance.choice(harms)
        who = DRIVER if harm in (Harm.WIPE_CENTRE, Harm.OLD_DUMP) and chance.random() < 0.5 else chance.randrange(3)
        moment = chance.choice([None, Moment.CENTRE]) if harm is not Harm.LOSE_REPLY else None
        return Fault(harm, who, moment, chance.randrange(chance.choice([10, 30, 80])), chance.uniform(0.1, 4))

    options = chance.choice([{}, {"checkpoint_dir": folder / str(seed)}]) | chance.choice([{}, {"warmup_steps": 3}])
    options |= {"overlap": chance.random() < 0.5, "max_staleness": chance.choice([None, None, 1]), "max_failures": 20}
    limits = ClusterOptions(timeout=2, stall_timeout=4, snapshot_seconds=chance.choice([None, 0, 0.5]))
    faults = [fault() for _ in range(chance.randint(1, 4))]
    speeds, servers = [chance.choice([1, 0.3]) for _ in range(3)], chance.randint(1, 3)
    cluster = FaultyCluster(faults=faults, step_seconds=0.1, speeds=speeds, servers=servers, **cluster)
    trainer = counting(cluster=limits, **options)
    assert_each_use_counted(count(trainer, cluster, chance.choice([None, DATA, DATA])))
    if "val_loss" in trainer.history.epochs:  # a validation never sees fewer uses than the driver has counted
        once = len(IDS) + np.mean(np.unique(IDS, return_counts=True)[1] ** 2) * len(set(IDS)) / len(IDS)
        assert trainer.history.epochs["val_loss"].iloc[-1] == pytest.approx(-EPOCHS * once)
    return cluster.fired


@pytest.mark.parametrize(
    "seeds", [[0, 1, 2, 10, 34], pytest.param(range(5, 150), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_each_window_reaches_each_row_once_whatever_fails(tmp_path, seeds):
    fired = []
    for seed in seeds:
        try:
            fired += check_faults(seed, tmp_path)
        except BaseException as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert len(fired) >= len(seeds)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 40), marks=pytest.mark.slow)], ids=["few", "many"])
def test_the_same_holds_in_redis(tmp_path, redis_url, server, seeds):
    for seed in seeds:
        with closing(RealRedis(redis_url, server)) as host:
            assert check_faults(1000 + seed, tmp_path, host=host) is not None
        server.flushall()


@pytest.mark.parametrize("epoch", range(EPOCHS))
def test_a_centre_that_is_lost_in_a_validation_does_not_change_its_result(epoch):
    """One worker, so that the rows are exactly those of the sync point."""
    cluster, epochs = FaultyCluster(step_seconds=0.1), iter(range(EPOCHS))

    class Wiping(keras.callbacks.Callback):
        def on_test_begin(self, logs):
            if next(epochs) == epoch:
                cluster.host.wipe()

    trainer = counting(num_workers=1, communication_window=10, callbacks=[Wiping()])
    assert_each_use_counted(count(trainer, cluster))
    assert "lost_centre" in set(trainer.history.events["kind"])
    losses = trainer.history.epochs["val_loss"].to_numpy()
    np.testing.assert_allclose(losses, losses[-1] * np.arange(1, 4) / 3, rtol=1e-5)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_callback_sees_the_rows_that_were_validated_and_those_are_of_its_epoch(overlap):
    seen = []

    class Looking(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            vectors, bias = self.model.get_layer("table").table.find(IDS).vectors, self.model.get_layer("ones").bias
            assert logs["val_loss"] == pytest.approx(-vectors.mean() - bias.numpy()[0])
            seen.append(rows_of(self.model).counts.sum() - (epoch + 1) * len(IDS))

    slow = SimulatedCluster(step_seconds=0.1, speeds=[1, 0.1, 1])
    assert_each_use_counted(count(counting(callbacks=[Looking()], overlap=overlap), slow))
    assert len(seen) == EPOCHS
    assert 0 <= min(seen) <= max(seen) <= (2 + overlap) * 3 * 4, "at most the windows that were under way"


def test_rows_leave_the_centre_only_for_those_who_use_them():
    class Reading(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            assert self.model.get_layer("ones").bias.numpy() >= (epoch + 1) * len(IDS)

    with patch.object(MemoryCentre, "freeze", autospec=True, side_effect=MemoryCentre.freeze) as freeze:
        assert_each_use_counted(count(counting(callbacks=[Reading()])))
    assert freeze.call_count == 1, "for the result"


def stopping_in(epoch):
    def stop(number, logs):
        if number == epoch:
            raise KeyError("stop")

    return keras.callbacks.LambdaCallback(on_epoch_end=stop)


def test_a_checkpoint_is_resumed_exactly_on_more_servers(tmp_path):
    first = counting(checkpoint_dir=tmp_path, callbacks=[stopping_in(1)])
    with pytest.raises(KeyError):
        count(first)
    assert 2 * len(IDS) <= rows_of(first.model).counts.sum() < 2.5 * len(IDS), "the model so far has its rows"
    second = counting(checkpoint_dir=tmp_path, resume=True, callbacks=[stopping_in(9)])
    assert_each_use_counted(count(second, SimulatedCluster(servers=3)))
    assert len(second.history.commits) == len(IDS) * EPOCHS // 4


def test_a_run_goes_on_with_other_workers_and_for_more_epochs(tmp_path):
    count(counting(checkpoint_dir=tmp_path))
    assert_each_use_counted(count(counting(checkpoint_dir=tmp_path, resume=True, num_workers=5, num_epoch=4)), 4)


def test_a_run_outlives_the_files_of_its_rows(tmp_path):
    def remove(epoch, logs):
        shutil.rmtree(tmp_path / "table-rows", ignore_errors=True)

    trainer = counting(checkpoint_dir=tmp_path, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=remove)])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Training goes on")
        assert_each_use_counted(count(trainer))


def test_workers_that_were_paused_for_a_long_copy_go_on(monkeypatch):
    monkeypatch.setattr(saved_rows, "_LONG_BYTES", 0)
    trainer = counting(cluster=ClusterOptions(snapshot_seconds=0.3))
    assert_each_use_counted(count(trainer, FaultyCluster(step_seconds=0.1), validation=None))


@pytest.mark.contract
@pytest.mark.beyond_core
@pytest.mark.parametrize("overlap", [pytest.param(False, marks=pytest.mark.slow), True])
def test_one_worker_of_downpour_trains_the_rows_as_a_single_trainer_does(overlap):
    options = {"batch_size": 4, "num_epoch": 2, "seed": 2, "num_workers": 1, "verbose": 0}
    found = trainers.DOWNPOUR(learner(3), communication_window=4, overlap=overlap, **options).simulate(DATA)
    expected = trainers.SingleTrainer(learner(3), **options).simulate(DATA)
    assert 0 < rows_of(expected).made.sum() < len(set(IDS))
    for ours, theirs in zip(rows_of(found).arrays, rows_of(expected).arrays, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


class Damped(Remembering):
    def pull(self, centre, state, workers):
        return centre + 0.01 * state["total"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DOWNPOUR", "AGN", "ADAG", "DynSGD", "AEASGD", "EAMSGD", "Forecast", "Asynchronous"])
def test_every_trainer_learns_the_rows(name):
    options = {"num_workers": 2, "batch_size": 4, "num_epoch": 12, "communication_window": 2, "seed": 1, "verbose": 0}
    options |= {"rule": Damped()} if name == "Asynchronous" else {}
    optimizer = keras.optimizers.SGD(1.0) if name == "EAMSGD" else None
    trainer = getattr(trainers, name)(learner(optimizer=optimizer), **options)
    trained = trainer.simulate(DATA, validation=DATA)
    assert rows_of(trained).counts.sum() == 12 * len(IDS)
    assert trainer.history.epochs["val_loss"].iloc[-1] < 0.3
    assert trainer.history.epochs["val_loss"].iloc[-1] == pytest.approx(trained.evaluate(*DATA, verbose=0), abs=1e-5)
    again = getattr(trainers, name)(trained, **options | {"num_epoch": 1}).simulate(DATA)
    assert rows_of(again).counts.sum() == 13 * len(IDS)


@pytest.mark.slow
def test_after_a_divergence_the_rows_and_the_other_weights_are_of_one_moment(tmp_path):
    def rate(epoch, _):
        return 2.0 if epoch < 2 else 3e38

    options = {"num_workers": 1, "num_epoch": 4, "callbacks": [keras.callbacks.LearningRateScheduler(rate)]}
    trainer = counting(checkpoint_dir=tmp_path, **options)
    with pytest.raises(DivergedError):
        count(trainer)
    assert_each_use_counted(trainer.model, 2)


@pytest.mark.slow
def test_the_rows_are_spread_over_a_cluster_and_outlive_one_of_its_primaries(spark, tmp_path):
    def kill(epoch, logs):
        if epoch == 0:
            sizes = [
                [node("HLEN", key) for key in node.client.scan_iter("*:value", _type="hash")] for node in primaries
            ]
            assert all(len(each) == 1 and each[0] > 2 for each in sizes)
            primaries[1].process.kill()

    rows = spark.createDataFrame(
        list(zip(*(each.tolist() for each in DATA), strict=True)), "features long, label float"
    )
    with ExitStack() as stack:
        primaries = (cluster := RedisCluster(stack, tmp_path, replicas=True)).primaries()
        killing = keras.callbacks.LambdaCallback(on_epoch_end=kill)
        trainer = counting(num_workers=2, redis_url=cluster.url, callbacks=[killing], overlap=True)
        assert_each_use_counted(trainer.train(rows, validation=rows))
        assert len(set(cluster.primaries()) - set(primaries)) == 1
        assert cluster.keys() == []


@pytest.mark.slow
def test_texts_and_a_frozen_table_on_spark_until_the_server_is_full(spark, redis_url, server, tmp_path):
    def trainer(model, **options):
        columns = {"features_col": ["word", "number"], "checkpoint_dir": tmp_path, "redis_url": redis_url}
        cluster = ClusterOptions(timeout=5)
        return trainers.ADAG(model, num_workers=2, num_epoch=4, seed=1, verbose=0, cluster=cluster, **columns | options)

    def model():
        word, number = keras.Input((), dtype="string"), keras.Input((), dtype="int64")
        frozen = DynamicEmbedding(4, name="frozen", trainable=False)
        frozen.set_table(numbers)
        both = keras.layers.Concatenate()([DynamicEmbedding(4, name="table")(word), frozen(number)])
        model = keras.Model([word, number], keras.layers.Dense(1, "sigmoid")(both))
        model.compile("adam", "binary_crossentropy")
        return model

    def fill(epoch, logs):
        if epoch == 1:
            server.config_set("maxmemory", 1)

    numbers = trainers.SingleTrainer(learner(), verbose=0).simulate(DATA).get_layer("table").table
    table = [(f"wörd {each}", each, label) for each, label in zip(*(each.tolist() for each in DATA), strict=True)]
    rows = spark.createDataFrame(table, "word string, number long, label float")
    with pytest.raises(RunError, match="The server is full: raise its `maxmemory`"):
        trainer(model(), callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=fill)]).train(rows, validation=rows)
    server.config_set("maxmemory", 0)
    trained = trainer(model(), resume=True, callbacks=[keras.callbacks.LambdaCallback()]).train(rows, validation=rows)
    found = rows_of(trained)
    assert dict(zip(found.ids, found.counts, strict=True)) == {
        f"wörd {each}".encode(): 4 * uses for each, uses in zip(*np.unique(IDS, return_counts=True), strict=True)
    }
    kept = trained.get_layer("frozen").table.find(np.unique(IDS))
    assert np.array_equal(kept.vectors, numbers.find(np.unique(IDS)).vectors)
    assert kept.counts.sum() == len(IDS)
    assert server.keys() == []
