import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from distkeras import backends
from distkeras.arrays import ALIGNMENT
from distkeras.backends.common.engine import Touched, unflattened
from distkeras.model.layout import FlatLayout
from distkeras.model.optimizers.traits import state_variables

specs = st.tuples(array_shapes(min_dims=0, max_dims=3), st.sampled_from(["float16", "float32", "float64"]))


@given(st.lists(specs, max_size=5), st.integers(0, 99))
def test_a_flat_vector_holds_every_variable_exactly_in_numpy_and_in_a_graph(specs, seed):
    values = [np.random.default_rng(seed).normal(size=shape).astype(dtype) for shape, dtype in specs]
    layout = FlatLayout([keras.Variable(value, dtype=value.dtype.name) for value in values])
    flat = layout.read()
    assert not flat.size or flat.ctypes.data % ALIGNMENT == 0
    assert np.array_equal(backends.load().engine.join(layout), flat)

    def write_in_graph(vector):
        for variable, part in zip(layout.variables, unflattened(layout, keras.ops.array(vector)), strict=True):
            variable.assign(part)

    for write in (layout.write, write_in_graph):
        layout.write(np.zeros_like(flat))
        write(flat)
        assert all(np.array_equal(v.numpy(), value) for v, value in zip(layout.variables, values, strict=True))


def test_a_compiled_update_changes_neither_its_argument_nor_an_earlier_result():
    layout = FlatLayout([keras.Variable(np.zeros(64, "float32"))])
    engine, touched = backends.load().engine, Touched([], layout.variables)

    def step(flat):
        engine.assign(layout.variables[0], flat)
        layout.variables[0].assign_add(keras.ops.ones(64))
        return [engine.join(layout)]

    for xla in (False, True):
        call, start = (
            engine.compiled(step, [([64], "float32")], touched, xla=xla, eager=False),
            np.zeros_like(layout.read()),
        )
        (once,) = call(start)
        (twice,) = call(once)
        call(twice)
        assert (set(start), set(once), set(twice)) == ({0}, {1}, {2})


def test_optimizer_state_is_keyed_by_weight_even_where_names_collide():
    weights = [keras.Variable(np.zeros(size, "float32"), name=name) for size, name in enumerate(["w", "w_2", "w"], 1)]
    optimizer = keras.optimizers.Adam(amsgrad=True)
    optimizer.build(weights)
    shapes = {key: variable.shape for key, variable in state_variables(optimizer, weights).items()}
    slots = {f"{slot}/{i}": (i + 1,) for slot in ("momentum", "velocity", "velocity_hat") for i in range(3)}
    assert shapes == {"iteration#0": (), **slots}


@pytest.mark.contract
@pytest.mark.parametrize("kind", [keras.optimizers.Adagrad, keras.optimizers.Ftrl])
def test_accumulators_have_the_same_keys_in_every_release_of_keras(kind):
    weights, optimizer = [keras.Variable(np.ones(size, "float32")) for size in (2, 3, 4)], kind()
    optimizer.build(weights[1:])
    shapes = {key: each.shape for key, each in state_variables(optimizer, weights).items() if "accumulator" in key}
    assert shapes == {"accumulator/1": (3,), "accumulator/2": (4,)}
