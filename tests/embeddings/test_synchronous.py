"""A DynamicEmbedding under the synchronous trainers. The oracle is a worker that has all the rows."""

from unittest.mock import patch

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

from distkeras import ClusterOptions, SimulatedCluster
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.sharding import prefetching
from distkeras.embeddings.sharding.owners import OwnedRows
from distkeras.layers import DynamicEmbedding
from distkeras.simulation.faults import Fault, FaultyCluster, Harm
from distkeras.simulation.state import Moment
from distkeras.trainers import AllReduce, AveragingTrainer, DiLoCo
from distkeras.workers import allreduce, base
from tests.support import frame, slow_except

ROWS = 61  # so that the last step leaves a worker without rows


def clicks(rows=ROWS):
    chance = np.random.default_rng(0)
    x = {
        "user": chance.integers(-12, 12, rows) * 2**40,
        "tags": np.array(["", "a", "é", "bb", "c", "dd", "e"], object)[chance.integers(0, 7, (rows, 3))],
    }
    x["tags"][:, 0] = "a"
    return x, chance.random(rows, "float32")


def model_of(optimizer, min_count=1, head=True, length=3, mask_zero=True):
    keras.utils.set_random_seed(0)
    inputs = {
        "user": keras.Input((), dtype="int64", name="user"),
        "tags": keras.Input((length,), dtype="string", name="tags"),
    }
    user = DynamicEmbedding(4, min_count, seed=1, name="users")(inputs["user"])
    tags = DynamicEmbedding(4, min_count, mask_zero=mask_zero, seed=2, name="words")(inputs["tags"])
    tags = layers.GlobalAveragePooling1D()(tags)
    output = layers.Dense(1)(layers.Concatenate()([user, tags, user * tags])) if head else layers.Dot(1)([user, tags])
    model = keras.Model(inputs, output)
    model.compile(optimizer, "mse")
    return model


def tables_of(model):
    found = [layer for layer in model.layers if isinstance(layer, DynamicEmbedding)]
    return [Rows.end_to_end(list(layer.table.blocks())) for layer in sorted(found, key=lambda layer: layer.name)]


def assert_same(model, expected, tolerance=1e-5):
    for rows, wanted in zip(tables_of(model), tables_of(expected), strict=True):
        assert [array.tolist() for array in rows.arrays[:3]] == [array.tolist() for array in wanted.arrays[:3]]
        np.testing.assert_allclose(rows.values, wanted.values, atol=tolerance, rtol=tolerance)
    for layer, other in zip(model.layers, expected.layers, strict=True):
        if not isinstance(layer, DynamicEmbedding):
            for weight, wanted in zip(layer.get_weights(), other.get_weights(), strict=True):
                np.testing.assert_allclose(weight, wanted, atol=tolerance, rtol=tolerance)


def assert_any_number_of_workers(model, data, **options):
    options = {"global_batch_size": 6, "num_epoch": 2, "seed": 0, "verbose": 0, **options}
    alone, several = (AllReduce(model, num_workers=workers, **options) for workers in (1, 3))
    expected = alone.simulate(data, validation=data)
    assert_same(several.simulate(data, validation=data), expected)
    np.testing.assert_allclose(several.history.epochs["val_loss"], alone.history.epochs["val_loss"], rtol=1e-4)
    return expected


OPTIMIZERS = {
    "Adam": lambda: optimizers.Adam(0.01, epsilon=1e-4),
    "global_clipnorm": lambda: optimizers.Adagrad(0.3, global_clipnorm=0.1),
    "loss scaling": lambda: optimizers.LossScaleOptimizer(optimizers.Adagrad(0.3)),
}


@pytest.mark.parametrize("name", slow_except(OPTIMIZERS, "Adam"))
def test_any_number_of_workers_make_the_same_rows(name):
    with patch.object(allreduce, "_AHEAD_BYTES", 200):
        users, _ = tables_of(assert_any_number_of_workers(model_of(OPTIMIZERS[name](), min_count=5), clicks()))
    assert users.made.tolist() == (users.counts >= 5).tolist()
    assert 0 < users.made.sum() < len(users)
    assert users.counts.sum() == 2 * ROWS


@pytest.mark.slow
def test_a_step_that_cannot_be_split_borrows_the_rows():
    def whole(trainer, workers):
        return allreduce.AllReduceScheme(is_whole=True)

    with patch.object(AllReduce, "_scheme", whole), patch.object(prefetching.Prefetcher, "steps", None):
        assert_any_number_of_workers(model_of(optimizers.Adagrad(0.3), min_count=3), clicks())


@pytest.mark.slow
@pytest.mark.parametrize("pad_values", [None, {"tags": ""}], ids=["by shape", "padded"])
def test_lists_of_unequal_length_count_the_padding_of_the_combined_batch(spark, pad_values):
    x, y = clicks()
    lists = [row[: 1 + (number % 5 == 0) + (number % 11 == 0)].tolist() for number, row in enumerate(x["tags"])]
    model = model_of(optimizers.Adagrad(0.3), min_count=2, length=None, mask_zero=False)
    rows = frame(spark, label=y, user=x["user"], tags=lists)
    assert_any_number_of_workers(model, rows, features_col={"user": "user", "tags": "tags"}, pad_values=pad_values)


class WithPositions(keras.Model):
    """Every worker looks the same positions up, in a table that also has ids of its own rows."""

    def __init__(self):
        super().__init__()
        self.table = DynamicEmbedding(4, seed=0)

    def call(self, ids):
        return ops.sum(self.table(ids) * self.table(ops.arange(3)), axis=(1, 2))


@pytest.mark.slow
def test_a_look_up_that_belongs_to_the_batch_is_squared_once():
    model = WithPositions()
    model.compile(optimizers.Adagrad(0.3, initial_accumulator_value=1e-4), "mse")
    data = np.random.default_rng(0).integers(-9, 9, (ROWS, 3), "int32"), clicks()[1]
    options = {"global_batch_size": 6, "seed": 0, "verbose": 0}
    [alone], [several] = (tables_of(AllReduce(model, num_workers=n, **options).simulate(data)) for n in (1, 3))
    np.testing.assert_allclose(several.values, alone.values, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("head", [True, False])
def test_averaging_after_each_step_of_sgd_is_allreduce(head):
    model, options = model_of(optimizers.SGD(0.5), head=head), {"num_workers": 3, "batch_size": 2, "verbose": 0}
    averaged = AveragingTrainer(model, communication_window=1, **options).simulate(clicks(), shuffle=False)
    assert_same(averaged, AllReduce(model, **options).simulate(clicks(), shuffle=False))


@pytest.mark.slow
def test_the_rows_that_a_slow_worker_leaves_out_are_not_counted():
    trainer = AllReduce(model_of(optimizers.Adagrad(0.1)), num_workers=3, batch_size=4, min_share=0.25, verbose=0)
    users, _ = tables_of(trainer.simulate(clicks(1500), cluster=SimulatedCluster(speeds=[1, 1, 0.2])))
    assert users.counts.sum() == trainer.history.workers["rows"].sum() < 1500


@pytest.mark.slow
def test_how_far_ahead_batches_are_made_does_not_change_what_augment_draws():
    """With fewer rows in a step than workers, a worker has steps without rows between those with some."""

    def augment(columns):
        return columns | {"user": np.random.randint(0, 9, len(columns["user"]))}

    def run(ahead):
        options = {"features_col": {"user": "user", "tags": "tags"}, "augment": augment, "seed": 0, "verbose": 0}
        trainer = AllReduce(model_of(optimizers.SGD(0.1)), num_workers=3, global_batch_size=2, **options)
        with patch.object(allreduce, "_AHEAD_BYTES", ahead):
            return trainer.simulate(clicks(20))

    assert_same(run(1), run(2**20), 0)


WINDOWED = {
    "DiLoCo": (DiLoCo, {}),
    "overlap": (AveragingTrainer, {"overlap": True}),
    "int8": (AveragingTrainer, {"compression": "int8"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WINDOWED)
def test_rows_get_the_plain_mean_whatever_the_other_weights_get(name):
    (kind, own), model = WINDOWED[name], model_of(optimizers.Adagrad(0.3), min_count=2, head=False)
    options = {"num_workers": 3, "batch_size": 2, "communication_window": 3, "seed": 0, "verbose": 0}
    trained = kind(model, **options, **own).simulate(clicks(), validation=clicks())
    assert_same(trained, AveragingTrainer(model, **options).simulate(clicks()), 0)


FAULTY = {
    "AllReduce": (AllReduce, {"compression": "bfloat16"}),
    "DiLoCo": (DiLoCo, {"communication_window": 130, "overlap": True, "compression": "int8"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_amid_rows_that_are_on_their_way_changes_no_bit(name):
    (kind, own), model, data = FAULTY[name], model_of(optimizers.Adagrad(0.1), min_count=3), clicks(600)
    options = {"num_workers": 2, "batch_size": 1, "seed": 0, "verbose": 0, **own}
    expected = kind(model, **options).simulate(data)
    passes = (40, 700) if kind is AllReduce else (3, 14)
    faults = [Fault(Harm.KILL, 1, Moment.EXCHANGE, passes[0]), Fault(Harm.CUT, 0, Moment.EXCHANGE, passes[1])]
    cluster = FaultyCluster(faults=faults)
    trainer = kind(model, cluster=ClusterOptions(snapshot_seconds=0.2), **options)
    assert_same(trainer.simulate(data, cluster=cluster), expected, 0)
    assert len(cluster.fired) == 2


@pytest.mark.slow
def test_validation_fetches_few_vectors_at_once():
    def validated(values):
        trainer = AllReduce(model_of("sgd"), num_workers=2, batch_size=2, seed=0, verbose=0)
        with (
            patch.object(base, "_VALIDATION_VALUES", values),
            patch.object(OwnedRows, "fetch", autospec=True, side_effect=OwnedRows.fetch) as fetch,
        ):
            trainer.simulate(clicks(8), validation=clicks())
        return trainer.history.epochs["val_loss"][0], max(sum(map(len, call.args[1])) for call in fetch.call_args_list)

    (whole, most), (in_parts, fewer) = validated(10**6), validated(40)
    assert in_parts == pytest.approx(whole, rel=1e-5)
    assert fewer <= 10 < most
