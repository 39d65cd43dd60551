"""An embedding that is keyed by raw ids, as Keras sees it. In a run, a replica takes over its `call`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, NoReturn

import keras
import numpy as np
from keras import ops

from distkeras import backends, checks
from distkeras.backends.common.look_ups.exactness import check_floats
from distkeras.checkpoints.locations import Location
from distkeras.embeddings.files import open_folder
from distkeras.embeddings.ids import as_ids
from distkeras.embeddings.rows import Table
from distkeras.embeddings.versions import Version, VersionWeight
from distkeras.errors import DataError, ModelError
from distkeras.layers.internals import keep_weights_after_errors
from distkeras.layers.storing import read_table, write_table
from distkeras.model.internals import has_long_integers
from distkeras.model.keyed import STAND_IN_ROWS, KeyedLayer, is_trial
from distkeras.model.variables import dtype_of
from distkeras.protocol.tables import FirstValues

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

keep_weights_after_errors()


@keras.saving.register_keras_serializable("distkeras")
class DynamicEmbedding(KeyedLayer):
    """An embedding that is keyed by raw ids: any 64-bit integers, or any strings. It has no vocabulary and no size.

    A trainer of distkeras makes an id's row when it has seen the id `min_count` times. An id that has no row gives
    zeros. The rows are in `table`, and not among the weights. Keras's own `fit` cannot train them.

    Args:
        output_dim: The length of a vector.
        min_count: How often training must look an id up before it gets a row.
        mask_zero: Whether the id 0, or the empty string, is padding. It is then masked, and never gets a row.
        embeddings_initializer: `RandomUniform`, `RandomNormal` or a constant, as an object or by its name.
        seed: With an id, it decides the first value of that id's row. By default it is the initializer's, or else
            it follows from the trainer's.
    """

    def __init__(
        self,
        output_dim: int,
        min_count: int = 1,
        *,
        mask_zero: bool = False,
        embeddings_initializer: Any = "uniform",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        checks.integer("output_dim", output_dim)
        checks.integer("min_count", min_count)
        checks.instance("mask_zero", mask_zero, bool, "True or False")
        checks.integer("seed", seed, 0, optional=True)
        if "input_dim" in kwargs:  # which Keras would take for the input's shape
            raise TypeError("A DynamicEmbedding has no size, so it takes no `input_dim`. Leave that argument out.")
        super().__init__(**kwargs)
        self.output_dim, self.min_count, self.mask_zero = int(output_dim), int(min_count), mask_zero
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.seed = None if seed is None else int(seed)
        self.has_texts = False  # until it is called on strings, or is given a table of them
        self.supports_masking, self.autocast = mask_zero, False
        self.supports_jit = keras.config.backend() != "tensorflow"  # where XLA cannot call Python for the rows
        self.first_values(0)

    @property
    def compute_dtype(self) -> str:
        """A `Sequential` without an `Input` casts its inputs to this before it builds the layer. Floats lose ids."""
        return super().compute_dtype if self.built else "int64"

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            shape = STAND_IN_ROWS, self.output_dim
            self.embeddings = self.add_weight(shape=shape, initializer=self.embeddings_initializer, name="embeddings")
            self.version = VersionWeight()

    @property
    def table(self) -> Table | None:
        """The rows, with their counts and the optimizer's state. None before the layer has been trained."""
        version = self.version.named(self.version.numpy()) if self.built else None
        return version.table if version else None

    def set_table(self, table: Table | Location | None) -> None:
        """Use that table from now on, or the table folder at that path or URI, as after the folder has been moved.

        A table must not change afterwards, because copies of the weights share it.
        """
        self._take(open_folder(table) if isinstance(table, str | os.PathLike) else table)

    def to_dataframe(self, spark: SparkSession) -> DataFrame:
        """A DataFrame with the `id` and the `vector` of each row. Spark's tasks read a table that is in `table_dir`."""
        from distkeras.recommending.vectors import vectors_of

        if (table := self.table) is None:
            raise ModelError(
                f"Layer {self.name!r} has not been trained, so it has no rows. Take the layer from the model that a "
                f"trainer's `train` returns, as with `trained.get_layer({self.name!r})`."
            )
        return vectors_of(spark, table)

    def save_own_variables(self, store: Any) -> None:
        if self.built:
            name, table = self.version.to_save()
            store["0"], store["1"] = self.embeddings, name
            if table is not None:
                write_table(table, store)

    def load_own_variables(self, store: Any) -> None:
        if not self.built and not len(store.keys()):
            return
        if not {"0", "1"} <= set(store.keys()):
            raise ValueError(f"The file has no weights of a DynamicEmbedding for layer {self.name!r}.")
        if not self.built:
            self.build(None)
        self.embeddings.assign(store["0"])
        self._take(read_table(store), np.asarray(store["1"]))

    def _take(self, table: Table | None, former: np.ndarray | None = None) -> None:
        if table is not None and table.format.width != self.output_dim:
            raise ValueError(
                f"Layer {self.name!r} has `output_dim={self.output_dim}`, but the table's vectors have "
                f"{table.format.width} values."
            )
        if not self.built:
            self.build(None)
        self.version.point_at(table, former)
        if table is not None:
            self.has_texts = table.format.has_texts

    def first_values(self, run_seed: int) -> FirstValues:
        """How new rows are drawn. `run_seed` counts if neither the layer nor its initializer has a seed."""
        kinds, initializer = keras.initializers, self.embeddings_initializer
        kind = type(initializer)
        config = initializer.get_config() if isinstance(initializer, keras.Initializer) else {}
        seed = next(each for each in (self.seed, config.get("seed"), int(run_seed)) if isinstance(each, int))
        if kind is kinds.RandomUniform:
            low, high = float(initializer.minval), float(initializer.maxval)
            return FirstValues("uniform", (low + high) / 2, (high - low) / 2, seed)
        if kind is kinds.RandomNormal:
            return FirstValues("normal", float(initializer.mean), float(initializer.stddev), seed)
        if kind in (kinds.Zeros, kinds.Ones):
            return FirstValues("uniform", float(kind is kinds.Ones), 0.0, seed)
        if kind is kinds.Constant and np.ndim(initializer.value) == 0:
            return FirstValues("uniform", float(initializer.value), 0.0, seed)
        raise ValueError(
            "`embeddings_initializer` must be RandomUniform, RandomNormal, Zeros, Ones or a Constant of one number, "
            f"because each row is drawn by itself, in a table that has no size. Received: {kind.__name__}."
        )

    def call(self, inputs: Any) -> Any:
        self._note_type(inputs)
        if hasattr(inputs, "flat_values"):  # a ragged tensor
            return inputs.with_flat_values(self.call(inputs.flat_values))
        vectors = self._stand_in(inputs) if is_trial.get() else self._from_table(inputs)
        return ops.cast(vectors, self.compute_dtype)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return IsNotEmpty()(inputs) if self.mask_zero else None

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return *input_shape, self.output_dim

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        self._note_type(inputs)
        shape = self.compute_output_shape(inputs.shape)
        return keras.KerasTensor(shape, self.dtype_policy.compute_dtype, ragged=getattr(inputs, "ragged", False))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "output_dim": self.output_dim,
            "min_count": self.min_count,
            "mask_zero": self.mask_zero,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "seed": self.seed,
        }

    def _note_type(self, inputs: Any) -> None:
        """Integers prove nothing: on a backend without strings, a replica gives the layer codes for them."""
        if dtype_of(inputs) == "string":
            self.has_texts = True

    def _stand_in(self, inputs: Any) -> Any:
        if dtype_of(inputs) == "string":
            inputs = keras.layers.Hashing(STAND_IN_ROWS, name="fold").call(inputs)
        elif dtype_of(inputs) not in ("int32", "int64"):
            inputs = ops.cast(inputs, "int32")
        return ops.take(self.embeddings, ops.mod(inputs, STAND_IN_ROWS), axis=0)

    def _from_table(self, inputs: Any) -> Any:
        """Outside a run, Python looks the rows up. It is told the version each time, so a trace never goes stale."""
        engine, dtype = backends.load().engine, dtype_of(inputs)
        result = (*inputs.shape, self.output_dim), self.variable_dtype
        arguments = [inputs, ops.convert_to_tensor(self.version)]
        narrows = not has_long_integers()

        def look_up(given: Any, name: np.ndarray) -> list[np.ndarray]:
            values = np.asarray(given, object if dtype == "string" else None)
            if (version := self.version.named(name)) is None:
                return [np.zeros((*values.shape, self.output_dim), self.variable_dtype)]
            self._check_ids(values, dtype, version, narrows)
            return [self._vectors(values, version.table)]

        (vectors,) = engine.on_host(look_up, arguments, [result])
        if not self.embeddings.trainable:
            return vectors
        return engine.with_gradient(ops.convert_to_tensor(self.embeddings), vectors, self._refuse_gradient)

    def _vectors(self, values: np.ndarray, table: Table) -> np.ndarray:
        distinct, places = np.unique(as_ids(values), return_inverse=True)
        vectors = table.find(distinct, state=False).vectors.astype(self.variable_dtype)
        if self.mask_zero:
            vectors[distinct == (b"" if table.format.has_texts else 0)] = 0
        return vectors[places].reshape(*values.shape, self.output_dim)

    def _check_ids(self, values: np.ndarray, dtype: str, version: Version, narrows: bool) -> None:
        """Raise if they are not of the table's kind, or may have been changed on their way here."""
        if (has_texts := version.table.format.has_texts) != (dtype == "string"):
            raise DataError(
                f"Layer {self.name!r} was trained on {'strings' if has_texts else 'integers'}, but is given {dtype}. "
                "Give it ids of that kind. Only TensorFlow has string tensors, but `ModelPredictor` takes strings on "
                "every backend."
            )
        if "float" in dtype:
            check_floats(self, values.astype(np.float64), np.dtype(dtype))
        elif narrows and not has_texts and (values == values.astype(np.int32)).all() and version.wide_id is not None:
            raise DataError(
                f"Layer {self.name!r} has 64-bit ids, such as {version.wide_id}, but Keras on this backend may have "
                "cut its inputs to 32 bits. Use `ModelPredictor`, which keeps every id. Or set JAX_ENABLE_X64=1 for "
                "JAX, or KERAS_X64_MODE=explicit_x64 for PyTorch."
            )

    def _refuse_gradient(self, _: Any) -> NoReturn:
        raise ModelError(
            f"Keras cannot train the DynamicEmbedding {self.name!r}, because its rows are not among the weights. Train "
            "the model with a trainer of distkeras, or set the layer's `trainable = False` and compile again, or fit "
            "`distkeras.export(model)`."
        )


@keras.saving.register_keras_serializable("distkeras")
class IsNotEmpty(keras.Operation):
    """The mask of padded ids. Keras's own `not_equal` takes no strings, and may cut integers to 32 bits."""

    def call(self, ids: Any) -> Any:
        return ids != ("" if dtype_of(ids) == "string" else 0)

    def compute_output_spec(self, ids: Any) -> keras.KerasTensor:
        return keras.KerasTensor(ids.shape, "bool")
