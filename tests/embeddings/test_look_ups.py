"""Which ids a step looks up, their codes, and which embeddings become tables.

New rows start from a constant, so renaming the ids changes nothing. The oracle is `fit` of an `Embedding` on small ids.
"""

import itertools
import math
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

from distkeras import SimulatedCluster, backends
from distkeras.backends.common.look_ups import LookUps
from distkeras.backends.common.look_ups.coding import Codes
from distkeras.data.binding import Binding, Feed
from distkeras.driver import run
from distkeras.embeddings.ids import as_ids
from distkeras.errors import DataError, ModelError
from distkeras.layers import DynamicEmbedding
from distkeras.model.inputs.codes import FIRST_CODE, needs_codes
from distkeras.model.internals import all_layers
from distkeras.protocol.tables import RowFormat, TableSpec
from distkeras.trainers import AllReduce, SingleTrainer
from tests.support import assert_same_weights, on_tensorflow, slow_except, tf

pytestmark = pytest.mark.contract
FREE = SimulatedCluster(latency=0, bandwidth=math.inf)
FIRST = keras.initializers.Constant(0.1)
DRAWS = itertools.count()
NAMES = {  # of the ids 0 to 8. Several are the same in their low 32 bits, as floats, or as numbers
    "int64": np.array([0, 5, 2**32 + 5, 2**32, -(2**63), 2**63 - 1, 2**62 + 1, 2**62, FIRST_CODE]),
    "string": np.array(["", "7", "007", "7.0", "é", "a\0b", "a\0c", "0", "nan"], object),
}


def ratings(rows=24):
    chance = np.random.default_rng(0)
    seen = chance.integers(1, 9, (rows, 3)) * (np.arange(3) < chance.integers(1, 4, (rows, 1)))
    return {"item": chance.integers(1, 9, rows), "seen": seen}, chance.random(rows).astype("float32")


def named(x, dtype):
    return {key: NAMES[dtype][ids] for key, ids in x.items()}


def dense(units=1):
    return layers.Dense(units, kernel_initializer=keras.initializers.RandomNormal(0, 1, seed=1))


def functional(table, dtype):
    inputs = {"item": keras.Input((), dtype=dtype, name="item"), "seen": keras.Input((3,), dtype=dtype, name="seen")}
    seen = layers.GlobalAveragePooling1D()(table(inputs["seen"]))
    return keras.Model(inputs, dense()(layers.Concatenate()([seen * table(inputs["item"]), seen])))


def nested(table, dtype):
    inputs = {"item": keras.Input((), dtype=dtype, name="item"), "seen": keras.Input((3,), dtype=dtype, name="seen")}
    tower = keras.Sequential([keras.Input((4,), dtype=dtype), table, layers.GlobalAveragePooling1D(), dense()])
    return keras.Model(inputs, tower(layers.Concatenate()([layers.Reshape((1,))(inputs["item"]), inputs["seen"]])))


class Subclassed(keras.Model):
    """It slices and compares its ids, and has a Sequential without an `Input`."""

    def __init__(self, table, dtype=None):
        super().__init__()
        self.tower, self.head = keras.Sequential([table, dense(2)]), dense()

    def call(self, x):
        is_new = ops.cast(x["seen"][:, 0] != x["item"], "float32")[:, None]
        return self.head(self.tower(x["seen"][:, 0]) * is_new + self.tower(x["item"]))


class OnlyTables(keras.Model):
    def __init__(self, table, dtype=None):
        super().__init__()
        self.table = table

    def call(self, x):
        return ops.sum(self.table(x["seen"][:, 0]) * self.table(x["item"]), -1, keepdims=True)


def in_own_layer(table, dtype):
    inputs = {"item": keras.Input((), dtype=dtype, name="item"), "seen": keras.Input((3,), dtype=dtype, name="seen")}
    return keras.Model(inputs, dense()(Product(table)(inputs["item"], inputs["seen"])))


class Product(keras.Layer):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def call(self, item, seen):
        return self.table(seen[:, 0]) * self.table(item)


class InTheLoss(OnlyTables):
    def call(self, x):
        return self.table(x["item"])

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(ops.square(ops.sum(y_pred * self.table(x["seen"][:, 0]), -1) - y))


class OwnStep(Subclassed):
    def train_step(self, *args):
        return super().train_step(*args)


KINDS = {each.__name__: each for each in (functional, nested, in_own_layer, Subclassed, OnlyTables, InTheLoss, OwnStep)}


def compiled(model, optimizer=None, **options):
    model.compile(optimizer or optimizers.Adagrad(0.3), None if isinstance(model, InTheLoss) else "mse", **options)
    return model


def trained(model, x, y, workers=2, **options):
    features = {key: key for key in x} if isinstance(x, dict) else "features"
    trainer = AllReduce(
        model, features_col=features, num_workers=workers, batch_size=8 // workers, verbose=0, **options
    )
    return trainer.simulate((x, y), shuffle=False, cluster=FREE)


def table_in(model):
    return next(each for each in all_layers(model) if isinstance(each, DynamicEmbedding | layers.Embedding))


def assert_is_fit(kind, dtype, **options):
    x, y = ratings()
    model = compiled(KINDS[kind](DynamicEmbedding(4, mask_zero=True, embeddings_initializer=FIRST), dtype), **options)
    result = trained(model, named(x, dtype), y)
    oracle = compiled(KINDS[kind](layers.Embedding(9, 4, FIRST, mask_zero=True), "int32"))
    oracle.fit(x, y, 8, shuffle=False, verbose=0)
    rows = table_in(result).table.find(as_ids(NAMES[dtype]))
    assert rows.made.tolist() == [False] + [True] * 8
    np.testing.assert_allclose(rows.vectors[1:], table_in(oracle).embeddings.numpy()[1:], atol=1e-5)
    seen = x["seen"] if kind in ("functional", "nested") else x["seen"][:, 0]
    assert rows.counts[1:].tolist() == np.bincount(np.append(seen, x["item"]))[1:].tolist()
    return result


CASES = [(kind, dtype) for kind in KINDS for dtype in NAMES]


@pytest.mark.parametrize(("kind", "dtype"), slow_except(CASES, ("Subclassed", "string")))
def test_raw_ids_train_as_small_ones_do(kind, dtype):
    result = assert_is_fit(kind, dtype)
    assert table_in(result).has_texts == (dtype == "string")
    if isinstance(result, Subclassed):
        assert result.tower.get_config()["layers"][0]["config"]["dtype"] == dtype


@pytest.mark.slow
@pytest.mark.parametrize("dtype", NAMES)
def test_a_model_may_run_eagerly(dtype):
    assert_is_fit("OwnStep", dtype, run_eagerly=True)


@pytest.mark.parametrize("has_texts", [False, True])
def test_codes_are_exact_and_follow_from_the_known_ids(has_texts):
    chance, names = np.random.default_rng(0), as_ids(NAMES["string" if has_texts else "int64"])
    for _ in range(50):
        known, others = chance.permutation(names)[: chance.integers(9)], chance.choice(names, chance.integers(12))
        codes = Codes([known], [others], has_texts=has_texts)
        ids, found = np.append(known, others), np.append(*codes.known, *codes.others)
        assert np.array_equal(found, found.astype(np.int32))
        assert codes.ids_of(found).tolist() == ids.tolist()
        assert np.array_equal(ids[:, None] == ids, found[:, None] == found)
        assert np.array_equal(found == 0, ids == names[0])
        assert np.array_equal(codes.known[0], Codes([known], [], has_texts=has_texts).known[0])
        assert has_texts or np.array_equal(np.argsort(known), np.argsort(codes.known[0]))


def look_ups_of(model, *feeds, has_texts=False):
    layer, feeds = table_in(model), tuple(Feed("input", ("x",), *feed) for feed in feeds)
    place, form = all_layers(model).index(layer), RowFormat(layer.output_dim, "float32", has_texts)
    spec = TableSpec(layer.name, place, form, size=getattr(layer, "input_dim", None))
    binding = Binding(feeds, list(range(len(feeds))) if len(feeds) > 1 else 0)
    return LookUps(backends.load().engine, model, [spec], binding)


def through(function, dtype="int64", table=None, shape=()):
    """A model that gives its table `function` of its input."""
    inputs, table = keras.Input(shape, dtype=dtype), table or DynamicEmbedding(2)
    return compiled(keras.Model(inputs, dense()(layers.Flatten()(table(function(inputs))))))


def test_a_feed_that_is_looked_up_as_it_is_needs_no_backend(monkeypatch):
    monkeypatch.setattr("distkeras.backends.common.look_ups.look_ups.id_finder", None)
    look_ups = look_ups_of(through(layers.Flatten(), shape=(2,), table=layers.Embedding(9, 2)), ((2,), "int64"))
    (found,) = look_ups.of([[np.array([[3, -1], [8, 0]])], [np.array([[3, 3]])]], "predict_step")
    assert (found.ids.tolist(), found.counts.tolist()) == ([0, 3, 8], [1, 3, 2])
    for wrong in (9, -10):
        with pytest.raises(DataError, match=f"is given the id {wrong}, but has 9 rows"):
            look_ups.of([[np.array([[3, wrong]])]], "predict_step")


def test_a_table_that_the_graph_does_not_show_is_found():
    table, inputs = DynamicEmbedding(2), keras.Input((), dtype="int32")
    model = keras.Model(inputs, table(inputs) + layers.Lambda(lambda ids: table(ids + 1), output_shape=(2,))(inputs))
    look_ups = look_ups_of(model, ((), "int32"))
    for _ in range(2):
        assert look_ups.of([[np.array([1, 5], np.int32)]], "predict_step")[0].ids.tolist() == [1, 2, 5, 6]


def test_no_id_is_rounded():
    for model in (through(lambda x: x, "float32"), through(lambda x: ops.cast(x, "int32"), "float32")):
        look_ups = look_ups_of(model, ((), "float32"))
        assert look_ups.of([[np.array([2**24 - 1], np.float32)]], "predict_step")[0].ids.tolist() == [2**24 - 1]
        for wrong in (2**24 + 1, 2**40):
            with pytest.raises(DataError, match='dtype="int64"'):
                look_ups.of([[np.array([1, wrong], np.float32)]], "predict_step")


@pytest.mark.parametrize("is_cast", [False, True])
def test_no_id_is_cut_short(is_cast):
    """A cast to 32 bits spoils only real ids, and a sum only codes."""
    model = through(lambda x: ops.cast(x, "int32") if is_cast else x + 1)
    ids, look_ups = np.array([5, 2**32 + 5]), look_ups_of(model, ((), "int64"))
    if is_cast == needs_codes("int64"):
        assert look_ups.of([[ids]], "predict_step")[0].ids.tolist() == (ids if is_cast else ids + 1).tolist()
    else:
        with pytest.raises(DataError, match=r"4294967301.*(32 bits|share a row)"):
            look_ups.of([[ids]], "predict_step")


class Computing(OnlyTables):
    def __init__(self, table, function):
        super().__init__(table)
        self.function, self.head = function, dense()

    def call(self, x):
        return self.head(self.function(self, x))


def refusal(function, dtype="int64", optimizer=None):
    x, y = ratings()
    with pytest.raises(ModelError) as caught:
        trained(compiled(Computing(DynamicEmbedding(4), function), optimizer), named(x, dtype) | {"n": x["item"]}, y)
    return str(caught.value)


OBSTACLES = {
    "tied": lambda self, x: self.table(x["n"]) * ops.mean(self.table.embeddings),
    "scaled by its size": lambda self, x: self.table(x["n"]) / self.table.embeddings.shape[0],
    "clipped to its size": lambda self, x: self.table(ops.minimum(x["n"], self.table.embeddings.shape[0] - 1)),
    "by rows": lambda self, x: self.table(ops.argmax(self.table(x["n"]), -1)),
    "by chance": lambda self, x: self.table(keras.random.randint(ops.shape(x["n"]), 0, 9, seed=self.seeds)),
}


@pytest.mark.parametrize("obstacle", slow_except(list(OBSTACLES)))
def test_an_embedding_whose_rows_are_not_known_is_dense_or_refused(obstacle):
    x, y = ratings()
    cause = "depends on weights, on chance" if obstacle.startswith("by ") else "as a whole"
    for table in (layers.Embedding(9000, 8), DynamicEmbedding(8)):
        model = Computing(table, OBSTACLES[obstacle])
        table.build((None,))
        model.seeds = keras.random.SeedGenerator(0)
        trainer = SingleTrainer(compiled(model), features_col={"n": "n"}, sparse_updates=True, verbose=0)
        if isinstance(table, DynamicEmbedding):
            with pytest.raises(ModelError, match=cause):
                trainer.simulate(({"n": x["item"]}, y))
        else:
            trainer.simulate(({"n": x["item"]}, y))
            (note,) = trainer.history.events.query("kind == 'dense'")["detail"]
            assert cause in note


@pytest.mark.slow
@pytest.mark.backend("torch")
def test_a_look_up_that_only_some_steps_make_is_not_known():
    def by_turns(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return self.table(x["n"] + (self.calls % 5 == 0))

    assert "on a branch" in refusal(by_turns)
    assert "on a branch" in refusal(lambda self, x: self.table(x["n"] + (int(self.optimizer.iterations.numpy()) > 99)))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_look_up_that_the_trials_miss_is_an_error(workers):
    def rarely(self, x):  # only for a row that comes late
        is_rare = ops.convert_to_numpy(ops.max(x["n"])) > 100
        return self.table(x["n"] + (next(DRAWS) if is_rare else 0))

    ids = np.append(np.arange(2047) % 9, 101)
    model = compiled(Computing(DynamicEmbedding(4), rarely), run_eagerly=True)
    trainer = AllReduce(model, features_col={"n": "n"}, num_workers=workers, batch_size=512, verbose=0)
    with pytest.raises(ModelError, match="its row was not fetched"):
        trainer.simulate(({"n": ids}, np.ones(2048, "float32")), shuffle=False)


@pytest.mark.slow
@pytest.mark.backend("torch")
def test_a_longer_batch_may_call_a_table_more_often():
    def cut(columns):
        return columns | {"features": columns["features"][:, : columns["features"][0, 0, 0]]}

    x, y = np.repeat([1, 3, 2], 8)[:, None, None] + np.arange(6).reshape(3, 2), ratings()[1]
    each = layers.TimeDistributed(layers.Embedding(9000, 8))
    model = keras.Sequential([keras.Input((None, 2), dtype="int32"), each, layers.GlobalAveragePooling2D(), dense()])
    result = trained(compiled(model), x, y, workers=1, augment=cut)
    for first, length in ((0, 1), (8, 3), (16, 2)):
        model.train_on_batch(x[first : first + 8, :length], y[first : first + 8])
    assert_same_weights(result, model)


class Writing(OnlyTables):
    def __init__(self, table, write):
        super().__init__(table)
        self.write, self.teacher = write, self.add_weight((9000, 8), "zeros", trainable=False)

    def train_step(self, data):
        logs = super().train_step(data)
        self.write(self.table.embeddings, self.teacher)
        return logs


WRITES = {
    "assigned": lambda weight, _: weight.assign(ops.clip(weight, -0.1, 0.1)),
    "in place": lambda weight, _: weight.value.data.clamp_(-0.1, 0.1),
    "copied": lambda weight, teacher: teacher.assign_add(ops.mean(weight) - teacher),
}


@pytest.mark.slow
@pytest.mark.backend("torch")
@pytest.mark.parametrize("write", WRITES)
def test_a_step_may_write_or_copy_a_whole_embedding(write):
    (x, y), table = ratings(), layers.Embedding(9000, 8, keras.initializers.RandomUniform(seed=0))
    table.build((None,))
    model = compiled(Writing(table, WRITES[write]))
    result = trained(model, x, y)
    model.fit(x, y, 8, shuffle=False, verbose=0)
    assert_same_weights(result, model)


@pytest.mark.slow
def test_one_table_takes_one_kind_of_id():
    assert "both texts and numbers" in refusal(lambda self, x: self.table(x["item"]) + self.table(x["n"]), "string")
    x, y = ratings()
    model = trained(compiled(OnlyTables(DynamicEmbedding(4))), named(x, "string"), y)
    with pytest.raises(ModelError, match="are texts, but it is given numbers"):
        trained(model, x, y)


@pytest.mark.slow
@pytest.mark.backend("jax", "torch")
def test_nothing_is_computed_on_the_codes_of_texts():
    for function in (
        lambda self, x: self.table(x["item"] + 1),
        lambda self, x: self.table(x["item"]) * ops.cast(x["item"], "float32")[:, None],
    ):
        assert "does more with it than to look it up" in refusal(function, "string")


class SignDescent(keras.Optimizer):
    def update_step(self, gradient, variable, rate):
        self.assign_sub(variable, ops.sign(ops.convert_to_tensor(gradient)) * rate)

    def get_config(self):
        return super().get_config()


@pytest.mark.slow
def test_an_optimizer_needs_a_form_for_single_rows():
    def look_up(self, x):
        return self.table(x["item"])

    assert "Lamb has no form for single rows" in refusal(look_up, optimizer=optimizers.Lamb())
    assert "Adafactor has no form" in refusal(look_up, optimizer=optimizers.Adafactor())
    assert "`use_ema`" in refusal(look_up, optimizer=optimizers.Adam(use_ema=True))
    x, y = ratings()
    model = trained(compiled(OnlyTables(DynamicEmbedding(4, embeddings_initializer=FIRST)), SignDescent(0.01)), x, y)
    assert (table_in(model).table.find(np.arange(1, 9)).vectors != np.float32(0.1)).any()


@pytest.mark.beyond_core
@pytest.mark.parametrize("kind", slow_except(["Subclassed", "OwnStep"], "Subclassed"))
def test_workers_get_no_rows_with_the_model(monkeypatch, kind):
    seen, prepare = SimpleNamespace(), run.prepare

    def noting(*args, **kwargs):
        seen.prepared = prepare(*args, **kwargs)
        return seen.prepared

    monkeypatch.setattr(run, "prepare", noting)
    x, y = ratings()
    model = compiled(KINDS[kind](layers.Embedding(50_000, 4)), optimizers.Adagrad(0.3, 0.25))
    model(x)
    result = trained(model, x, y)
    (spec,) = seen.prepared.plan.tables
    assert (spec.size, spec.format.state, spec.first_state) == (50_000, ("accumulator",), (0.25,))
    assert len(seen.prepared.archive) + len(seen.prepared.plan.recipe) < 100_000
    model.fit(x, y, 8, shuffle=False, verbose=0)
    assert_same_weights(result, model)


@pytest.mark.slow
@on_tensorflow
def test_ids_may_come_from_a_lookup():
    x, y = ratings()
    texts = NAMES["string"][x["item"]]
    model = trained(through(layers.Hashing(5), "string"), texts, y)
    expected = np.bincount(layers.Hashing(5)(tf.constant(texts)), minlength=5)
    assert table_in(model).table.find(np.arange(5)).counts.tolist() == expected.tolist()
