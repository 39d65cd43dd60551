"""On JAX, a step that waits for other workers runs as several programs."""

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

from distkeras import backends
from distkeras.backends.common.engine import Engine, Touched
from tests.trainers.test_buckets import deep, in_buckets, trained  # noqa: F401

pytestmark = [pytest.mark.contract, pytest.mark.backend("jax")]
WATCH = []  # the layer is pickled, and reaches its function through this


class Watched(layers.Layer):
    def call(self, x):
        return WATCH[0](x)


@pytest.fixture
def engine():
    return backends.load().engine


@pytest.mark.beyond_core
def test_a_bucket_leaves_before_the_backward_pass_has_ended(in_buckets):  # noqa: F811
    import jax

    def note(upstream):
        events.append("first layer")
        return upstream

    events, watched = in_buckets(), jax.custom_vjp(lambda x: x)
    watched.defvjp(lambda x: (x, None), lambda _, upstream: (jax.pure_callback(note, upstream, upstream),))
    WATCH[:] = [watched]
    trained(optimizers.Adam, lambda: [layers.Dense(4), Watched(), *deep()], num_workers=2, num_epoch=1, batch_size=25)
    last_step = events[len(events) - events[::-1].index(0) - 1 :]
    assert last_step[:2] == [0, 1]
    assert "first layer" in last_step[2:-1]


def normalized():
    kinds = layers.LayerNormalization, layers.BatchNormalization, layers.LayerNormalization
    return [layer for kind in kinds for layer in (layers.Dense(16, "gelu"), kind(), layers.Dense(8, "relu"))]


@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "bound"), [(deep, 0), (normalized, 1e-6)])
def test_leaving_early_changes_at_most_how_xla_rounds(in_buckets, engine, monkeypatch, hidden, bound):  # noqa: F811
    """XLA fuses a product and a sum into one operation only within a stage, as it does in a normalization."""
    in_buckets()
    early = trained(optimizers.SGD, hidden, batch_size=32)
    monkeypatch.setattr(type(engine), "early", Engine.early)
    for ours, theirs in zip(early.weights, trained(optimizers.SGD, hidden, batch_size=32).weights, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=0, atol=bound)


@pytest.mark.parametrize("way", ["on_host", "on_device"])
def test_stages_equal_eager_code_and_spoil_nothing_that_the_host_keeps(engine, way):
    def run(eager):
        state, kept = [keras.Variable(np.arange(64, dtype="float32") + i) for i in range(4)], []

        def host(*arrays):
            kept.extend((array, np.array(array)) for array in arrays if way == "on_host")
            return [arrays[0], np.concatenate([arrays[1], arrays[0][:5]])[::-1]]

        def step(x):
            first, second, third, fourth = (each.value for each in state)
            ones, doubled = ops.ones((8, 8)), first * 2 + fourth
            specs = [((64,), "float32"), ((69,), "float32")]
            same, long = getattr(engine, way)(
                host, [doubled, ops.reshape(ops.reshape(second, (8, 8)) + ones, -1)], specs
            )
            with engine.early()([third + x]):
                _, other = getattr(engine, way)(host, [third, long[2:68][1:65]], specs)
            for variable, value in zip(state, [doubled, other[3:67], third + same, same], strict=True):
                engine.assign(variable, value)
            return [ops.reshape(long[1:5], (2, 2)), ops.sum(ones * x), ops.convert_to_tensor(3.0), x]

        compiled = engine.pausing(step, [((), "float32")], Touched(state, []), eager=eager)
        results = [result for x in range(4) for result in compiled(np.array(x, "float32"))]
        for array, copy in kept:
            np.testing.assert_array_equal(array, copy)
        return [*results, *(each.numpy() for each in state)]

    for ours, theirs in zip(run(False), run(True), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_what_the_host_returns_becomes_a_weight_without_a_copy_and_is_never_written(engine):
    from distkeras.arrays import aligned_zeros

    weight, returned = keras.Variable("ones", shape=(512, 64)), aligned_zeros(2**15 + 16, "float32")

    def load():
        [flat] = engine.on_host(lambda: [returned], [], [(returned.shape, "float32")])
        engine.assign(weight, ops.reshape(flat[16:], weight.shape))
        return []

    def add():
        weight.assign_add(1.0)
        return []

    engine.pausing(load, [], Touched([weight], []), eager=False)()
    assert np.shares_memory(weight.value, returned)
    engine.pausing(add, [], Touched([weight], []), eager=False)()
    assert (weight.numpy() == 1).all()
    assert not returned.any()


def test_products_with_a_large_matrix_are_rewritten_and_stay_right(engine):
    import jax

    from distkeras.backends.jax.products import quicker

    def products(rows, matrix):
        return [rows @ matrix, *jax.vjp(ops.matmul, rows, matrix)[1](rows @ matrix)]

    draw = np.random.default_rng(0).integers  # small whole numbers, whose sums are exact in any order
    rows, matrix = draw(-2, 3, (5, 700)).astype("float32"), draw(-2, 3, (700, 800)).astype("float32")
    equations = jax.make_jaxpr(products)(rows, matrix).eqns
    assert sum(quicker(each) is not each for each in equations) == 4
    found = engine.pausing(products, [], Touched([], []), eager=False)(rows, matrix)
    for ours, theirs in zip(found, [rows @ matrix, rows @ matrix @ matrix.T, rows.T @ rows @ matrix], strict=True):
        np.testing.assert_array_equal(ours, theirs)
