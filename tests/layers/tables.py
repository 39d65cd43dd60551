"""Tables with known rows, and small models that have them."""

import keras
import numpy as np

from distkeras.embeddings.ids import as_ids
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.store import Store
from distkeras.layers import DynamicEmbedding
from distkeras.protocol.tables import RowFormat, TableSpec

WIDTH = 3
SMALL = [7, -1, 0, 2**31 - 1, 12]
WIDE = [2**63 - 1, -(2**63), 2**32 + 7, 7, 2**53 + 1]
TEXTS = ["ann", "[UNK]", "", "zoë\n😀", "007"]


def table_of(ids, seed=0):
    """Each id is commoner than the next, and the last has a count but no row."""
    ids, count = as_ids(as_array(ids)), len(ids)
    form = RowFormat(WIDTH, "float32", ids.dtype == object, ("momentum",))
    made = np.arange(count) < count - 1
    values = np.random.default_rng(seed).normal(size=(count, *form.shape)).astype("float32") * made[:, None, None]
    table = Store(TableSpec("any", 0, form))
    table.put(Rows(ids, np.arange(count, 0, -1), made, values))
    return table


def as_array(ids):
    return np.array(ids, object if isinstance(np.ravel(ids)[0], str) else None)


def vectors(table, ids):
    return np.stack([table.find(as_ids(as_array([each]))).vectors[0] for each in ids])


def contents(table):
    return table.format, [array.tolist() for array in Rows.end_to_end(list(table.blocks())).arrays]


def model_of(table, shape=(), dtype=None, **options):
    ids = keras.Input(shape, dtype=dtype or ("string" if table.format.has_texts else "int64"), name="ids")
    layer = DynamicEmbedding(WIDTH, name="table", **options)
    model = keras.Model(ids, layer(ids))
    layer.set_table(table)
    return model


def table_in(model):
    return model.get_layer("table").table


def predicted(model, ids):
    def as_input(array):
        return keras.ops.convert_to_tensor(array, "string") if array.dtype == object else array

    return model.predict(keras.tree.map_structure(as_input, ids if isinstance(ids, dict) else as_array(ids)), verbose=0)
