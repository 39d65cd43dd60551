"""Runs any Keras model over a DataFrame."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from distkeras import checks
from distkeras.data.options import check_columns
from distkeras.errors import DataError, ModelError
from distkeras.inference.broadcast import BroadcastModels
from distkeras.inference.options import Scorer, members_of
from distkeras.inference.outputs import output_types, spark_type
from distkeras.inference.predict import Prediction
from distkeras.spark.frames.projection import aliased
from distkeras.spark.frames.schema import check_schema, has_column
from distkeras.spark.session.detect import cluster_of


@dataclass(eq=False, repr=False)
class ModelPredictor(Scorer):
    """Adds a model's outputs to a DataFrame or a stream. Needs no trainer and no Redis.

    Args:
        keras_model: A model, or a list of models with the same inputs and outputs, whose mean is taken.
            Of outputs that are not floats, the commonest value is taken.
        features_col, preprocess, preprocess_cols: As in the trainers.
        pad_values: As in the trainers. Columns that are no inputs, such as the label, are ignored.
        output_col: The new column. With several outputs: a list, a dict from output to column, or a name to
            which each output's is added, as in "prediction_price".
        layer: The name of an inner layer, whose output is taken instead of the model's.
        batch_size: Rows in one call of the model.
        on_invalid: "error", or "skip" to give an invalid row a null prediction.
    """

    output_col: str | Sequence[str] | Mapping[str, str] = "prediction"
    _: KW_ONLY
    layer: str | None = None
    batch_size: int = 256

    def __post_init__(self) -> None:
        from distkeras.model.checks import check_model

        super().__post_init__()
        check_columns("output_col", self.output_col)
        checks.instance("layer", self.layer, str, "a layer's name", optional=True)
        for model in members_of(self.keras_model):
            check_model(model)
            if not model.built:
                raise ModelError(f"Model {model.name!r} has no weights yet. Train it, or load its weights, first.")
        self._output_columns(self._models()[0])

    def predict(self, dataframe: DataFrame) -> DataFrame:
        """`dataframe` with a column of arrays for each output, flattened. It is computed when it is used."""
        from distkeras.model.checks import check_adapted, check_stateless
        from distkeras.model.inputs.signature import Signature
        from distkeras.model.internals import uncompiled_view
        from distkeras.replication.clone import send
        from distkeras.replication.pickling import dumps

        self._check_frame(dataframe)
        cluster, models = cluster_of(dataframe.sparkSession), self._models()
        for model in models:
            check_stateless(model)
            check_adapted(model)
        signature = replace(Signature.of(members_of(self.keras_model)[0], self), model=models[0])
        signature = signature.for_table(partial(has_column, dataframe))
        inputs = aliased(dataframe, signature.columns, "input", raw=signature.is_raw)
        check_schema(signature, dataframe.select(*inputs).schema, "input")
        outputs, assumed = self._output_columns(models[0])
        if taken := [name for name in dataframe.columns if name.lower() in map(str.lower, outputs.values())]:
            raise DataError(f"The data already has a column {taken[0]!r}. Drop it, or choose another `output_col`.")

        found = output_types(signature, dataframe.select(*inputs))
        dtypes = [found.get(key, "float32") for key in outputs]
        skip = self.on_invalid == "skip"
        broadcast = BroadcastModels.of(cluster, [send(uncompiled_view(model)) for model in models])
        options = dumps(replace(signature, model=None))
        task = Prediction(broadcast, options, list(outputs), dtypes, assumed, int(self.batch_size), skip)
        kind = f"struct<{', '.join(f'output{index}: {spark_type(dtype)}' for index, dtype in enumerate(dtypes))}>"
        scratch = f"distkeras_{secrets.token_hex(4)}"
        scored = dataframe.withColumn(scratch, cluster.map_rows(F.struct(*inputs), task, kind))
        fields = {name: F.col(scratch)[f"output{index}"] for index, name in enumerate(outputs.values())}
        return scored.withColumns(fields).drop(scratch)

    def _models(self) -> list[Any]:
        """The models to run, each cut off at `layer` if that is given."""
        import keras

        from distkeras.model.internals import input_structure

        if self.layer is None:
            return members_of(self.keras_model)
        if any(input_structure(model) is None for model in members_of(self.keras_model)):
            raise ModelError(
                "`layer` needs a Sequential or functional model. Have a subclassed one return that output."
            )
        return [
            keras.Model(input_structure(model), model.get_layer(self.layer).output)
            for model in members_of(self.keras_model)
        ]

    def _output_columns(self, model: Any) -> tuple[dict[int | str, str], int | None]:
        """The column of each output to return; and how many outputs that assumes, where the model does not say."""
        from distkeras.model.inputs.signature import output_names

        given, names = self.output_col, output_names(model)
        if isinstance(given, Mapping):
            if names is None:
                return dict(given.items()), None
            if set(given) <= set(names):
                return {names.index(name): column for name, column in given.items()}, None
        elif isinstance(given, str) and names and len(names) > 1:
            return {index: f"{given}_{name}" for index, name in enumerate(names)}, None
        else:
            columns = [given] if isinstance(given, str) else list(given)
            if names is None or len(names) == len(columns):
                return dict(enumerate(columns)), len(columns)
        raise ValueError(
            f"`output_col` must be a name, or a list or dict for the outputs {names}. Received: {given!r}."
        )
